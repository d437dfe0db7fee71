// The queries with CUDA's types. The kernel is compiled, and the same functions run on the host.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

using Half = __half;
using Bfloat = __nv_bfloat16;
template <class T>
using Array =
    std::conditional_t<std::is_same_v<T, Half>, __half2,
                       std::conditional_t<std::is_same_v<T, Bfloat>, __nv_bfloat162, float2>>;

#include "queries.hpp"

__global__ void answer_all(Query* queries) {
  answer(queries[blockIdx.x * blockDim.x + threadIdx.x]);
}

int main() {
  serve([](std::vector<Query>& queries) {
    for (Query& query : queries) answer(query);
  });
}

// The queries with CUDA's types. With ON_DEVICE a kernel answers them, and otherwise the host does.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdlib>
#include <type_traits>

using Half = __half;
using Bfloat = __nv_bfloat16;
template <class T>
using Array =
    std::conditional_t<std::is_same_v<T, Half>, __half2,
                       std::conditional_t<std::is_same_v<T, Bfloat>, __nv_bfloat162, float2>>;

#include "queries.hpp"

#ifndef FP8KIT_STAND_INS
__global__ void answer_all(Query* queries, std::size_t count) {
  const std::size_t at = blockIdx.x * blockDim.x + threadIdx.x;
  if (at < count) answer(queries[at]);
}
#endif

int main() {
  serve([](std::vector<Query>& queries) {
#ifdef ON_DEVICE
    const std::size_t bytes = queries.size() * sizeof(Query);
    Query* copy;
    cudaMalloc(&copy, bytes);
    cudaMemcpy(copy, queries.data(), bytes, cudaMemcpyHostToDevice);
    answer_all<<<queries.size() / 128 + 1, 128>>>(copy, queries.size());
    cudaMemcpy(queries.data(), copy, bytes, cudaMemcpyDeviceToHost);
    cudaFree(copy);
    if (const cudaError_t error = cudaGetLastError()) {
      std::fprintf(stderr, "%s\n", cudaGetErrorString(error));
      std::exit(1);
    }
#else
    for (Query& query : queries) answer(query);
#endif
  });
}

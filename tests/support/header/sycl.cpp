// The queries in a SYCL kernel on the CPU, one for each work-item.
#include <sycl/sycl.hpp>

using Half = sycl::half;
using Bfloat = sycl::ext::oneapi::bfloat16;
template <class T>
using Array = sycl::marray<T, 2>;

#include "queries.hpp"

int main() {
  sycl::queue queue(sycl::cpu_selector_v);
  serve([&](std::vector<Query>& queries) {
    sycl::buffer<Query> buffer(queries.data(), queries.size());
    queue.submit([&](sycl::handler& handler) {
      sycl::accessor items(buffer, handler, sycl::read_write);
      handler.parallel_for(buffer.get_range(), [=](sycl::id<1> at) { answer(items[at]); });
    });
  });
}

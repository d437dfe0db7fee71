// Serves the core over standard input and output, for builds that Python cannot load: another
// CPU's, or one with sanitizers. Each buffer has its exact size, so an overrun is caught.
#include <cstdio>
#include <cstring>
#include <vector>

#include "dispatch.hpp"
#include "run.hpp"

using namespace fp8kit::core;

template <class T>
bool receive(T* to, std::size_t count = 1) {
  return count == 0 || std::fread(to, sizeof(T), count, stdin) == count;
}

std::vector<char> receive_buffer() {
  Count size = 0;
  receive(&size);
  std::vector<char> buffer(size);
  receive(buffer.data(), size);
  return buffer;
}

void send(const std::vector<char>& buffer) {
  if (!buffer.empty()) std::fwrite(buffer.data(), 1, buffer.size(), stdout);
}

int main() {
  for (const Kernels* kernels : available_kernels()) std::printf("%s ", kernels->name);
  std::printf("\n");
  std::fflush(stdout);

  struct {
    std::uint64_t isa, threads, rank, first_element, seed, offset;
  } call;
  while (receive(&call)) {
    Request request;
    request.rank = call.rank;
    receive(&request.settings);
    receive(request.shape, call.rank);
    receive(request.strides, call.rank);
    receive(request.block, call.rank);
    auto source = receive_buffer(), target = receive_buffer();
    auto scales = receive_buffer(), random = receive_buffer();
    request.source = source.data() + call.first_element;
    request.target = target.data();
    request.scales = scales.data();
    request.random_bits = random.empty() ? nullptr : random.data();
    request.seed = call.seed;
    request.offset = call.offset;
    std::fputc(run(request, *available_kernels().at(call.isa), call.threads), stdout);
    send(target);
    send(scales);
    std::fflush(stdout);
  }
}

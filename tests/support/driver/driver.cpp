// Serves the core over standard input and output, for builds that Python cannot load: another
// CPU's, or one with sanitizers. Each buffer has its exact size, so an overrun is caught.
#include <cstdio>
#include <cstring>
#include <vector>

#include "both_ways.hpp"
#include "dispatch.hpp"
#include "product/product.hpp"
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

struct Call {
  std::uint64_t kind, isa, threads, rank;
};

// Returns the address of the first element of an array with any strides.
const char* receive_array(std::vector<char>& memory, Count* strides, Count rank) {
  Count first = 0;
  receive(&first);
  receive(strides, rank);
  memory = receive_buffer();
  return memory.data() + first;
}

void serve_conversion(const Call& call, const Kernels& kernels) {
  Request request;
  request.rank = call.rank;
  receive(&request.settings);
  receive(&request.seed);
  receive(&request.offset);
  receive(request.shape, call.rank);
  receive(request.block, call.rank);
  std::vector<char> source;
  request.source = receive_array(source, request.strides, call.rank);
  auto target = receive_buffer(), scales = receive_buffer(), random = receive_buffer();
  auto squares = receive_buffer();
  request.squares = squares.empty() ? nullptr : reinterpret_cast<Squares*>(squares.data());
  request.target = target.data();
  request.scales = scales.data();
  request.companion = random.empty() ? nullptr : random.data();
  std::fputc(run(request, kernels, call.threads), stdout);
  send(target);
  send(scales);
  send(squares);
}

void serve_both_ways(const Call& call, const Kernels& kernels) {
  Request matrix{};
  matrix.rank = 2;
  receive(&matrix.settings);
  receive(&matrix.seed);
  receive(matrix.shape, 2);
  std::vector<char> source, buffers[6];
  matrix.source = receive_array(source, matrix.strides, 2);
  for (auto& buffer : buffers) buffer = receive_buffer();
  const auto at = [&](int which) {
    return buffers[which].empty() ? nullptr : buffers[which].data();
  };
  BothWays ways{matrix, matrix, at(4), at(5)};
  for (int way = 0; way < 2; ++way) {
    Request& request = way ? ways.columns : ways.rows;
    receive(request.block, 2);
    request.target = at(2 * way);
    request.scales = at(2 * way + 1);
  }
  std::fputc(quantize_both(ways, kernels, call.threads), stdout);
  for (const auto& buffer : buffers) send(buffer);
}

void serve_product(const Call& call, const Kernels& kernels) {
  Product product;
  product.batch_rank = call.rank - 2;
  receive(&product.settings);
  receive(product.batch, product.batch_rank);
  for (Count* size : {&product.rows, &product.columns, &product.depth}) receive(size);
  std::vector<char> data[2], scales[2];
  for (int side = 0; side < 2; ++side) {
    Factor& factor = product.factors[side];
    factor.data = receive_array(data[side], factor.strides, call.rank);
    factor.scales = receive_array(scales[side], factor.scale_strides, call.rank);
    if (const auto tensor_scale = receive_buffer(); !tensor_scale.empty())
      std::memcpy(&product.settings.scale_types[side].factor, tensor_scale.data(), 4);
    receive(factor.block, call.rank);
  }
  if (product.settings.packed[0]) product.depth *= 2;
  auto result = receive_buffer();
  product.result = reinterpret_cast<float*>(result.data());
  std::fputc(multiply(product, kernels, call.threads), stdout);
  send(result);
}

int main() {
  for (const Kernels* kernels : available_kernels()) std::printf("%s ", kernels->name);
  std::printf("\n%s\n", product_features(*available_kernels()[0]).c_str());
  std::fflush(stdout);

  const decltype(&serve_product) servers[] = {serve_conversion, serve_product, serve_both_ways};
  for (Call call; receive(&call); std::fflush(stdout))
    servers[call.kind](call, *available_kernels().at(call.isa));
}

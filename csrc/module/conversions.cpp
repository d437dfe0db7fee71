#include "../both_ways.hpp"
#include "../grid.hpp"
#include "../run.hpp"
#include "call.hpp"

namespace fp8kit::core {

// Below this many elements, a call is over sooner than another thread could use the GIL.
constexpr Count least_without_gil = 4096;

PyObject* run_request(PyObject*, PyObject* arguments) {
  int isa, threads;
  PyObject *settings, *source_object, *target_object, *scales_object, *block, *random_object;
  PyObject* squares_object = Py_None;
  unsigned long long seed, offset;
  if (!PyArg_ParseTuple(arguments, "iiSOOOO!OKK|O", &isa, &threads, &settings, &source_object,
                        &target_object, &scales_object, &PyTuple_Type, &block, &random_object,
                        &seed, &offset, &squares_object))
    return nullptr;
  const Kernels* const kernels = kernels_for(isa, threads);
  Request request;
  if (!kernels || !unpack_settings(settings, &request.settings, sizeof(Settings))) return nullptr;
  const Verb verb = request.settings.verb;
  const bool only_scales = verb == Verb::measure || verb == Verb::search;
  const bool finds_scales = only_scales || verb == Verb::quantize;
  const bool scaled = finds_scales || verb == Verb::quantize_scaled || verb == Verb::dequantize;
  const bool unpacks = request.settings.packed && verb == Verb::dequantize;
  const bool packs = request.settings.packed && !unpacks;

  Buffer source, target, scales, random, squares;
  if (!source.open(source_object,
                   unpacks || verb == Verb::search ? PyBUF_C_CONTIGUOUS : PyBUF_STRIDES) ||
      !target.open(target_object, writable) ||
      !scales.open(scales_object, finds_scales ? writable : PyBUF_C_CONTIGUOUS) ||
      !random.open(random_object, PyBUF_C_CONTIGUOUS) || !squares.open(squares_object, writable))
    return nullptr;
  if (source.itemsize != size_of(request.settings.source) || source.ndim > max_rank)
    return refuse("source");
  const Count code_size = request.settings.cast.format.code_size();
  if (verb == Verb::encode   ? code_size != size_of(request.settings.target)
      : verb == Verb::decode ? code_size != source.itemsize
                             : verb != Verb::round && code_size != 1)
    return refuse("size of codes");
  if (scaled && PyTuple_Size(block) != source.ndim) return refuse("block");

  Count size = 1, blocks = 1;
  request.rank = source.ndim;
  for (int axis = 0; axis < source.ndim; ++axis) {
    request.shape[axis] = source.shape[axis];
    request.strides[axis] = source.strides[axis];
    request.block[axis] = scaled ? PyLong_AsLongLong(PyTuple_GetItem(block, axis)) : 1;
    if (request.block[axis] < 1) return PyErr_Occurred() ? nullptr : refuse("block");
    const bool is_last = axis == source.ndim - 1;
    const Count length = request.shape[axis] * (unpacks && is_last ? 2 : 1);
    if (request.settings.packed && is_last && (length | request.block[axis]) % 2 && length)
      return refuse("packed axis");
    size *= length;
    blocks *= divide_up(length, request.block[axis]);
  }
  if (size == 0) return PyLong_FromLong(0);
  if (request.settings.packed && !source.ndim) return refuse("packed axis");
  if (target.len != (only_scales ? 0 : size * size_of(request.settings.target) / (packs ? 2 : 1)))
    return refuse("size of target");
  if (scaled && scales.len != blocks * request.settings.scale.size())
    return refuse("number of scales");
  if (verb == Verb::search) {
    if (source.ndim != 2 || blocks != request.shape[0]) return refuse("block");
    if (random.obj && (!offset || offset % request.shape[1] || random.len != Count(offset) * 4))
      return refuse("number of weights");
  } else if (random.obj && random.len != size * 2) {
    return refuse("number of random bits");
  }
  if (squares.buf && squares.len != sizeof(Squares)) return refuse("size of squares");
  request.squares = static_cast<Squares*>(squares.buf);
  request.source = source.data();
  request.target = target.data();
  request.scales = scales.data();
  request.companion = random.data();
  request.seed = seed;
  request.offset = offset;

  return finish(size >= least_without_gil, [&] { return run(request, *kernels, threads); });
}

PyObject* run_both_ways(PyObject*, PyObject* arguments) {
  int isa, threads;
  PyObject *settings, *source_object, *target_objects[2], *scale_objects[2], *delay_objects[2];
  long long height, width;
  unsigned long long seed;
  if (!PyArg_ParseTuple(arguments, "iiSO(LL)(OO)(OO)(OO)K", &isa, &threads, &settings,
                        &source_object, &height, &width, &target_objects[0], &scale_objects[0],
                        &target_objects[1], &scale_objects[1], &delay_objects[0], &delay_objects[1],
                        &seed))
    return nullptr;
  const Kernels* const kernels = kernels_for(isa, threads);
  Request matrix{};
  Buffer source, targets[2], scales[2], peak, amax;
  if (!kernels || !unpack_settings(settings, &matrix.settings, sizeof(Settings)) ||
      !source.open(source_object, PyBUF_STRIDES) ||
      !peak.open(delay_objects[0], PyBUF_C_CONTIGUOUS) || !amax.open(delay_objects[1], writable))
    return nullptr;
  if (matrix.settings.verb != Verb::quantize || matrix.settings.packed) return refuse("verb");
  if (source.itemsize != size_of(matrix.settings.source) || source.ndim != 2 || !source.len)
    return refuse("source");
  matrix.rank = 2;
  matrix.source = source.data();
  matrix.seed = seed;
  std::copy_n(source.shape, 2, matrix.shape);
  std::copy_n(source.strides, 2, matrix.strides);

  BothWays ways{matrix, matrix, peak.data(), amax.data()};
  for (int way = 0; way < 2; ++way) {
    if (!targets[way].open(target_objects[way], writable) ||
        !scales[way].open(scale_objects[way], writable))
      return nullptr;
    Request& request = way ? ways.columns : ways.rows;
    Count blocks = 1;
    for (int axis = 0; axis < 2; ++axis) {
      const Count block = axis == way ? height : width, length = matrix.shape[axis];
      request.block[axis] = block < 1 ? length : std::min(block, length);
      blocks *= divide_up(length, request.block[axis]);
    }
    request.target = targets[way].data();
    request.scales = scales[way].data();
    if (request.target && (targets[way].len * source.itemsize != source.len ||
                           scales[way].len != blocks * matrix.settings.scale.size()))
      return refuse("size of target");
  }
  if (!ways.rows.target && !ways.columns.target) return refuse("target");
  if (ways.peak && (peak.len != 4 || amax.len != 4 || height > 0 || width > 0 ||
                    (ways.rows.target && ways.columns.target)))
    return refuse("delay");
  return finish(true, [&] { return quantize_both(ways, *kernels, threads); });
}

}  // namespace fp8kit::core

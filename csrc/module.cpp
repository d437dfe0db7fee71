// The Python module `_core`. Python has validated everything; this rechecks the buffers' sizes.
#include <Python.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <new>

#include "dispatch.hpp"
#include "grid.hpp"
#include "pool.hpp"
#include "product/product.hpp"
#include "run.hpp"

namespace fp8kit::core {
namespace {

// Below this many elements, a call is over sooner than another thread could use the GIL.
constexpr Count least_without_gil = 4096;

struct Buffer : Py_buffer {
  Buffer() : Py_buffer{} {}
  ~Buffer() {
    if (obj) PyBuffer_Release(this);
  }

  // None gives an empty buffer. No format is asked for, as ml_dtypes' types have none.
  bool open(PyObject* object, int flags) {
    return object == Py_None || PyObject_GetBuffer(object, this, flags) == 0;
  }
  char* data() const { return static_cast<char*>(buf); }
};

PyObject* refuse(const char* what) {
  return PyErr_Format(PyExc_ValueError, "the native core was given a wrong %s", what);
}

// Calls `work`, and returns its `Found` bits.
template <class Work>
PyObject* finish(bool release_gil, Work work) {
  PyThreadState* const state = release_gil ? PyEval_SaveThread() : nullptr;
  long findings = -1;
  try {
    findings = work();
  } catch (const std::bad_alloc&) {
  }
  if (state) PyEval_RestoreThread(state);
  return findings < 0 ? PyErr_NoMemory() : PyLong_FromLong(findings);
}

PyObject* run_request(PyObject*, PyObject* arguments) {
  int isa, threads;
  PyObject *settings, *source_object, *target_object, *scales_object, *block, *random_object;
  unsigned long long seed, offset;
  if (!PyArg_ParseTuple(arguments, "iiSOOOO!OKK", &isa, &threads, &settings, &source_object,
                        &target_object, &scales_object, &PyTuple_Type, &block, &random_object,
                        &seed, &offset))
    return nullptr;
  if (std::size_t(isa) >= available_kernels().size()) return refuse("instruction set");
  if (threads < 1) return refuse("number of threads");
  if (PyBytes_Size(settings) != sizeof(Settings)) return refuse("size of settings");

  Request request;
  std::memcpy(&request.settings, PyBytes_AsString(settings), sizeof(Settings));
  const Verb verb = request.settings.verb;
  const bool only_scales = verb == Verb::measure || verb == Verb::search;
  const bool finds_scales = only_scales || verb == Verb::quantize;
  const bool scaled = finds_scales || verb == Verb::quantize_scaled || verb == Verb::dequantize;
  const bool unpacks = request.settings.packed && verb == Verb::dequantize;
  const bool packs = request.settings.packed && !unpacks;

  Buffer source, target, scales, random;
  const int writable = PyBUF_C_CONTIGUOUS | PyBUF_WRITABLE;
  if (!source.open(source_object,
                   unpacks || verb == Verb::search ? PyBUF_C_CONTIGUOUS : PyBUF_STRIDES) ||
      !target.open(target_object, writable) ||
      !scales.open(scales_object, finds_scales ? writable : PyBUF_C_CONTIGUOUS) ||
      !random.open(random_object, PyBUF_C_CONTIGUOUS))
    return nullptr;
  if (source.itemsize != size_of(request.settings.source) || source.ndim > max_rank)
    return refuse("source");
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
  request.source = source.data();
  request.target = target.data();
  request.scales = scales.data();
  request.companion = random.data();
  request.seed = seed;
  request.offset = offset;

  return finish(size >= least_without_gil,
                [&] { return run(request, *available_kernels()[isa], threads); });
}

PyObject* run_product(PyObject*, PyObject* arguments) {
  int isa, threads;
  PyObject *settings, *data_objects[2], *scale_objects[2], *blocks[2], *result_object;
  if (!PyArg_ParseTuple(arguments, "iiS(OOO!)(OOO!)O", &isa, &threads, &settings, &data_objects[0],
                        &scale_objects[0], &PyTuple_Type, &blocks[0], &data_objects[1],
                        &scale_objects[1], &PyTuple_Type, &blocks[1], &result_object))
    return nullptr;
  if (std::size_t(isa) >= available_kernels().size()) return refuse("instruction set");
  if (threads < 1) return refuse("number of threads");
  if (PyBytes_Size(settings) != sizeof(ProductSettings)) return refuse("size of settings");

  Product product;
  std::memcpy(&product.settings, PyBytes_AsString(settings), sizeof(ProductSettings));
  Buffer result, data[2], scales[2];
  if (!result.open(result_object, PyBUF_C_CONTIGUOUS | PyBUF_WRITABLE)) return nullptr;
  const int rank = result.ndim, outer = rank - 2;
  if (rank < 2 || rank > max_rank || result.itemsize != 4 || !result.len) return refuse("result");
  for (int side = 0; side < 2; ++side) {
    if (!data[side].open(data_objects[side], PyBUF_STRIDES) ||
        !scales[side].open(scale_objects[side], PyBUF_STRIDES))
      return nullptr;
    const bool is_float = side == 0 && !product.settings.core.group;
    if (data[side].ndim != rank || scales[side].ndim != rank ||
        PyTuple_Size(blocks[side]) != rank || data[side].itemsize != (is_float ? 4 : 1) ||
        scales[side].itemsize != product.settings.scale_types[side].size())
      return refuse("factor");
    Factor& factor = product.factors[side];
    factor.data = data[side].data();
    factor.scales = scales[side].data();
    for (int axis = 0; axis < rank; ++axis) {
      const Count length = axis < outer    ? result.shape[axis]
                           : axis == outer ? result.shape[outer + side]
                                           : data[0].shape[axis];
      factor.strides[axis] = data[side].strides[axis];
      factor.scale_strides[axis] = scales[side].strides[axis];
      factor.block[axis] = PyLong_AsLongLong(PyTuple_GetItem(blocks[side], axis));
      if (factor.block[axis] < 1) return PyErr_Occurred() ? nullptr : refuse("block");
      const Count per_byte = side && product.settings.packed && axis > outer ? 2 : 1;
      if (length < 1 || data[side].shape[axis] * per_byte != length ||
          scales[side].shape[axis] != divide_up(length, factor.block[axis]))
        return refuse("shape of factor");
    }
  }
  product.batch_rank = outer;
  std::copy_n(result.shape, outer, product.batch);
  product.rows = result.shape[outer];
  product.columns = result.shape[outer + 1];
  product.depth = data[0].shape[outer + 1];
  product.result = static_cast<float*>(result.buf);
  return finish(true, [&] { return multiply(product, *available_kernels()[isa], threads); });
}

PyObject* instruction_sets(PyObject*, PyObject*) {
  const auto& available = available_kernels();
  PyObject* const names = PyTuple_New(available.size());
  for (std::size_t at = 0; names && at < available.size(); ++at)
    PyTuple_SetItem(names, at, PyUnicode_FromString(available[at]->name));
  return names;
}

// Faulting fresh memory in by 4 kB pages takes longer than any kernel. NumPy asks for huge pages
// itself; torch does not.
PyObject* prefer_huge_pages(PyObject*, PyObject* object) {
  Buffer buffer;
  if (!buffer.open(object, PyBUF_C_CONTIGUOUS)) return nullptr;
#ifdef MADV_HUGEPAGE
  const Py_ssize_t skipped = -std::uintptr_t(buffer.buf) % sysconf(_SC_PAGESIZE);
  if (buffer.len > skipped) madvise(buffer.data() + skipped, buffer.len - skipped, MADV_HUGEPAGE);
#endif
  Py_RETURN_NONE;
}

PyObject* borrow(PyObject*, PyObject* arguments) {
  int size;
  if (!PyArg_ParseTuple(arguments, "i", &size)) return nullptr;
  borrow_team(size);
  Py_RETURN_NONE;
}

PyObject* kernels(PyObject*, PyObject* arguments) {
  int isa;
  if (!PyArg_ParseTuple(arguments, "i", &isa)) return nullptr;
  if (std::size_t(isa) >= available_kernels().size()) return refuse("instruction set");
  return PyCapsule_New(const_cast<Kernels*>(available_kernels()[isa]), "fp8kit.kernels", nullptr);
}

PyObject* compiler(PyObject*, PyObject*) { return PyUnicode_FromString(FP8KIT_COMPILER); }

PyMethodDef methods[] = {
    {"run", run_request, METH_VARARGS, nullptr},
    {"multiply", run_product, METH_VARARGS, nullptr},
    {"instruction_sets", instruction_sets, METH_NOARGS, nullptr},
    {"prefer_huge_pages", prefer_huge_pages, METH_O, nullptr},
    {"borrow_team", borrow, METH_VARARGS, nullptr},
    {"kernels", kernels, METH_VARARGS, nullptr},
    {"compiler", compiler, METH_NOARGS, nullptr},
    {},
};

PyModuleDef module = {
    PyModuleDef_HEAD_INIT, "_core", nullptr, 0, methods, nullptr, nullptr, nullptr, nullptr,
};

}  // namespace
}  // namespace fp8kit::core

PyMODINIT_FUNC PyInit__core() { return PyModuleDef_Init(&fp8kit::core::module); }

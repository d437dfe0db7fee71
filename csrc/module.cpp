// The Python module `_core`. Python has validated everything; this rechecks the buffers' sizes.
#include <Python.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <new>

#include "dispatch.hpp"
#include "grid.hpp"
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
  const bool scaled =
      verb == Verb::quantize || verb == Verb::quantize_scaled || verb == Verb::dequantize;

  Buffer source, target, scales, random;
  const int writable = PyBUF_C_CONTIGUOUS | PyBUF_WRITABLE;
  if (!source.open(source_object, PyBUF_STRIDES) || !target.open(target_object, writable) ||
      !scales.open(scales_object, verb == Verb::quantize ? writable : PyBUF_C_CONTIGUOUS) ||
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
    size *= request.shape[axis];
    blocks *= divide_up(request.shape[axis], request.block[axis]);
  }
  if (size == 0) return PyLong_FromLong(0);
  if (target.len != size * size_of(request.settings.target)) return refuse("size of target");
  if (scaled && scales.len != blocks * size_of(request.settings.scale))
    return refuse("number of scales");
  if (random.obj && random.len != size * 2) return refuse("number of random bits");
  request.source = source.data();
  request.target = target.data();
  request.scales = scales.data();
  request.random_bits = random.data();
  request.seed = seed;
  request.offset = offset;

  PyThreadState* const state = size < least_without_gil ? nullptr : PyEval_SaveThread();
  long findings = -1;
  try {
    findings = run(request, *available_kernels()[isa], threads);
  } catch (const std::bad_alloc&) {
  }
  if (state) PyEval_RestoreThread(state);
  return findings < 0 ? PyErr_NoMemory() : PyLong_FromLong(findings);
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

PyObject* compiler(PyObject*, PyObject*) { return PyUnicode_FromString(FP8KIT_COMPILER); }

PyMethodDef methods[] = {
    {"run", run_request, METH_VARARGS, nullptr},
    {"instruction_sets", instruction_sets, METH_NOARGS, nullptr},
    {"prefer_huge_pages", prefer_huge_pages, METH_O, nullptr},
    {"compiler", compiler, METH_NOARGS, nullptr},
    {},
};

PyModuleDef module = {
    PyModuleDef_HEAD_INIT, "_core", nullptr, 0, methods, nullptr, nullptr, nullptr, nullptr,
};

}  // namespace
}  // namespace fp8kit::core

PyMODINIT_FUNC PyInit__core() { return PyModuleDef_Init(&fp8kit::core::module); }

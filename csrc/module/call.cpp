#include "call.hpp"

#include <pythread.h>

#include <cstring>
#include <new>

#include "../dispatch.hpp"
#include "../pool.hpp"

namespace fp8kit::core {
namespace {

struct Interrupted {};

}  // namespace

bool Buffer::open(PyObject* object, int flags) {
  if (PyTuple_CheckExact(object)) return open_tuple(object, flags);
  return object == Py_None || PyObject_GetBuffer(object, this, flags) == 0;
}

bool Buffer::open_tuple(PyObject* tuple, int flags) {
  unsigned long long address;
  PyObject *lengths, *steps;
  if (!PyArg_ParseTuple(tuple, "KnO!O!", &address, &itemsize, &PyTuple_Type, &lengths,
                        &PyTuple_Type, &steps))
    return false;
  ndim = int(PyTuple_Size(lengths));
  if (ndim > max_rank || ndim != PyTuple_Size(steps)) return refuse("rank"), false;
  buf = reinterpret_cast<void*>(address);
  shape = own_shape_;
  strides = own_strides_;
  len = itemsize;
  for (int axis = 0; axis < ndim; ++axis) {
    len *= shape[axis] = PyLong_AsSsize_t(PyTuple_GetItem(lengths, axis));
    strides[axis] = PyLong_AsSsize_t(PyTuple_GetItem(steps, axis)) * itemsize;
  }
  if (PyErr_Occurred()) return false;
  if ((flags & PyBUF_C_CONTIGUOUS) == PyBUF_C_CONTIGUOUS && !PyBuffer_IsContiguous(this, 'C'))
    return refuse("layout"), false;
  return true;
}

std::nullptr_t refuse(const char* what) {
  PyErr_Format(PyExc_ValueError, "the native core was given a wrong %s", what);
  return nullptr;
}

const Kernels* kernels_for(int isa, int threads) {
  if (std::size_t(isa) >= available_kernels().size()) return refuse("instruction set");
  if (threads < 1) return refuse("number of threads");
  return available_kernels()[isa];
}

bool unpack_settings(PyObject* bytes, void* settings, Py_ssize_t size) {
  if (PyBytes_Size(bytes) != size) return refuse("size of settings"), false;
  std::memcpy(settings, PyBytes_AsString(bytes), size);
  return true;
}

PyObject* finish(bool release_gil, const std::function<unsigned()>& work) {
  PyThreadState* const state = release_gil ? PyEval_SaveThread() : nullptr;
  const auto run_handlers = [state] {
    PyEval_RestoreThread(state);
    const bool raised = PyErr_CheckSignals();
    PyEval_SaveThread();
    if (raised) throw Interrupted{};
  };
  long findings = -1;
  try {
    if (state && PyThread_get_thread_ident() == main_thread) {
      const Watch watch(run_handlers);
      findings = work();
    } else {
      findings = work();
    }
  } catch (const std::bad_alloc&) {
  } catch (const Interrupted&) {
  }
  if (state) PyEval_RestoreThread(state);
  if (findings >= 0) return PyLong_FromLong(findings);
  return PyErr_Occurred() ? nullptr : PyErr_NoMemory();
}

}  // namespace fp8kit::core

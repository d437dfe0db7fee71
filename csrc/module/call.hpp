// What the functions of `_core` share. Python has validated everything; they recheck sizes.
#pragma once

#include <Python.h>

#include <functional>

#include "../kernels/table.hpp"

namespace fp8kit::core {

// An array's memory. It is given by the buffer protocol, as None for no array, or as a tuple of an
// address, an item size, a shape and strides in items. The last is quick to make for a tensor.
struct Buffer : Py_buffer {
  Buffer() : Py_buffer{} {}
  ~Buffer() {
    if (obj) PyBuffer_Release(this);
  }

  // No format is asked for, as ml_dtypes' types have none.
  bool open(PyObject* object, int flags);
  char* data() const { return static_cast<char*>(buf); }

 private:
  bool open_tuple(PyObject* tuple, int flags);

  Py_ssize_t own_shape_[max_rank], own_strides_[max_rank];
};

constexpr int writable = PyBUF_C_CONTIGUOUS | PyBUF_WRITABLE;

// These set a Python exception when they return null or false.
std::nullptr_t refuse(const char* what);
const Kernels* kernels_for(int isa, int threads);
bool unpack_settings(PyObject* bytes, void* settings, Py_ssize_t size);

// Calls `work`, and returns its `Found` bits. Without the GIL, Ctrl-C can interrupt it.
PyObject* finish(bool release_gil, const std::function<unsigned()>& work);

// Only the main thread runs the handlers of signals.
inline unsigned long main_thread = 0;

PyObject* run_request(PyObject*, PyObject* arguments);
PyObject* run_both_ways(PyObject*, PyObject* arguments);
PyObject* run_feedback(PyObject*, PyObject* arguments);
PyObject* run_product(PyObject*, PyObject* arguments);

}  // namespace fp8kit::core

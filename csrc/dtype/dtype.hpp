// What the parts of the module `_numpy` share. Its dtypes ask NumPy to hold the GIL for them.
#pragma once

#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#define NPY_TARGET_VERSION NPY_2_0_API_VERSION
#define PY_ARRAY_UNIQUE_SYMBOL fp8kit_array_api
#define PY_UFUNC_UNIQUE_SYMBOL fp8kit_ufunc_api
#ifndef FP8KIT_IMPORTS_NUMPY
#define NO_IMPORT_ARRAY
#define NO_IMPORT_UFUNC
#endif
#include <Python.h>
#include <numpy/arrayobject.h>
#include <numpy/ufuncobject.h>

#include <memory>

#include "../kernels/table.hpp"

namespace fp8kit::core {

using Code = std::uint8_t;

struct Scalar {
  PyObject head;
  Code code;
};

// A code, with what NumPy should be told about it in the high byte. `_loops.py` has these too.
using Entry = std::uint16_t;
enum : Entry { divided = 1 << 8, overflowed = 2 << 8, underflowed = 4 << 8, invalid = 8 << 8 };
constexpr Entry lost_nan = 16 << 8;

// A one-byte float type: ours, or one of ml_dtypes' that ours are cast to and from.
struct Small {
  PyArray_Descr* descr;
  Cast cast;
  double values[256];
  double overflows_from;
  Code ranks[256];  // in sorted order, with NaN last; equal for equal values

  Entry narrow(double value) const;
  // Sets the floating-point flags that NumPy warns of. False if it has raised instead.
  bool report(Entry flags) const;
};

extern const Kernels* kernels_in_use;
// The Python module `_dtypes._callbacks`, which does all that need not be fast.
extern PyObject* callbacks;

const Small* small_of(const PyArray_Descr* descr);

inline PyArray_Descr* descr_of(void* array) {
  return PyArray_DESCR(static_cast<PyArrayObject*>(array));
}

struct Release {
  void operator()(PyObject* object) const { Py_DECREF(object); }
};
using Owned = std::unique_ptr<PyObject, Release>;

// An array over memory that NumPy has lent to a loop.
Owned borrowed_array(PyArray_Descr* descr, char* data, npy_intp count, npy_intp stride);

class WithoutGil {
 public:
  explicit WithoutGil(npy_intp count) : state_(count >= 16384 ? PyEval_SaveThread() : nullptr) {}
  ~WithoutGil() {
    if (state_) PyEval_RestoreThread(state_);
  }

 private:
  PyThreadState* state_;
};

// elements.cpp
PyObject* get_item(PyArray_Descr* descr, char* data);
int set_item(PyArray_Descr* descr, PyObject* item, char* data);
// Null when there is no room for another dtype.
PyArray_ArrFuncs* element_functions(const Small& small);
// casts.cpp
PyArray_VectorUnaryFunc* cast_function(const PyArray_Descr* from, const PyArray_Descr* to);
PyObject* add_text_casts(PyObject*, PyObject* arguments);
// loops.cpp: functions of the module.
PyObject* add_loop(PyObject*, PyObject* arguments);
PyObject* add_promoter(PyObject*, PyObject* arguments);

}  // namespace fp8kit::core

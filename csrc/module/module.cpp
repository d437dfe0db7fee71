// The Python module `_core`: its table of functions, and the small ones.
#include "../dispatch.hpp"
#include "../environment.hpp"
#include "../pool.hpp"
#include "../system.hpp"
#include "call.hpp"

namespace fp8kit::core {
namespace {

PyObject* instruction_sets(PyObject*, PyObject*) {
  const auto& available = available_kernels();
  PyObject* const names = PyTuple_New(available.size());
  for (std::size_t at = 0; names && at < available.size(); ++at)
    PyTuple_SetItem(names, at, PyUnicode_FromString(available[at]->name));
  return names;
}

// NumPy asks for huge pages itself; torch does not.
PyObject* huge_pages(PyObject*, PyObject* object) {
  Buffer buffer;
  if (!buffer.open(object, PyBUF_C_CONTIGUOUS)) return nullptr;
  prefer_huge_pages(buffer.buf, buffer.len);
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
  const Kernels* const found = kernels_for(isa, 1);
  return found ? PyCapsule_New(const_cast<Kernels*>(found), "fp8kit.kernels", nullptr) : nullptr;
}

PyObject* features(PyObject*, PyObject* arguments) {
  int isa;
  if (!PyArg_ParseTuple(arguments, "i", &isa)) return nullptr;
  const Kernels* const found = kernels_for(isa, 1);
  return found ? PyUnicode_FromString(product_features(*found).c_str()) : nullptr;
}

PyObject* watch_signals_in(PyObject*, PyObject* thread) {
  main_thread = PyLong_AsUnsignedLong(thread);
  if (PyErr_Occurred()) return nullptr;
  Py_RETURN_NONE;
}

// For work that Python hands to BLAS, which would follow the thread's flush-to-zero mode.
PyObject* call_in_default_mode(PyObject*, PyObject* function) {
  const DefaultFloatingPoint environment;
  return PyObject_CallNoArgs(function);
}

PyObject* compiler(PyObject*, PyObject*) { return PyUnicode_FromString(FP8KIT_COMPILER); }

PyMethodDef methods[] = {
    {"run", run_request, METH_VARARGS, nullptr},
    {"quantize_both", run_both_ways, METH_VARARGS, nullptr},
    {"multiply", run_product, METH_VARARGS, nullptr},
    {"round_with_feedback", run_feedback, METH_VARARGS, nullptr},
    {"instruction_sets", instruction_sets, METH_NOARGS, nullptr},
    {"prefer_huge_pages", huge_pages, METH_O, nullptr},
    {"borrow_team", borrow, METH_VARARGS, nullptr},
    {"kernels", kernels, METH_VARARGS, nullptr},
    {"product_features", features, METH_VARARGS, nullptr},
    {"watch_signals_in", watch_signals_in, METH_O, nullptr},
    {"call_in_default_mode", call_in_default_mode, METH_O, nullptr},
    {"compiler", compiler, METH_NOARGS, nullptr},
    {},
};

PyModuleDef module = {
    PyModuleDef_HEAD_INIT, "_core", nullptr, 0, methods, nullptr, nullptr, nullptr, nullptr,
};

}  // namespace
}  // namespace fp8kit::core

PyMODINIT_FUNC PyInit__core() { return PyModuleDef_Init(&fp8kit::core::module); }

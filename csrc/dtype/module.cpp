// The Python module `_numpy`, which registers dtypes. NumPy never forgets one, so nothing is freed.
#define FP8KIT_IMPORTS_NUMPY
#include <cmath>
#include <cstring>
#include <vector>

#include "dtype.hpp"

namespace fp8kit::core {

const Kernels* kernels_in_use;
PyObject* callbacks;

namespace {

const Small* by_number[NPY_VSTRING];  // the numbers of user types end there

PyObject* connect(PyObject*, PyObject* arguments) {
  PyObject* capsule;
  if (!PyArg_ParseTuple(arguments, "OO", &capsule, &callbacks)) return nullptr;
  Py_INCREF(callbacks);
  kernels_in_use = static_cast<Kernels*>(PyCapsule_GetPointer(capsule, "fp8kit.kernels"));
  if (!kernels_in_use) return nullptr;
  Py_RETURN_NONE;
}

PyArray_Descr* new_dtype(PyObject* scalar_type, const Small& small) {
  auto* const prototype = new PyArray_DescrProto{};
  Py_SET_REFCNT(reinterpret_cast<PyObject*>(prototype), 1);
  Py_SET_TYPE(reinterpret_cast<PyObject*>(prototype), &PyArrayDescr_Type);
  prototype->typeobj = reinterpret_cast<PyTypeObject*>(Py_NewRef(scalar_type));
  prototype->kind = 'f';
  prototype->type = 'x';  // no other type's letter
  prototype->byteorder = '|';
  prototype->flags = NPY_NEEDS_PYAPI;
  prototype->elsize = prototype->alignment = 1;
  prototype->hash = -1;
  if (!(prototype->f = element_functions(small))) {
    PyErr_SetString(PyExc_OverflowError, "a process has room for 512 of fp8kit's own dtypes");
    return nullptr;
  }
  const int number = PyArray_RegisterDataType(prototype);
  return number < 0 ? nullptr : PyArray_DescrFromType(number);
}

// Describes an existing dtype, or makes one for a scalar type. Returns the dtype.
PyObject* add_small(PyObject*, PyObject* arguments) {
  PyObject *type, *settings, *values, *ranks;
  double overflows_from;
  if (!PyArg_ParseTuple(arguments, "OSSSd", &type, &settings, &values, &ranks, &overflows_from))
    return nullptr;
  if (PyBytes_Size(settings) != sizeof(Settings) || PyBytes_Size(values) != sizeof(Small::values) ||
      PyBytes_Size(ranks) != sizeof(Small::ranks))
    return PyErr_Format(PyExc_ValueError, "a dtype's description has the wrong size");
  auto* const small = new Small;
  std::memcpy(&small->cast, PyBytes_AsString(settings) + offsetof(Settings, cast), sizeof(Cast));
  std::memcpy(small->values, PyBytes_AsString(values), sizeof small->values);
  std::memcpy(small->ranks, PyBytes_AsString(ranks), sizeof small->ranks);
  small->overflows_from = overflows_from;
  small->descr = PyArray_DescrCheck(type) ? reinterpret_cast<PyArray_Descr*>(Py_NewRef(type))
                                          : new_dtype(type, *small);
  if (!small->descr) return nullptr;
  by_number[small->descr->type_num] = small;
  return Py_NewRef(reinterpret_cast<PyObject*>(small->descr));
}

PyObject* add_cast(PyObject*, PyObject* arguments) {
  PyArray_Descr *from, *to, *ours;
  int safe;
  if (!PyArg_ParseTuple(arguments, "O!O!O!p", &PyArrayDescr_Type, &from, &PyArrayDescr_Type, &to,
                        &PyArrayDescr_Type, &ours, &safe))
    return nullptr;
  if (PyArray_RegisterCastFunc(from, to->type_num, cast_function(from, to)) < 0) return nullptr;
  if (safe && PyArray_RegisterCanCast(from, to->type_num, NPY_NOSCALAR) < 0) return nullptr;
  if (small_of(from) && small_of(to)) {
    // NumPy takes two user types of one kind and size as safe for each other, and would round one
    // to the other in `result_type`. It judges a pair once, so it is shown another kind for that.
    ours->kind = ours == from ? 'i' : 'c';
    PyArray_CanCastSafely(from->type_num, to->type_num);
    ours->kind = 'f';
  }
  Py_RETURN_NONE;
}

PyObject* entries(PyObject*, PyObject* arguments) {
  PyArray_Descr* descr;
  PyObject* values;
  if (!PyArg_ParseTuple(arguments, "O!S", &PyArrayDescr_Type, &descr, &values)) return nullptr;
  std::vector<Entry> found(PyBytes_Size(values) / sizeof(double));
  for (std::size_t at = 0; at < found.size(); ++at) {
    double value;
    std::memcpy(&value, PyBytes_AsString(values) + at * sizeof value, sizeof value);
    found[at] = small_of(descr)->narrow(value);
  }
  return PyBytes_FromStringAndSize(reinterpret_cast<char*>(found.data()),
                                   found.size() * sizeof(Entry));
}

PyMethodDef methods[] = {
    {"connect", connect, METH_VARARGS, nullptr},
    {"add_small", add_small, METH_VARARGS, nullptr},
    {"add_cast", add_cast, METH_VARARGS, nullptr},
    {"add_loop", add_loop, METH_VARARGS, nullptr},
    {"add_promoter", add_promoter, METH_VARARGS, nullptr},
    {"entries", entries, METH_VARARGS, nullptr},
    {},
};

PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, "_numpy", nullptr, -1, methods, nullptr, nullptr, nullptr, nullptr,
};

PyObject* create() {
  if (PyArray_ImportNumPyAPI() < 0 || PyUFunc_ImportUFuncAPI() < 0) return nullptr;
  PyType_Slot none[] = {{}};
  PyType_Spec spec{"fp8kit._dtypes._numpy.Storage", sizeof(Scalar), 0,
                   Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, none};
  Owned module(PyModule_Create(&definition));
  if (!module) return nullptr;
  const Owned storage(
      PyType_FromSpecWithBases(&spec, reinterpret_cast<PyObject*>(&PyFloatingArrType_Type)));
  return PyModule_AddObjectRef(module.get(), "Storage", storage.get()) < 0 ? nullptr
                                                                           : module.release();
}

}  // namespace

const Small* small_of(const PyArray_Descr* descr) { return by_number[descr->type_num]; }

Owned borrowed_array(PyArray_Descr* descr, char* data, npy_intp count, npy_intp stride) {
  Py_INCREF(reinterpret_cast<PyObject*>(descr));
  return Owned(PyArray_NewFromDescr(&PyArray_Type, descr, 1, &count, &stride, data,
                                    NPY_ARRAY_WRITEABLE, nullptr));
}

}  // namespace fp8kit::core

PyMODINIT_FUNC PyInit__numpy() { return fp8kit::core::create(); }

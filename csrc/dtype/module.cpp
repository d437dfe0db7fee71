// The Python module `_numpy`, which registers dtypes. NumPy never forgets one, so nothing is freed.
#define FP8KIT_IMPORTS_NUMPY
#include <cmath>
#include <cstring>
#include <string>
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

int copy_codes(PyArrayMethod_Context*, char* const* data, const npy_intp* counts,
               const npy_intp* strides, NpyAuxData*) {
  if (strides[0] == 1 && strides[1] == 1) {
    std::memmove(data[1], data[0], *counts);
  } else {
    for (npy_intp at = 0; at < *counts; ++at) data[1][at * strides[1]] = data[0][at * strides[0]];
  }
  return 0;
}

// From NumPy 2.6 on, `np.isdtype` asks for the base class of a dtype's class. SciPy and xarray
// look for NaN only where it answers "real floating", which `PyArray_RegisterDataType` cannot give.
PyArray_Descr* register_as_floating(PyArray_DescrProto* prototype) {
  const Owned size(
      PyObject_GetAttrString(reinterpret_cast<PyObject*>(&PyArray_FloatDType), "__basicsize__"));
  if (!size) return nullptr;
  PyType_Slot methods[] = {{Py_tp_repr, PyType_GetSlot(&PyArrayDescr_Type, Py_tp_repr)},
                           {Py_tp_str, PyType_GetSlot(&PyArrayDescr_Type, Py_tp_str)},
                           {}};
  const Owned scalar_name(PyType_GetName(prototype->typeobj));
  const char* const letters =
      scalar_name ? PyUnicode_AsUTF8AndSize(scalar_name.get(), nullptr) : nullptr;
  if (!letters) return nullptr;
  const std::string name = std::string("fp8kit._dtypes.dtype[") + letters + "]";
  PyType_Spec type_spec{name.c_str(), int(PyLong_AsLong(size.get())), 0, Py_TPFLAGS_DEFAULT,
                        methods};
  PyObject* const type = PyType_FromSpecWithBases(
      &type_spec, reinterpret_cast<PyObject*>(&PyArray_FloatAbstractDType));
  if (!type) return nullptr;

  void* const loop = reinterpret_cast<void*>(copy_codes);
  PyType_Slot loops[] = {
      {NPY_METH_strided_loop, loop}, {NPY_METH_unaligned_strided_loop, loop}, {}};
  PyArray_DTypeMeta* itself[2] = {};
  const auto flags =
      NPY_ARRAYMETHOD_FLAGS(NPY_METH_SUPPORTS_UNALIGNED | NPY_METH_NO_FLOATINGPOINT_ERRORS);
  PyArrayMethod_Spec copy{"fp8kit", 1, 1, NPY_NO_CASTING, flags, itself, loops};
  PyArrayMethod_Spec* casts[] = {&copy, nullptr};
  constexpr int from_prototype = 2047;  // `NPY_DT_legacy_descriptor_proto`, which old headers lack
  PyType_Slot slots[] = {{from_prototype, prototype},
                         {NPY_DT_getitem, reinterpret_cast<void*>(get_item)},
                         {NPY_DT_setitem, reinterpret_cast<void*>(set_item)},
                         {}};
  PyArrayDTypeMeta_Spec spec{prototype->typeobj, 0, casts, slots, nullptr};
  if (PyArrayInitDTypeMeta_FromSpec(reinterpret_cast<PyArray_DTypeMeta*>(type), &spec) < 0)
    return nullptr;
  return PyArray_DescrFromTypeObject(reinterpret_cast<PyObject*>(prototype->typeobj));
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
  constexpr int numpy_2_6 = 0x17;
  if (PyArray_RUNTIME_VERSION >= numpy_2_6) return register_as_floating(prototype);
  const int number = PyArray_RegisterDataType(prototype);
  return number < 0 ? nullptr : PyArray_DescrFromType(number);
}

PyObject* allocate(PyTypeObject* type, Py_ssize_t) {
  static PyObject* const name = PyUnicode_InternFromString("_instance_type");
  const Owned actual(PyObject_GetAttr(reinterpret_cast<PyObject*>(type), name));
  return actual ? PyType_GenericAlloc(reinterpret_cast<PyTypeObject*>(actual.get()), 0) : nullptr;
}

// A class whose instances NumPy makes as its `_instance_type`. `_scalar.py` says why.
PyObject* scalar_type(PyObject*, PyObject* arguments) {
  const char* name;
  PyObject* base;
  if (!PyArg_ParseTuple(arguments, "sO!", &name, &PyType_Type, &base)) return nullptr;
  PyType_Slot slots[] = {{Py_tp_alloc, reinterpret_cast<void*>(allocate)}, {}};
  PyType_Spec spec{name, 0, 0, Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, slots};
  return PyType_FromSpecWithBases(&spec, base);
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
    {"scalar_type", scalar_type, METH_VARARGS, nullptr},
    {"add_small", add_small, METH_VARARGS, nullptr},
    {"add_cast", add_cast, METH_VARARGS, nullptr},
    {"add_text_casts", add_text_casts, METH_VARARGS, nullptr},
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
      PyType_FromSpecWithBases(&spec, reinterpret_cast<PyObject*>(&PyInexactArrType_Type)));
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

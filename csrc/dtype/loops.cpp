// Ufunc loops. A result of one or two codes is looked up in a table that Python makes on first use.
#include <cstring>
#include <vector>

#include "dtype.hpp"

namespace fp8kit::core {
namespace {

// A ufunc's lookup table. Python owns the entries, and never frees them.
struct Table : NpyAuxData {
  const Entry* entries;
};

const Entry* entries_of(NpyAuxData* data) { return static_cast<Table*>(data)->entries; }

int finish(PyArrayMethod_Context* context, Entry flags) {
  return small_of(context->descriptors[0])->report(flags) - 1;
}

// The loop of a ufunc that has a table. With one input, `a` and `b` are the same.
template <int inputs>
int look_up(PyArrayMethod_Context* context, char* const* data, const npy_intp* counts,
            const npy_intp* strides, NpyAuxData* table) {
  const Entry* const entries = entries_of(table);
  const npy_intp count = *counts, a_step = strides[0], b_step = strides[inputs - 1],
                 step = strides[inputs];
  const Code *a = reinterpret_cast<Code*>(data[0]), *b = reinterpret_cast<Code*>(data[inputs - 1]);
  char* result = data[inputs];
  unsigned flags = 0;
  {
    const WithoutGil released(count);
#pragma GCC unroll 4
    for (npy_intp at = 0; at < count; ++at, a += a_step, b += b_step, result += step) {
      const unsigned entry = entries[inputs == 2 ? *a << 8 | *b : *a];
      *result = char(entry);
      flags |= entry;
    }
  }
  return finish(context, flags);
}

// The loop of `add`. A reduction in the format itself sums in float64, and rounds once.
int add(PyArrayMethod_Context* context, char* const* data, const npy_intp* counts,
        const npy_intp* strides, NpyAuxData* table) {
  if (data[0] != data[2] || strides[0] || strides[2])
    return look_up<2>(context, data, counts, strides, table);
  const Small& small = *small_of(context->descriptors[0]);
  double sum = small.values[Code(*data[0])];
  for (npy_intp at = 0; at < *counts; ++at) sum += small.values[Code(data[1][at * strides[1]])];
  const Entry entry = small.narrow(sum);
  *data[2] = char(entry);
  return finish(context, entry);
}

int in_python(PyArrayMethod_Context* context, char* const* data, const npy_intp* counts,
              const npy_intp* strides, NpyAuxData*) {
  const int size = reinterpret_cast<PyUFuncObject*>(context->caller)->nargs;
  // In a reduction, each result is the next one's input.
  if (size == 3 && *counts > 1 && data[0] + strides[0] == data[2] && strides[0] == strides[2]) {
    const npy_intp one = 1;
    for (npy_intp at = 0; at < *counts; ++at) {
      char* const item[] = {data[0] + at * strides[0], data[1] + at * strides[1],
                            data[2] + at * strides[2]};
      if (in_python(context, item, &one, strides, nullptr) < 0) return -1;
    }
    return 0;
  }
  const Owned arrays(PyTuple_New(size));
  for (int at = 0; arrays && at < size; ++at) {
    Owned array = borrowed_array(context->descriptors[at], data[at], *counts, strides[at]);
    if (!array) return -1;
    PyTuple_SetItem(arrays.get(), at, array.release());
  }
  return arrays && Owned(PyObject_CallMethod(callbacks, "compute", "OO", context->caller,
                                             arrays.get()))
             ? 0
             : -1;
}

int choose_loop(PyArrayMethod_Context* context, int, int, const npy_intp*,
                PyArrayMethod_StridedLoop** loop, NpyAuxData** data, NPY_ARRAYMETHOD_FLAGS* flags) {
  const auto* const ufunc = reinterpret_cast<PyUFuncObject*>(context->caller);
  const Owned entries(
      PyObject_CallMethod(callbacks, "table", "OO", ufunc, context->descriptors[0]->typeobj));
  if (!entries) return -1;
  *flags = NPY_METH_REQUIRES_PYAPI;
  *loop = in_python;
  *data = nullptr;  // NumPy frees it, and does not always clear it first
  if (entries.get() == Py_None) return 0;
  Table* const table = new Table{};
  table->free = [](NpyAuxData* self) { delete static_cast<Table*>(self); };
  table->clone = [](NpyAuxData* self) -> NpyAuxData* {
    return new Table(*static_cast<Table*>(self));
  };
  table->entries = reinterpret_cast<Entry*>(PyBytes_AsString(entries.get()));
  *data = table;
  *loop = ufunc->nin == 1 ? look_up<1> : std::strcmp(ufunc->name, "add") ? look_up<2> : add;
  return 0;
}

// A format may have no 0, 1 or Inf. A reduction then starts from its first element, if it has one.
int identity(PyArrayMethod_Context* context, npy_bool is_empty, void* initial) {
  const Owned value(PyObject_GetAttrString(context->caller, "identity"));
  if (!value) return -1;
  if (value.get() == Py_None) return 0;
  const Entry entry = small_of(context->descriptors[0])->narrow(PyFloat_AsDouble(value.get()));
  if (entry >> 8 && !is_empty) return 0;
  return PyArray_Pack(context->descriptors[0], initial, value.get()) < 0 ? -1 : 1;
}

// Chooses the type of a binary ufunc's loop. A reduction has no `given[0]`, and gets float32.
int promote(PyObject*, PyArray_DTypeMeta* const given[], PyArray_DTypeMeta* const fixed[],
            PyArray_DTypeMeta* chosen[]) {
  Owned common(Py_NewRef(reinterpret_cast<PyObject*>(fixed[2] ? fixed[2] : &PyArray_FloatDType)));
  if (given[0] && !fixed[2]) {
    common.reset(reinterpret_cast<PyObject*>(PyArray_CommonDType(given[0], given[1])));
    if (!common) {  // as with ml_dtypes' types
      PyErr_Clear();
      common.reset(reinterpret_cast<PyObject*>(PyArray_CommonDType(given[0], &PyArray_FloatDType)));
    }
  }
  if (!common) return -1;
  for (int at = 0; at < 3; ++at)
    chosen[at] =
        NPY_DT_NewRef(fixed[at] ? fixed[at] : reinterpret_cast<PyArray_DTypeMeta*>(common.get()));
  return 0;
}

}  // namespace

PyObject* add_loop(PyObject*, PyObject* arguments) {
  PyObject *ufunc, *types;
  int reorderable;
  if (!PyArg_ParseTuple(arguments, "O!O!p", &PyUFunc_Type, &ufunc, &PyTuple_Type, &types,
                        &reorderable))
    return nullptr;
  const auto* const facts = reinterpret_cast<PyUFuncObject*>(ufunc);
  std::vector<PyArray_DTypeMeta*> dtypes;
  for (int at = 0; at < facts->nargs; ++at) {
    dtypes.push_back(reinterpret_cast<PyArray_DTypeMeta*>(PyTuple_GetItem(types, at)));
    if (!dtypes.back()) return nullptr;
  }
  PyType_Slot slots[] = {{NPY_METH_get_loop, reinterpret_cast<void*>(choose_loop)},
                         {NPY_METH_get_reduction_initial, reinterpret_cast<void*>(identity)},
                         {}};
  const auto flags =
      NPY_ARRAYMETHOD_FLAGS(NPY_METH_REQUIRES_PYAPI | (reorderable ? NPY_METH_IS_REORDERABLE : 0));
  PyArrayMethod_Spec spec{"fp8kit", facts->nin,    facts->nout, NPY_NO_CASTING,
                          flags,    dtypes.data(), slots};
  if (PyUFunc_AddLoopFromSpec(ufunc, &spec) < 0) return nullptr;
  Py_RETURN_NONE;
}

PyObject* add_promoter(PyObject*, PyObject* arguments) {
  PyObject *ufunc, *types;
  if (!PyArg_ParseTuple(arguments, "O!O!", &PyUFunc_Type, &ufunc, &PyTuple_Type, &types))
    return nullptr;
  const Owned promoter(
      PyCapsule_New(reinterpret_cast<void*>(promote), "numpy._ufunc_promoter", nullptr));
  if (!promoter || PyUFunc_AddPromoter(ufunc, types, promoter.get()) < 0) return nullptr;
  Py_RETURN_NONE;
}

}  // namespace fp8kit::core

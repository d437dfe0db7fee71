// Casts between floats run on the core's kernels, and all others in Python.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <fp8kit/detail/encode.hpp>

#include "../environment.hpp"
#include "dtype.hpp"

namespace fp8kit::core {
namespace {

constexpr npy_intp piece = 8192;  // its codes are looked at again while they are in cache

// `Type::code` stands for anything but a float type that the kernels take.
Type float_type(const PyArray_Descr* descr) {
  if (descr->type_num == NPY_HALF) return Type::float16;
  if (descr->type_num == NPY_FLOAT) return Type::float32;
  return descr->type_num == NPY_DOUBLE ? Type::float64 : Type::code;
}

// Whether any code is NaN, Inf, or the max of a format that has neither.
bool any_suspect(const Format& format, const Code* codes, npy_intp count) {
  const Code mask = format.magnitudes() - 1, nan = format.nan_code();
  Code highest = 0, nearest = 255;
  for (npy_intp at = 0; at < count; ++at) {
    highest = std::max<Code>(highest, codes[at] & mask);
    nearest = std::min<Code>(nearest, codes[at] ^ nan);
  }
  return format.nan == Nan::none ? highest == mask : highest > format.max_code() || nearest == 0;
}

double value_at(const char* source, Type type, npy_intp at) {
  if (type == Type::float64) return reinterpret_cast<const double*>(source)[at];
  std::uint32_t bits = 0;
  std::memcpy(&bits, source + at * size_of(type), size_of(type));
  if (type == Type::float16) bits = widen_bits<Float16, Float32>(bits);
  float value;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

Entry narrow_piece(const Small& to, const char* source, Type type, Code* codes, npy_intp count) {
  const EncodeRun run{source, type, nullptr, nullptr, reinterpret_cast<char*>(codes), count, 4096};
  const bool has_nan = kernels_in_use->encode(to.cast, run) & found_nan;
  Entry flags = has_nan && to.cast.format.nan == Nan::none ? lost_nan : 0;
  if (any_suspect(to.cast.format, codes, count))
    for (npy_intp at = 0; at < count; ++at)
      if (!(std::abs(to.values[codes[at]]) < to.values[to.cast.max_code]))
        flags |= to.narrow(value_at(source, type, at));
  return flags;
}

void narrow(void* from, void* to, npy_intp count, void* from_array, void* to_array) {
  const Small &target = *small_of(descr_of(to_array)), *small = small_of(descr_of(from_array));
  const Type type = float_type(descr_of(from_array));
  Entry flags = 0;
  {
    const WithoutGil released(count);
    const DefaultFloatingPoint environment;
    alignas(64) char wide[piece * 4];
    for (npy_intp at = 0; at < count; at += piece) {
      const npy_intp size = std::min(piece, count - at);
      const char* source = static_cast<char*>(from) + at * size_of(type);
      if (small)
        kernels_in_use->decode(small->cast.format, {source, nullptr, wide, Type::float32, size});
      flags |= narrow_piece(target, small ? wide : source, small ? Type::float32 : type,
                            static_cast<Code*>(to) + at, size);
    }
  }
  target.report(flags & ~underflowed);
}

void widen(void* from, void* to, npy_intp count, void* from_array, void* to_array) {
  const WithoutGil released(count);
  const DefaultFloatingPoint environment;
  kernels_in_use->decode(small_of(descr_of(from_array))->cast.format,
                         {static_cast<char*>(from), nullptr, static_cast<char*>(to),
                          float_type(descr_of(to_array)), count});
}

void to_bool(void* from, void* to, npy_intp count, void* from_array, void*) {
  const double* const values = small_of(descr_of(from_array))->values;
  for (npy_intp at = 0; at < count; ++at)
    static_cast<npy_bool*>(to)[at] = values[static_cast<Code*>(from)[at]] != 0;
}

void in_python(void* from, void* to, npy_intp count, void* from_array, void* to_array) {
  const auto part = [&](void* data, void* array, npy_intp at) {
    const npy_intp size = PyDataType_ELSIZE(descr_of(array)),
                   length = std::min(8 * piece, count - at);
    return borrowed_array(descr_of(array), static_cast<char*>(data) + at * size, length, size);
  };
  const int raised =
      std::fetestexcept(FE_ALL_EXCEPT);  // by a ufunc that is casting; NumPy clears them
  for (npy_intp at = 0; at < count && !PyErr_Occurred(); at += 8 * piece)
    if (const Owned source = part(from, from_array, at))
      if (const Owned target = part(to, to_array, at))
        Owned(PyObject_CallMethod(callbacks, "cast", "OO", source.get(), target.get()));
  raise_flags(raised);
}

constexpr npy_intp text_length = 32;  // as for NumPy's own floats

NPY_CASTING choose_length(PyObject*, PyArray_DTypeMeta* const* types, PyArray_Descr* const* given,
                          PyArray_Descr** chosen, npy_intp*) {
  const bool is_unicode = types[1] == &PyArray_UnicodeDType;
  const npy_intp enough = text_length * (is_unicode ? 4 : 1);
  chosen[1] = PyArray_DescrNewFromType(is_unicode ? NPY_UNICODE : NPY_STRING);
  if (!chosen[1]) return NPY_CASTING(-1);
  PyDataType_SET_ELSIZE(chosen[1], given[1] ? PyDataType_ELSIZE(given[1]) : enough);
  Py_INCREF(reinterpret_cast<PyObject*>(chosen[0] = given[0]));
  return PyDataType_ELSIZE(chosen[1]) >= enough ? NPY_SAFE_CASTING : NPY_SAME_KIND_CASTING;
}

int to_text(PyArrayMethod_Context* context, char* const* data, const npy_intp* counts,
            const npy_intp* strides, NpyAuxData*) {
  if (const Owned source = borrowed_array(context->descriptors[0], data[0], *counts, strides[0]))
    if (const Owned target = borrowed_array(context->descriptors[1], data[1], *counts, strides[1]))
      if (Owned(PyObject_CallMethod(callbacks, "to_text", "OO", source.get(), target.get())))
        return 0;
  return -1;
}

// Stands for each function that NumPy demands of a DType that no array ever has.
void never_called() { Py_FatalError("an array has fp8kit's placeholder dtype"); }

// NumPy expects a DType to be a static struct, whose layout the stable ABI hides. So this class is
// made by a metaclass of the same size as NumPy's, and then handed to NumPy's. It is kept for good.
PyObject* blank_dtype_class() {
  const Owned size(
      PyObject_GetAttrString(reinterpret_cast<PyObject*>(&PyArrayDTypeMeta_Type), "__basicsize__"));
  if (!size) return nullptr;
  PyType_Slot none[] = {{}};
  PyType_Spec spec{"fp8kit._dtypes._numpy.Blank", int(PyLong_AsLong(size.get())), 0,
                   Py_TPFLAGS_DEFAULT, none};
  const Owned metaclass(PyType_FromSpecWithBases(&spec, reinterpret_cast<PyObject*>(&PyType_Type)));
  if (!metaclass) return nullptr;
  // NumPy asks only that these two methods are not inherited.
  PyObject* const blank = PyObject_CallFunction(metaclass.get(), "s(){sOsO}", "Placeholder",
                                                "__repr__", Py_None, "__str__", Py_None);
  if (!blank) return nullptr;
  PyObject_GC_UnTrack(blank);
  Py_SET_TYPE(blank, &PyArrayDTypeMeta_Type);
  return blank;
}

}  // namespace

// `PyArray_RegisterCastFunc` cannot choose a length, so `astype(str)` would keep one character.
// Casts that can are accepted only along with a new DType, so a placeholder brings them in.
PyObject* add_text_casts(PyObject*, PyObject* arguments) {
  PyObject *ours, *unused_scalar;
  if (!PyArg_ParseTuple(arguments, "O!O!", &PyArrayDTypeMeta_Type, &ours, &PyType_Type,
                        &unused_scalar))
    return nullptr;
  PyObject* const placeholder = blank_dtype_class();
  if (!placeholder) return nullptr;

  void *const never = reinterpret_cast<void*>(never_called), *const loop =
                                                                 reinterpret_cast<void*>(to_text);
  PyType_Slot text[] = {{NPY_METH_resolve_descriptors, reinterpret_cast<void*>(choose_length)},
                        {NPY_METH_strided_loop, loop},
                        {NPY_METH_unaligned_strided_loop, loop},
                        {}};
  PyType_Slot copy[] = {
      {NPY_METH_strided_loop, never}, {NPY_METH_unaligned_strided_loop, never}, {}};
  PyType_Slot items[] = {
      {NPY_DT_getitem, never}, {NPY_DT_setitem, never}, {NPY_DT_ensure_canonical, never}, {}};
  auto* const source = reinterpret_cast<PyArray_DTypeMeta*>(ours);
  PyArray_DTypeMeta* pairs[][2] = {
      {nullptr, nullptr}, {source, &PyArray_UnicodeDType}, {source, &PyArray_BytesDType}};
  const auto flags = NPY_ARRAYMETHOD_FLAGS(NPY_METH_REQUIRES_PYAPI | NPY_METH_SUPPORTS_UNALIGNED |
                                           NPY_METH_NO_FLOATINGPOINT_ERRORS);
  PyArrayMethod_Spec itself{"fp8kit", 1, 1, NPY_NO_CASTING, flags, pairs[0], copy},
      to_unicode{"fp8kit", 1, 1, NPY_SAME_KIND_CASTING, flags, pairs[1], text},
      to_bytes{"fp8kit", 1, 1, NPY_SAME_KIND_CASTING, flags, pairs[2], text};
  PyArrayMethod_Spec* casts[] = {&itself, &to_unicode, &to_bytes, nullptr};
  PyArrayDTypeMeta_Spec spec{reinterpret_cast<PyTypeObject*>(unused_scalar), 0, casts, items,
                             nullptr};
  if (PyArrayInitDTypeMeta_FromSpec(reinterpret_cast<PyArray_DTypeMeta*>(placeholder), &spec) < 0)
    return nullptr;
  Py_RETURN_NONE;
}

PyArray_VectorUnaryFunc* cast_function(const PyArray_Descr* from, const PyArray_Descr* to) {
  if (small_of(to) && (small_of(from) || float_type(from) != Type::code)) return narrow;
  // float16 can overflow, which NumPy's own cast reports.
  if (to->type_num == NPY_FLOAT || to->type_num == NPY_DOUBLE) return widen;
  const Small* const small = small_of(from);
  if (to->type_num == NPY_HALF && small->values[small->cast.max_code] <= 65504) return widen;
  return to->type_num == NPY_BOOL ? to_bool : in_python;
}

}  // namespace fp8kit::core

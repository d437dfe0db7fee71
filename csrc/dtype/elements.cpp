// What NumPy asks of a dtype outside casts and ufuncs: items, copies, order and dot products.
#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include "dtype.hpp"

namespace fp8kit::core {
namespace {

const Small& in(void* array) { return *small_of(descr_of(array)); }
Code* codes_at(const void* data) { return static_cast<Code*>(const_cast<void*>(data)); }

PyObject* get(void* data, void* array) {
  return get_item(descr_of(array), static_cast<char*>(data));
}

// Warns of overflow or an invalid value, for callers after which NumPy does not check the flags.
int warn_of(Entry entry) {
  const int flags = (entry & (overflowed | invalid)) >> 8;
  return flags ? PyUFunc_GiveFloatingpointErrors("cast", flags) : 0;
}

int set(PyObject* item, void* data, void* array) {
  return set_item(descr_of(array), item, static_cast<char*>(data));
}

// A null source asks for a swap in place, which one byte does not need.
void copy_many(void* to, npy_intp to_stride, void* from, npy_intp stride, npy_intp count, int,
               void*) {
  for (npy_intp at = 0; from && at < count; ++at)
    codes_at(to)[at * to_stride] = codes_at(from)[at * stride];
}
void copy(void* to, void* from, int, void*) { copy_many(to, 0, from, 0, 1, 0, nullptr); }

npy_bool is_nonzero(void* data, void* array) { return in(array).values[*codes_at(data)] != 0; }

int compare(const void* a, const void* b, void* array) {
  const Code* const ranks = in(array).ranks;
  return ranks[*codes_at(a)] - ranks[*codes_at(b)];
}

// Where each rank starts in sorted order. Counting is stable, so it serves every kind of sort.
template <class CodeAt>
std::array<npy_intp, 257> starts(const Code* ranks, npy_intp count, CodeAt code_at) {
  std::array<npy_intp, 257> places{};
  for (npy_intp at = 0; at < count; ++at) ++places[ranks[code_at(at)] + 1];
  for (int rank = 0; rank < 256; ++rank) places[rank + 1] += places[rank];
  return places;
}

template <class Item, class CodeOf>
int sort_items(Item* items, npy_intp count, const Code* ranks, CodeOf code_of) {
  const std::unique_ptr<Item[]> old(new (std::nothrow) Item[count]);
  if (!old) return -1;
  const WithoutGil released(count);
  std::copy_n(items, count, old.get());
  auto places = starts(ranks, count, [&](npy_intp at) { return code_of(old[at]); });
  for (npy_intp at = 0; at < count; ++at) items[places[ranks[code_of(old[at])]]++] = old[at];
  return 0;
}

int sort(void* data, npy_intp count, void* array) {
  return sort_items(codes_at(data), count, in(array).ranks, [](Code code) { return code; });
}

int argsort(void* data, npy_intp* order, npy_intp count, void* array) {
  return sort_items(order, count, in(array).ranks, [&](npy_intp at) { return codes_at(data)[at]; });
}

// `argmax` and `argmin`. As in NumPy, the first NaN is the result.
template <int sign>
int find_extreme(void* data, npy_intp count, npy_intp* best, void* array) {
  const Small& small = in(array);
  const Code* const codes = codes_at(data);
  *best = 0;
  for (npy_intp at = 1; at < count && small.values[codes[*best]] == small.values[codes[*best]];
       ++at)
    if (!std::islessequal(sign * small.values[codes[at]], sign * small.values[codes[*best]]))
      *best = at;
  return 0;
}

// Continues the sequence for `arange`, which has set the first two elements.
int fill(void* data, npy_intp count, void* array) {
  const Small& small = in(array);
  Code* const codes = codes_at(data);
  const double start = small.values[codes[0]], step = small.values[codes[1]] - start;
  Entry flags = 0;
  for (npy_intp at = 2; at < count; ++at) {
    const Entry entry = small.narrow(start + at * step);
    codes[at] = Code(entry);
    flags |= entry;
  }
  return warn_of(flags);
}

[[gnu::noinline]] void dot(const Small& small, const Code* a, npy_intp a_stride, const Code* b,
                           npy_intp b_stride, Code* result, npy_intp count) {
  double sum = 0;
  for (npy_intp at = 0; at < count; ++at)
    sum += small.values[a[at * a_stride]] * small.values[b[at * b_stride]];
  const Entry entry = small.narrow(sum);
  *result = Code(entry);
  small.report(entry);
}

// NumPy does not tell a dot product its dtype, so each dtype gets a function of its own.
constexpr std::size_t most_dtypes = 512;
const Small* owners[most_dtypes];

template <std::size_t slot>
void dot_of(void* a, npy_intp a_stride, void* b, npy_intp b_stride, void* result, npy_intp count,
            void*) {
  dot(*owners[slot], codes_at(a), a_stride, codes_at(b), b_stride, codes_at(result), count);
}

template <std::size_t... slots>
constexpr std::array<PyArray_DotFunc*, most_dtypes> dots(std::index_sequence<slots...>) {
  return {dot_of<slots>...};
}

}  // namespace

PyObject* get_item(PyArray_Descr* descr, char* data) {
  return PyFloat_FromDouble(small_of(descr)->values[*codes_at(data)]);
}

int set_item(PyArray_Descr* descr, PyObject* item, char* data) {
  const Small& small = *small_of(descr);
  if (PyObject_TypeCheck(item, small.descr->typeobj)) {
    *codes_at(data) = reinterpret_cast<Scalar*>(item)->code;
    return 0;
  }
  // Before NumPy 2.4, Python must see floats too: see `_dtypes/_quantiles.py`.
  constexpr int numpy_2_4 = 0x15;
  const bool is_ready = PyFloat_Check(item) && PyArray_RUNTIME_VERSION >= numpy_2_4;
  const Owned number(is_ready ? Py_NewRef(item)
                              : PyObject_CallMethod(callbacks, "as_float", "(O)", item));
  if (!number) return -1;
  const Entry entry = small.narrow(PyFloat_AsDouble(number.get()));
  if (entry & lost_nan) return small.report(entry) - 1;
  if (warn_of(entry) < 0) return -1;
  *codes_at(data) = Code(entry);
  return 0;
}

PyArray_ArrFuncs* element_functions(const Small& small) {
  const std::size_t slot = std::find(owners, owners + most_dtypes, nullptr) - owners;
  if (slot == most_dtypes) return nullptr;
  owners[slot] = &small;
  auto* const functions = new PyArray_ArrFuncs;
  PyArray_InitArrFuncs(functions);
  functions->getitem = get;
  functions->setitem = set;
  functions->copyswap = copy;
  functions->copyswapn = copy_many;
  functions->nonzero = is_nonzero;
  functions->compare = compare;
  std::fill_n(functions->sort, NPY_NSORTS, sort);
  std::fill_n(functions->argsort, NPY_NSORTS, argsort);
  functions->argmax = find_extreme<1>;
  functions->argmin = find_extreme<-1>;
  functions->fill = fill;
  functions->dotfunc = dots(std::make_index_sequence<most_dtypes>())[slot];
  return functions;
}

}  // namespace fp8kit::core

#include <cstring>

#include "../dispatch.hpp"
#include "../product/product.hpp"
#include "call.hpp"

namespace fp8kit::core {

PyObject* run_product(PyObject*, PyObject* arguments) {
  int isa, threads;
  PyObject *settings, *data_objects[2], *scale_objects[2], *factor_objects[2], *blocks[2],
      *result_object;
  if (!PyArg_ParseTuple(arguments, "iiS(OOOO!)(OOOO!)O", &isa, &threads, &settings,
                        &data_objects[0], &scale_objects[0], &factor_objects[0], &PyTuple_Type,
                        &blocks[0], &data_objects[1], &scale_objects[1], &factor_objects[1],
                        &PyTuple_Type, &blocks[1], &result_object))
    return nullptr;
  const Kernels* const kernels = kernels_for(isa, threads);
  Product product;
  if (!kernels || !unpack_settings(settings, &product.settings, sizeof(ProductSettings)))
    return nullptr;
  if (!can_run(product.settings.method, *kernels)) return refuse("instruction set");
  Buffer result, data[2], scales[2];
  if (!result.open(result_object, writable)) return nullptr;
  const int rank = result.ndim, outer = rank - 2;
  if (rank < 2 || rank > max_rank || result.itemsize != 4 || !result.len) return refuse("result");
  Count depth = 0;
  for (int side = 0; side < 2; ++side) {
    if (!data[side].open(data_objects[side], PyBUF_STRIDES) ||
        !scales[side].open(scale_objects[side], PyBUF_STRIDES))
      return nullptr;
    if (data[side].ndim != rank || scales[side].ndim != rank ||
        PyTuple_Size(blocks[side]) != rank ||
        data[side].itemsize != size_of(product.settings.types[side]) ||
        scales[side].itemsize != product.settings.scale_types[side].size())
      return refuse("factor");
    if (!side) depth = data[0].shape[rank - 1] * (product.settings.packed[0] ? 2 : 1);
    Buffer tensor_scale;
    if (!tensor_scale.open(factor_objects[side], PyBUF_STRIDES)) return nullptr;
    if (tensor_scale.buf && tensor_scale.len != 4) return refuse("tensor scale");
    if (tensor_scale.buf)
      std::memcpy(&product.settings.scale_types[side].factor, tensor_scale.buf, 4);
    Factor& factor = product.factors[side];
    factor.data = data[side].data();
    factor.scales = scales[side].data();
    for (int axis = 0; axis < rank; ++axis) {
      const Count length = axis < outer    ? result.shape[axis]
                           : axis == outer ? result.shape[outer + side]
                                           : depth;
      factor.strides[axis] = data[side].strides[axis];
      factor.scale_strides[axis] = scales[side].strides[axis];
      factor.block[axis] = PyLong_AsLongLong(PyTuple_GetItem(blocks[side], axis));
      if (factor.block[axis] < 1) return PyErr_Occurred() ? nullptr : refuse("block");
      const Count per_byte = product.settings.packed[side] && axis > outer ? 2 : 1;
      if (length < 1 || data[side].shape[axis] * per_byte != length ||
          scales[side].shape[axis] != divide_up(length, factor.block[axis]))
        return refuse("shape of factor");
    }
  }
  product.batch_rank = outer;
  std::copy_n(result.shape, outer, product.batch);
  product.rows = result.shape[outer];
  product.columns = result.shape[outer + 1];
  product.depth = depth;
  product.result = static_cast<float*>(result.buf);
  return finish(true, [&] { return multiply(product, *kernels, threads); });
}

}  // namespace fp8kit::core

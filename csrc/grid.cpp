#include "grid.hpp"

#include <algorithm>
#include <cstdlib>

namespace fp8kit::core {

Grid::Grid(const Request& request)
    : last(-1), size(1), block_count(1), dense_axis(-1), packed(request.settings.packed) {
  for (int axis = 0; axis < request.rank; ++axis) {
    const Count length = request.shape[axis], stride = request.strides[axis];
    const Count width = std::min(request.block[axis], length);
    if (length == 1) continue;
    size *= length;
    block_count *= divide_up(length, width);
    // Two axes are one if the elements run on evenly from row to row, and the blocks do too.
    const bool joins = last >= 0 && strides[last] == length * stride &&
                       (width == length || (block[last] == 1 && length % width == 0));
    if (!joins) {
      ++last;
      shape[last] = block[last] = 1;
    }
    shape[last] *= length;
    block[last] *= width;
    strides[last] = stride;
  }
  if (last < 0) {
    last = 0;
    shape[0] = block[0] = 1;
    strides[0] = size_of(request.settings.source);
  }
  Count densest = std::abs(strides[last]);
  for (int axis = 0; axis < last; ++axis) {
    if (strides[axis] != 0 && std::abs(strides[axis]) < densest) {
      densest = std::abs(strides[axis]);
      dense_axis = axis;
    }
  }
}

Count Grid::element_at(const Count* index) const {
  Count position = 0;
  for (int axis = 0; axis <= last; ++axis) position = position * shape[axis] + index[axis];
  return position;
}

Count Grid::block_at(const Count* index) const {
  Count position = 0;
  for (int axis = 0; axis <= last; ++axis)
    position = position * divide_up(shape[axis], block[axis]) + index[axis] / block[axis];
  return position;
}

Tiling::Tiling(const Grid& grid, Count target, bool whole_blocks) : grid_(grid) {
  const auto unit_of = [&](int axis) -> Count {
    return whole_blocks ? grid.block[axis] : grid.packed && axis == grid.last ? 2 : 1;
  };
  for (int axis = 0; axis <= grid.last; ++axis) {
    extent_[axis] = unit_of(axis);
    tile_size_ *= extent_[axis];
  }
  // Lengthens an axis by whole units, to at least `least` or until the tile has `target` elements.
  const auto grow = [&](int axis, Count least, Count target) {
    const Count unit = unit_of(axis);
    const Count others = tile_size_ / extent_[axis];
    const Count units = std::max(target / others / unit, divide_up(least, unit));
    extent_[axis] = std::clamp(units * unit, extent_[axis], grid.shape[axis]);
    tile_size_ = others * extent_[axis];
  };

  // A transposed source is read along its dense axis, so a tile needs whole cache lines of that.
  if (grid.dense_axis >= 0) grow(grid.dense_axis, 32, 0);
  // The rows of a tall tile are kept long enough for the hardware's prefetcher, if cache allows.
  const Count rows = tile_size_ / extent_[grid.last];
  grow(grid.last, std::clamp<Count>((256 << 10) / rows, 64, 1024), target);
  for (int axis = grid.last - 1; axis >= 0; --axis) grow(axis, 1, target);

  for (int axis = 0; axis <= grid.last; ++axis)
    count_ *= divide_up(grid.shape[axis], extent_[axis]);
}

void Tiling::find(Count number, Box& tile) const {
  for (int axis = grid_.last; axis >= 0; --axis) {
    const Count across = divide_up(grid_.shape[axis], extent_[axis]);
    tile.start[axis] = number % across * extent_[axis];
    tile.size[axis] = std::min(extent_[axis], grid_.shape[axis] - tile.start[axis]);
    number /= across;
  }
}

}  // namespace fp8kit::core

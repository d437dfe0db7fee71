// An array's axes, and the tiles that it is worked through in.
#pragma once

#include <algorithm>

#include "request.hpp"

namespace fp8kit::core {

constexpr Count divide_up(Count a, Count b) { return (a + b - 1) / b; }
constexpr Count round_up(Count count, Count step) { return divide_up(count, step) * step; }

struct Span {
  Count start, size;
  Count end() const { return start + size; }
};

// Cuts a span into a number of parts, as equal as whole units allow.
struct Parts {
  Span whole;
  Count unit, count;

  Span operator[](Count part) const {
    const Count units = divide_up(whole.size, unit), start = part * units / count * unit;
    return {whole.start + start, std::min((part + 1) * units / count * unit, whole.size) - start};
  }
};

// Stops, and returns false, as soon as a visit does.
template <class Visit>
bool for_each_piece(Span whole, Count most, Visit visit) {
  for (Count at = whole.start; at < whole.end(); at += most)
    if (!visit(Span{at, std::min(most, whole.end() - at)})) return false;
  return true;
}

// The fewest axes that describe a request's elements and blocks. A row lies along the last.
struct Grid {
  explicit Grid(const Request& request);

  int last;  // the number of the last axis
  Count size;
  Count block_count;
  Count shape[max_rank];
  Count block[max_rank];
  Count strides[max_rank];  // the source's, in bytes
  // The axis along which the source is densest, if that is not the last: -1 otherwise.
  int dense_axis;
  bool packed;  // if so, tiles start at even places along the last axis

  // Where an element comes in C order, and where its block does.
  Count element_at(const Count* index) const;
  Count block_at(const Count* index) const;
};

struct Box {
  Count start[max_rank];
  Count size[max_rank];
};

// Calls `visit(index)` with the first element of rows of the box: every `step[axis]`-th along each
// axis, or every one if `step` is null.
template <class Visit>
void for_each_row(const Box& box, int last, const Count* step, Visit visit) {
  Count index[max_rank];
  for (int axis = 0; axis <= last; ++axis) index[axis] = box.start[axis];
  while (true) {
    visit(static_cast<const Count*>(index));
    int axis = last - 1;
    for (; axis >= 0; --axis) {
      index[axis] += step ? step[axis] : 1;
      if (index[axis] < box.start[axis] + box.size[axis]) break;
      index[axis] = box.start[axis];
    }
    if (axis < 0) return;
  }
}

// Cuts a grid into boxes of about `target` elements, numbered in C order.
class Tiling {
 public:
  // With `whole_blocks`, no block is cut, however large that makes a tile.
  Tiling(const Grid& grid, Count target, bool whole_blocks);

  Count count() const { return count_; }
  Count tile_size() const { return tile_size_; }
  void find(Count number, Box& tile) const;

 private:
  const Grid& grid_;
  Count extent_[max_rank];
  Count count_ = 1;
  Count tile_size_ = 1;
};

}  // namespace fp8kit::core

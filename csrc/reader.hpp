// Presents a tile of any layout and type as contiguous rows of a type that kernels take.
#pragma once

#include "grid.hpp"
#include "scratch.hpp"

namespace fp8kit::core {

class Reader {
 public:
  Reader(const Request& request, const Grid& grid, const Kernels& kernels);

  // Makes a tile current, in place if it can be and in scratch if not. Returns `Found` bits.
  unsigned read(const Box& tile);

  Type type() const { return type_; }

  // Whether the current tile's rows follow one another in memory.
  bool is_packed() const { return is_packed_; }

  // The address of an element of the current tile.
  const char* at(const Count* index) const {
    const char* address = data_;
    for (int axis = 0; axis <= grid_.last; ++axis)
      address += (index[axis] - tile_->start[axis]) * strides_[axis];
    return address;
  }

 private:
  void pack(char* to, Count size);
  unsigned convert(const char* from, Count count, char* to) const;

  const Request& request_;
  const Grid& grid_;
  const Kernels& kernels_;
  const Type type_;
  const Box* tile_ = nullptr;
  const char* data_ = nullptr;
  Count strides_[max_rank];
  bool is_packed_ = false;
  Scratch<char> gathered_, converted_;
};

}  // namespace fp8kit::core

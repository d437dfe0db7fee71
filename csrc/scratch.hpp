// Working memory for kernels.
#pragma once

#include <cstring>
#include <memory>

#include "kernels/table.hpp"

namespace fp8kit::core {

// An aligned array with the margin that kernels need. It is allocated on first use.
template <class T>
class Scratch {
 public:
  // The contents are lost if the array has to grow.
  T* reserve(Count count) {
    if (count > capacity_) std::memset(reserve_uncleared(count), 0, bytes_for(count));
    return data_;
  }

  // For a large array of which only what was written is read.
  T* reserve_uncleared(Count count) {
    if (count > capacity_) {
      // Aligned by hand: glibc reuses freed aligned blocks poorly, which would swell the heap.
      memory_.reset(new char[bytes_for(count) + alignment]);
      data_ = reinterpret_cast<T*>(memory_.get() + -std::uintptr_t(memory_.get()) % alignment);
      capacity_ = count;
    }
    return data_;
  }

  T* zeroed(Count count) {
    return static_cast<T*>(std::memset(reserve(count), 0, count * sizeof(T)));
  }

 private:
  static constexpr std::size_t alignment = 64;
  static std::size_t bytes_for(Count count) { return (count + scratch_margin) * sizeof(T); }

  std::unique_ptr<char[]> memory_;
  T* data_ = nullptr;
  Count capacity_ = 0;
};

}  // namespace fp8kit::core

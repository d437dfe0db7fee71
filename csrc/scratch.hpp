// Working memory for kernels.
#pragma once

#include <cstring>
#include <memory>
#include <new>

#include "kernels/table.hpp"

namespace fp8kit::core {

// An aligned array with the margin that kernels need. It is allocated on first use.
template <class T>
class Scratch {
 public:
  // The contents are lost if the array has to grow.
  T* reserve(Count count) {
    if (count > capacity_) std::memset(reserve_uncleared(count), 0, bytes_for(count));
    return data_.get();
  }

  // For a large array of which only what was written is read.
  T* reserve_uncleared(Count count) {
    if (count > capacity_) {
      data_.reset(static_cast<T*>(::operator new(bytes_for(count), alignment)));
      capacity_ = count;
    }
    return data_.get();
  }

  T* zeroed(Count count) {
    return static_cast<T*>(std::memset(reserve(count), 0, count * sizeof(T)));
  }

 private:
  static constexpr std::align_val_t alignment{64};
  static std::size_t bytes_for(Count count) { return (count + scratch_margin) * sizeof(T); }
  struct Release {
    void operator()(T* data) const { ::operator delete(data, alignment); }
  };

  std::unique_ptr<T, Release> data_;
  Count capacity_ = 0;
};

}  // namespace fp8kit::core

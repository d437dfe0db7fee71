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
    if (count > capacity_) {
      const std::size_t bytes = (count + scratch_margin) * sizeof(T);
      data_.reset(static_cast<T*>(std::memset(::operator new(bytes, alignment), 0, bytes)));
      capacity_ = count;
    }
    return data_.get();
  }

  T* zeroed(Count count) {
    return static_cast<T*>(std::memset(reserve(count), 0, count * sizeof(T)));
  }

 private:
  static constexpr std::align_val_t alignment{64};
  struct Release {
    void operator()(T* data) const { ::operator delete(data, alignment); }
  };

  std::unique_ptr<T, Release> data_;
  Count capacity_ = 0;
};

}  // namespace fp8kit::core

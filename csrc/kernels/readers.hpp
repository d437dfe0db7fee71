// Widening a step of a line in registers, for `lines.hpp`.
#pragma once

#include "decode.hpp"
#include "panels.hpp"

namespace fp8kit::core::FP8KIT_ISA {

#ifdef FP8KIT_VECTOR_BYTES
constexpr Count step_bytes = Count(sizeof(U8)) < line_step ? sizeof(U8) : line_step;
using Group = std::uint8_t __attribute__((vector_size(step_bytes)));

// Lines of a run that are read side by side.
struct Lines {
  Count first, apart;

  FP8KIT_INLINE Count operator[](int line) const { return first + line * apart; }
};

FP8KIT_INLINE bool has_lone_nan(const Format& format) { return format.nan == Nan::negative_zero; }

// Readers hand `use(i, values)` the vectors of `step` codes, divided by `gain()`.
class HalvesReader {
 public:
  static constexpr Count step = line_step, size = 1;

  FP8KIT_INLINE static bool takes(const Format& format) {
    return Halves::takes(format) && !(has_lone_nan(format) && format.infinity);
  }

  FP8KIT_INLINE explicit HalvesReader(const Format& format)
      : halves_(opaque(Halves(format))),
        flip_(opaque(splat<Group>(std::uint8_t(has_lone_nan(format) ? 127 : 0)))),
        fill_(opaque(splat<Group>(std::uint8_t(has_lone_nan(format) ? 0 : 128)))),
        highest_finite_(has_lone_nan(format) ? 254 : 128 + format.max_code()) {}

  FP8KIT_INLINE F32 gain() const { return halves_.gain; }

  template <class Use>
  FP8KIT_INLINE void operator()(const char* from, Use use) {
    // This brings the codes of NaN and Inf to the top of the bytes.
    FP8KIT_UNROLLED(Count part = 0; part < step; part += sizeof(Group))
    highest_ = greater(highest_, Group((load<Group>(from + part) | fill_) ^ flip_));
    FP8KIT_UNROLLED(Count part = 0; part < step; part += Halves::step)
    halves_(from + part, [&](Count at, F32 values) FP8KIT_LAMBDA { use(part + at, values); });
  }

  FP8KIT_INLINE bool misread() const {
    std::uint64_t words[sizeof(Group) / 8], found = 0;
    store(words, Group(highest_ > splat<Group>(highest_finite_)));
    for (const std::uint64_t word : words) found |= word;
    return found;
  }

 private:
  Halves halves_;
  Group flip_, fill_, highest_ = {};
  std::uint8_t highest_finite_;
};

// Reads 16-bit floats, whose NaN and Inf need no care.
template <Type type>
struct WideReader {
  static constexpr Count step = line_step, size = 2;

  FP8KIT_INLINE explicit WideReader(const Format&) {}
  FP8KIT_INLINE F32 gain() const { return every(1); }
  FP8KIT_INLINE bool misread() const { return false; }

  template <class Use>
  FP8KIT_INLINE void operator()(const char* from, Use use) const {
    FP8KIT_UNROLLED(Count at = 0; at < step; at += lanes)
    use(at, load_floats<type>(from + at * size));
  }
};

#ifdef FP8KIT_BYTE_LOOKUP
// Decodes by table lookup: fewer instructions than `HalvesReader`, and right for NaN and Inf too.
struct TableReader : private TableDecoder {
  using TableDecoder::step, TableDecoder::TableDecoder;
  static constexpr Count size = 1;

  // Whether each step is two whole blocks, as with MX scales.
  FP8KIT_INLINE static bool has_half_blocks(const LineRun& run) {
    return 2 * run.block == step && !run.phase;
  }

  FP8KIT_INLINE static bool takes(const LineRun& run) {
    const bool is_one_block = run.phase + run.length <= run.block;
    return TableDecoder::takes(run.format) && !has_lone_nan(run.format) && run.length % step == 0 &&
           (is_one_block || (run.block | run.phase) % step == 0 || has_half_blocks(run));
  }

  FP8KIT_INLINE F32 gain() const { return every(1); }
  FP8KIT_INLINE bool misread() const { return false; }

  template <class Use>
  FP8KIT_INLINE void operator()(const char* from, Use use) const {
    F32 values[4];
    look_up_signed(high_, low_, load<U32>(from), values);
    FP8KIT_UNROLLED(Count part = 0; part < 4; ++part) use(part * lanes, values[part]);
  }
};
#endif
#endif

}  // namespace fp8kit::core::FP8KIT_ISA

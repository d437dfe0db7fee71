// Compiles every kernel for the instruction set whose file includes this one.
//
// Kernels call nothing from the standard library but memcpy: the linker keeps one copy of an inline
// function, and it could keep the one that needs AVX2.
#pragma once

#include "accumulate.hpp"
#include "decode.hpp"
#include "encode.hpp"
#include "feedback.hpp"
#include "integers.hpp"
#include "lines.hpp"
#include "nibbles.hpp"
#include "pairs.hpp"
#include "panels.hpp"
#include "quantize.hpp"
#include "random.hpp"
#include "round.hpp"
#include "scale.hpp"
#include "screen.hpp"
#include "search.hpp"
#include "squares.hpp"
#include "strips.hpp"
#include "tensor_core.hpp"

#define FP8KIT_QUOTE(name) #name
#define FP8KIT_NAME(name) FP8KIT_QUOTE(name)

namespace fp8kit::core::FP8KIT_ISA {

const Kernels kernels = {
    FP8KIT_NAME(FP8KIT_ISA),
    lanes,
    encode,
    decode,
    round_in_range,
    generate,
    measure,
    choose_scales,
    spread,
    quantize,
    dot_panel,
    mix_panel,
    multiply_lines,
    widen_lines,
    add_group,
    accumulate,
    search,
    screen_scales,
    round_with_feedback,
    pack,
    unpack,
    squares,
    magnify_row,
    interleave_lines,
    widen_strip,
    multiply_strips,
    make_pairs,
    finish_pairs,
    multiply_pairs,
    integers,
};

}  // namespace fp8kit::core::FP8KIT_ISA

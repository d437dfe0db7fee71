// Calibration's rounding: each weight takes up the errors of the rows and columns before it.
//
// No sum runs across lanes and nothing is fused, so every instruction set gives the same bits.
#pragma once

#include "nearest.hpp"

namespace fp8kit::core::FP8KIT_ISA {

// The scale under which the block at `start` costs least, given the feedback within that block.
// Each lane tries one candidate.
inline float cheapest_scale(const FeedbackRun& run, const Nearest& nearest, const float* weights,
                            const float* targets, Count start) {
  const ScaleChoice& choice = run.choice;
  std::uint32_t amax = 0;
  for (Count at = 0; at < choice.block; ++at)
    amax = greater(amax, as<std::uint32_t>(targets[start + at]) & Float32::magnitude_mask);
  const float wanted =
      as<float>(amax) / as<float>(decode_float32(run.format.max_code(), run.format));
  Count covering = 0;  // the first of the scales that clips nothing
  for (Count step = 128; step; step /= 2)
    covering +=
        covering + step <= choice.count && choice.scales[covering + step - 1] < wanted ? step : 0;

  float scales[most_tried], costs[most_tried];
  for (Count at = 0; at < most_tried; ++at)
    scales[at] =
        choice.scales[lesser(greater(covering - choice.below + at, Count(0)), choice.count - 1)];
  for (Count first = 0; first < choice.tried; first += lanes) {
    const F32 scale = load<F32>(scales + first), inverse = every(1) / scale;
    F32 own[longest_searched_block], cost{};
    for (Count at = 0; at < choice.block; ++at) own[at] = every(targets[start + at]);
    for (Count at = 0; at < choice.block; ++at) {
      const F32 value = nearest(own[at] * inverse) * scale, miss = own[at] - value;
      const F32 error = weights[start + at] - value;
      cost += miss * miss * run.column_costs[start + at];
      const float* const shares = run.column_feedback + (start + at) * feedback_columns + start;
      for (Count later = at + 1; later < choice.block; ++later) own[later] += error * shares[later];
    }
    store(costs + first, cost);
  }
  Count best = choice.below;
  for (Count at = 0; at < choice.tried; ++at) best = costs[at] < costs[best] ? at : best;
  return scales[best];
}

inline void round_with_feedback(const FeedbackRun& run) {
  const Nearest nearest(run.format);
  constexpr Count width = feedback_columns, step = 4 * lanes;
  for (Count row = 0; row < run.rows; ++row) {
    const float* const weights = run.weights + row * width;
    float* const misses = run.targets + row * width;
    float* const scales = run.scales + row * width;
    float from_rows[width], targets[width];
    for (Count start = 0; start < width; start += step) {
      F32 sums[step / lanes] = {};
      for (Count earlier = 0; earlier < row; ++earlier)
        for (Count at = 0; at < step / lanes; ++at)
          sums[at] += load<F32>(run.targets + earlier * width + start + at * lanes) *
                      run.row_feedback[row * run.rows + earlier];
      std::memcpy(from_rows + start, sums, sizeof sums);
    }
    for (Count at = 0; at < width; ++at) targets[at] = misses[at] + from_rows[at];

    for (Count at = 0; at < width; ++at) {
      if (run.choice.count)
        scales[at] = at % run.choice.block ? scales[at - 1]
                                           : cheapest_scale(run, nearest, weights, targets, at);
      float rounded[lanes];
      store(rounded, nearest(every(targets[at] * (1 / scales[at]))));
      const float value = (run.elements[row * width + at] = rounded[0]) * scales[at];
      misses[at] = targets[at] - from_rows[at] - value;
      // The shares of the columns up to this one are zeros.
      for (Count later = at - at % lanes; later < width; later += lanes)
        store(targets + later,
              load<F32>(targets + later) +
                  load<F32>(run.column_feedback + at * width + later) * (weights[at] - value));
    }
  }
}

}  // namespace fp8kit::core::FP8KIT_ISA

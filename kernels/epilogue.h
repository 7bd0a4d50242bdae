// Bias, ReLU, dropout and the ReLU mask, applied to results that are still in registers.
#pragma once

#include "noise.h"
#include "vector.h"

namespace dgcn {
namespace {

// Writes finished rows of one output matrix.
class Finisher {
 public:
  Finisher(const Epilogue& epilogue, const Matrix& out, bool may_stream)
      : steps_(epilogue),
        out_(out),
        survivor_scale_(static_cast<float>(epilogue.survivor_scale)),
        relu_mask_scale_(static_cast<float>(epilogue.relu_mask_scale)),
        has_steps_(epilogue.bias || epilogue.relu || epilogue.vertices || epilogue.relu_mask),
        streams_(may_stream && suits_streaming(out)) {}

  // Finishes kVectors vectors of `row` from `column`. Only the last may reach past the end of the row.
  template <int kVectors>
  DGCN_INLINE void write(Floats (&values)[kVectors], Index row, Index column) const {
    const int last_lanes = lanes_within(out_.width - column - (kVectors - 1) * kLanes);
    if (has_steps_) apply_steps(values, row, column, last_lanes);
    float* target = out_.row(row) + column;
    if (streams_) {
      DGCN_UNROLL
      for (int v = 0; v < kVectors; ++v) stream(target + v * kLanes, values[v]);
      return;
    }
    DGCN_UNROLL
    for (int v = 0; v < kVectors - 1; ++v) store(target + v * kLanes, values[v]);
    store_first(target + (kVectors - 1) * kLanes, values[kVectors - 1], last_lanes);
  }

  // Fetches what `write` will touch in `count` columns of a row.
  DGCN_INLINE void anticipate(Index row, Index column, Index count) const {
    if (steps_.vertices) prefetch(steps_.vertices + row);
    if (steps_.relu_mask) prefetch_floats(steps_.relu_mask + row * steps_.relu_mask_stride + column, count);
    if (!streams_) prefetch_floats(out_.row(row) + column, count);
  }

  // Ends a task.
  DGCN_INLINE void flush() const {
    if (streams_) end_streams();
  }

 private:
  template <int kVectors>
  DGCN_INLINE void apply_steps(Floats (&values)[kVectors], Index row, Index column, int last_lanes) const {
    if (steps_.bias) {
      DGCN_UNROLL
      for (int v = 0; v < kVectors; ++v) values[v] += load_part<kVectors>(steps_.bias + column, v, last_lanes);
    }
    if (steps_.relu) {
      DGCN_UNROLL
      for (int v = 0; v < kVectors; ++v) values[v] = values[v] < 0 ? Floats{} : values[v];
    }
    if (steps_.vertices) {
      const std::uint64_t seed = row_seed(steps_.key, steps_.vertices[row]);
      const auto threshold = static_cast<std::int32_t>(steps_.threshold);
      DGCN_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const Ints drawn = noise(seed, feature_words(steps_.first_feature + column + v * kLanes));
        values[v] = drawn < threshold ? Floats{} : values[v] * survivor_scale_;
      }
    }
    if (steps_.relu_mask) {
      const float* relu_mask = steps_.relu_mask + row * steps_.relu_mask_stride + column;
      DGCN_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        values[v] = load_part<kVectors>(relu_mask, v, last_lanes) > 0 ? values[v] * relu_mask_scale_ : Floats{};
      }
    }
  }

  const Epilogue steps_;
  const Matrix out_;
  const float survivor_scale_, relu_mask_scale_;
  const bool has_steps_, streams_;
};

}  // namespace
}  // namespace dgcn

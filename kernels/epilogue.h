// The ReLU mask, bias, addend, ReLU and dropout, applied to results that are still in registers.
#pragma once

#include "activations.h"
#include "noise.h"

namespace dgcn {
namespace {

template <int kVectors>
DGCN_INLINE void drop_out(const Epilogue& steps, Floats (&values)[kVectors], Index row, Index column) {
  if (!steps.vertices) return;
  const std::uint64_t seed = row_seed(steps.key, steps.vertices[row]);
  const auto threshold = static_cast<std::int32_t>(steps.threshold);
  const auto scale = static_cast<float>(steps.survivor_scale);
  DGCN_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    const Ints drawn = noise(seed, feature_words(steps.first_feature + column + v * kLanes));
    values[v] = drawn < threshold ? Floats{} : values[v] * scale;
  }
}

// Writes finished rows of one output matrix.
class Finisher {
 public:
  Finisher(const Epilogue& epilogue, const Activations& out, bool may_stream)
      : steps_(epilogue),
        out_(out),
        relu_mask_scale_(static_cast<float>(epilogue.relu_mask_scale)),
        has_steps_(
            epilogue.relu_mask.data || epilogue.bias || epilogue.addend.data || epilogue.relu || epilogue.vertices),
        streams_(may_stream && suits_streaming(out)) {}

  // Finishes kVectors vectors of `row` from `column`. Only the last may reach past the end of the row.
  template <int kVectors>
  DGCN_INLINE void finish(Floats (&values)[kVectors], Index row, Index column) const {
    const int last_lanes = lanes_within(out_.width - column - (kVectors - 1) * kLanes);
    if (has_steps_) apply_steps(values, row, column, last_lanes);
    write(out_, row, column, last_lanes, values, streams_);
  }

  // Fetches what `finish` will touch in `count` columns of a row.
  DGCN_INLINE void anticipate(Index row, Index column, Index count) const {
    if (steps_.vertices) prefetch(steps_.vertices + row);
    if (steps_.relu_mask.data) prefetch_row(steps_.relu_mask, row, column, count);
    if (steps_.addend.data) prefetch_row(steps_.addend, row, column, count);
    if (!streams_) prefetch_row(out_, row, column, count);
  }

  // Ends a task.
  DGCN_INLINE void flush() const {
    if (streams_) end_streams();
  }

 private:
  template <int kVectors>
  DGCN_INLINE void apply_steps(Floats (&values)[kVectors], Index row, Index column, int last_lanes) const {
    Floats others[kVectors];
    if (steps_.relu_mask.data) {
      read(steps_.relu_mask, row, column, last_lanes, others);
      DGCN_UNROLL
      for (int v = 0; v < kVectors; ++v) values[v] = others[v] > 0 ? values[v] * relu_mask_scale_ : Floats{};
    }
    if (steps_.bias) {
      DGCN_UNROLL
      for (int v = 0; v < kVectors; ++v) values[v] += load_part<kVectors>(steps_.bias + column, v, last_lanes);
    }
    if (steps_.addend.data) {
      read(steps_.addend, row, column, last_lanes, others);
      DGCN_UNROLL
      for (int v = 0; v < kVectors; ++v) values[v] += others[v];
    }
    if (steps_.relu) {
      DGCN_UNROLL
      for (int v = 0; v < kVectors; ++v) values[v] = values[v] < 0 ? Floats{} : values[v];
    }
    drop_out(steps_, values, row, column);
  }

  const Epilogue steps_;
  const Activations out_;
  const float relu_mask_scale_;
  const bool has_steps_, streams_;
};

}  // namespace
}  // namespace dgcn

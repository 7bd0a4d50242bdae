// Bias, ReLU, dropout and the gate, applied to results that are still in registers.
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
        gate_scale_(static_cast<float>(epilogue.gate_scale)),
        streams_(may_stream && suits_streaming(out)) {}

  // Finishes kVectors vectors of `row` from `column`. Only the last may reach past the end of the row.
  template <int kVectors>
  DGCN_INLINE void write(Floats (&values)[kVectors], Index row, Index column) const {
    const int last_lanes = lanes_within(out_.width - column - (kVectors - 1) * kLanes);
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
    if (steps_.gate) {
      const float* gate = steps_.gate + row * steps_.gate_stride + column;
      DGCN_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        values[v] = load_part<kVectors>(gate, v, last_lanes) > 0 ? values[v] * gate_scale_ : Floats{};
      }
    }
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
    if (steps_.gate) prefetch_floats(steps_.gate + row * steps_.gate_stride + column, count);
    if (!streams_) prefetch_floats(out_.row(row) + column, count);
  }

  // Ends a task.
  DGCN_INLINE void flush() const {
    if (streams_) end_streams();
  }

 private:
  const Epilogue steps_;
  const Matrix out_;
  const float survivor_scale_, gate_scale_;
  const bool streams_;
};

// The operand's row for a result row's diagonal term, or a negative number.
DGCN_INLINE Index own_row(const Multiply& operands, Index row) {
  if (!operands.diagonal) return -1;
  const Index own = operands.diagonal_rows ? operands.diagonal_rows[row] : row;
  if (own >= operands.x.rows) throw kBadIndex;
  return own;
}

// Takes a row's sums over its entries through the remaining steps of a sparse product.
template <int kVectors>
DGCN_INLINE void finish_sums(
    const Multiply& operands, const Finisher& finisher, Floats (&sums)[kVectors], Index row, Index column) {
  const int last_lanes = lanes_within(operands.out.width - column - (kVectors - 1) * kLanes);
  if (operands.row_scale) {
    DGCN_UNROLL
    for (int v = 0; v < kVectors; ++v) sums[v] *= operands.row_scale[row];
  }
  if (operands.accumulate) {
    DGCN_UNROLL
    for (int v = 0; v < kVectors; ++v) sums[v] += load_part<kVectors>(operands.out.row(row) + column, v, last_lanes);
  }
  if (const Index own = own_row(operands, row); own >= 0) {
    const Floats factor = splat(operands.diagonal[row]);
    DGCN_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      sums[v] = multiply_add(factor, load_part<kVectors>(operands.x.row(own) + column, v, last_lanes), sums[v]);
    }
  }
  finisher.write(sums, row, column);
}

}  // namespace
}  // namespace dgcn

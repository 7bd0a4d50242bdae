// What the methods for the two tall products share: x·weightᵀ, and gradientᵀ·x.
//
// A method is a struct with these static members:
// - `cycles(vectors, density)`, roughly for one element of x that meets so many vectors.
// - `strips(width)`, its cut of the outputs. The weight is packed by it, with `kInputsPerWord` inputs in each word.
// - `multiply`, which finishes up to `kLinearRows` rows of x·weightᵀ, in `linear_room` floats of scratch.
// - `add_products`, which adds up to `kGradientRows` rows to the sums of OuterProducts, in `gradient_room` floats.
#pragma once

#include "epilogue.h"

namespace dgcn {
namespace {

// Cuts a width into strips of whole vectors.
struct Strips {
  Index vectors, count, unit;

  // As even as possible in steps of `unit` vectors, and at most `most` wide.
  Strips(Index width, Index most, Index unit = 1)
      : vectors(ceil_div(width, kLanes)), count(ceil_div(vectors, most)), unit(unit) {}
  Index first_column(Index strip) const {
    return std::min(vectors, ceil_div(ceil_div(vectors, unit) * strip, count) * unit) * kLanes;
  }
  Index floats(Index strip) const { return first_column(strip + 1) - first_column(strip); }

  // Calls body(vectors, column) for each strip, where `vectors` is a std::integral_constant.
  template <int kMost, class Body>
  DGCN_INLINE void each(const Body& body) const {
    for (Index strip = 0, column = 0; strip < count; ++strip) {
      const Index end = count == 1 ? vectors * kLanes : first_column(strip + 1);
      with_constant<kMost>((end - column) / kLanes, [&](auto constant) { body(constant, column); });
      column = end;
    }
  }
};

// Some rows of x·weightᵀ. In the packed weight, a strip has a row for each word of inputs.
struct LinearRows {
  const Activations& x;
  Index top, rows;
  const Strips& strips;
  const float* weight;
  const Finisher& finisher;
};

// sums[i, j] = Σ scalars[row, i]·vectors[row, j]. A method that skips zeros has x for its scalars.
struct OuterProducts {
  Activations scalars, vectors;

  Index stride() const { return round_up(vectors.width, kLanes); }
  Index sum_floats() const { return round_up(scalars.width * stride(), kLineFloats); }

  // Roughly the vector operations per row.
  Index cost() const { return (std::max<Index>(scalars.width, 8) + 8) * ceil_div(vectors.width, kLanes); }
};

// Covers up to `rows` rows from `first`, unless they are mostly gaps.
inline Lookahead rows_ahead(const Activations& x, Index first, Index rows, Index steps) {
  if (first >= x.rows || x.stride > 2 * x.width) return {};
  return {x.at(first, 0), ((std::min(rows, x.rows - first) - 1) * x.stride + x.width) * x.element_bytes, steps};
}

// Copies a strip of some rows, as floats and with zeros up to a whole vector.
template <int kVectors>
inline void pack_strip(const Activations matrix, Index top, Index rows, Index column, float* strip) {
  const int last_lanes = lanes_within(matrix.width - column - (kVectors - 1) * kLanes);
  for (Index row = 0; row < rows; ++row) {
    Floats values[kVectors];
    read(matrix, top + row, column, last_lanes, values);
    DGCN_UNROLL
    for (int v = 0; v < kVectors; ++v) store(strip + (row * kVectors + v) * kLanes, values[v]);
  }
}

// A bit for each non-zero among the next 64 floats, or as many as remain.
DGCN_INLINE std::uint64_t nonzero_bits(const float* first, Index remaining) {
  std::uint64_t bits = 0;
  if (remaining >= 64) {
    DGCN_UNROLL
    for (int lane = 0; lane < 64; lane += kLanes) bits |= std::uint64_t{nonzero_lanes(load(first + lane))} << lane;
  } else {
    for (Index lane = 0; lane < remaining; lane += kLanes) {
      bits |= std::uint64_t{nonzero_lanes(load_first(first + lane, lanes_within(remaining - lane)))} << lane;
    }
  }
  return bits;
}

}  // namespace
}  // namespace dgcn

// What the two tall products share: the shape of a register tile, and finding the non-zeros of a sparse operand.
#pragma once

#include "activations.h"

namespace dgcn {
namespace {

// A tile of sums is up to kTileVectors wide, and as tall as the registers allow.
constexpr int kTileVectors = kSumRegisters / 6;
constexpr Index kTileFloats = kTileVectors * kLanes;

constexpr int tile_height(int vectors) { return vectors == kTileVectors ? 6 : 8; }

// Cuts a width into strips of whole vectors, as even as possible and at most one tile wide.
struct Strips {
  Index vectors, count;

  explicit Strips(Index width) : vectors(ceil_div(width, kLanes)), count(ceil_div(vectors, kTileVectors)) {}
  Index first_column(Index strip) const { return ceil_div(vectors * strip, count) * kLanes; }
  Index floats(Index strip) const { return first_column(strip + 1) - first_column(strip); }
};

// The inner loops advance a Lookahead once in this many turns.
constexpr Index kTurnsPerAdvance = 32;

// Covers up to `rows` rows from `first`, unless they are mostly gaps.
inline Lookahead rows_ahead(const Activations& x, Index first, Index rows, Index steps) {
  if (first >= x.rows || x.stride > 2 * x.width) return {};
  return {x.at(first, 0), ((std::min(rows, x.rows - first) - 1) * x.stride + x.width) * x.element_bytes, steps};
}

// One turn of a register tile: sums[r] += scalar(r)·vectors.
template <int kRows, int kVectors, class Scalar>
DGCN_INLINE void add_outer_product(Floats (&sums)[kRows][kVectors], const Scalar& scalar, const float* vectors) {
  Floats factors[kVectors];
  DGCN_UNROLL
  for (int v = 0; v < kVectors; ++v) factors[v] = load(vectors + v * kLanes);
  DGCN_UNROLL
  for (int r = 0; r < kRows; ++r) {
    const Floats element = splat(scalar(r));
    DGCN_UNROLL
    for (int v = 0; v < kVectors; ++v) sums[r][v] = multiply_add(element, factors[v], sums[r][v]);
  }
}

// The share of non-zeros in a sample of the rows.
inline double sampled_density(const Activations& x) {
  Index nonzeros = 0, seen = 0;
  for (Index row = 0; row < x.rows; row += x.rows / 32 + 1, seen += x.width) {
    for (Index column = 0; column < x.width; column += kLanes) {
      nonzeros += __builtin_popcount(nonzero_lanes(read(x, row, column, lanes_within(x.width - column))));
    }
  }
  return seen ? static_cast<double>(nonzeros) / seen : 1.0;
}

// Lists the positions of a row's non-zeros, and returns their number.
DGCN_INLINE Index list_nonzeros(const float* row, Index width, std::int32_t* positions) {
  Index count = 0;
  for (Index first = 0; first < width; first += 64) {
    std::uint64_t found = 0;
    prefetch_stream(row + first, 64);
    if (first + 64 <= width) {
      DGCN_UNROLL
      for (int lane = 0; lane < 64; lane += kLanes)
        found |= std::uint64_t{nonzero_lanes(load(row + first + lane))} << lane;
    } else {
      for (Index lane = 0; first + lane < width; lane += kLanes) {
        found |= std::uint64_t{nonzero_lanes(load_first(row + first + lane, lanes_within(width - first - lane)))}
                 << lane;
      }
    }
    // Four at a time whether or not they exist, which spares most mispredicted branches; `positions` has room.
    const Index end = count + __builtin_popcountll(found);
    do {
      DGCN_UNROLL
      for (int step = 0; step < 4; ++step, found &= found - 1) {
        positions[count++] = static_cast<std::int32_t>(first) + __builtin_ctzll(found | std::uint64_t{1} << 63);
      }
    } while (count < end);
    count = end;
  }
  return count;
}

constexpr Index nonzero_list_size(Index width) { return round_up(width + 4, kLineFloats); }

// Whether skipping the zeros of x beats the dense product, when each element meets `outputs` others.
inline bool zeros_pay(const Activations& x, Index outputs) {
  if (x.width < 64) return false;
  const double vectors = static_cast<double>(ceil_div(outputs, kLanes));
  const double dense_cycles = 0.5 * vectors, cycles_per_nonzero = 5 + 2.5 * vectors, scan_cycles = 0.5;
  return scan_cycles + sampled_density(x) * cycles_per_nonzero < dense_cycles;
}

}  // namespace
}  // namespace dgcn

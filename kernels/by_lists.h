// The tall products for an x that is nearly all zeros, like bag-of-words features: a row's non-zeros are listed first.
#pragma once

#include "dense.h"

namespace dgcn {
namespace {

// Returns how many there are. `positions` needs room for four more than the width.
DGCN_INLINE Index list_nonzeros(const float* row, Index width, std::int32_t* positions) {
  Index count = 0;
  for (Index first = 0; first < width; first += 64) {
    prefetch_stream(row + first, 64);
    std::uint64_t found = nonzero_bits(row + first, width - first);
    // Four at a time whether or not they exist, which spares most mispredicted branches.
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

struct ByLists {
  static constexpr Index kInputsPerWord = 1, kLinearRows = 24, kGradientRows = 96;
  static constexpr int kStripVectors = 4;

  static double cycles(double vectors, double density) { return 0.5 + density * (5 + 2.5 * vectors); }
  static Strips strips(Index width) { return {width, kStripVectors}; }

  static Index linear_room(const Activations& x) { return floats_for(x, 1) + x.width + 4; }
  static Index gradient_room(const OuterProducts& products) { return linear_room(products.scalars); }

  static void multiply(const LinearRows& job, float* room) {
    const Activations x = job.x;
    auto* positions = reinterpret_cast<std::int32_t*>(room + floats_for(x, 1));
    for (Index row = job.top; row < job.top + job.rows; ++row) {
      const float* elements = as_floats(x, row, 1, room).data;
      const Index count = list_nonzeros(elements, x.width, positions);
      job.strips.each<kStripVectors>([&](auto vectors, Index column) {
        constexpr int kVectors = decltype(vectors)::value;
        Floats sums[kVectors] = {};
        for (Index nonzero = 0; nonzero < count; ++nonzero) {
          const float* weights = job.weight + column * x.width + Index{positions[nonzero]} * kVectors * kLanes;
          const Floats element = splat(elements[positions[nonzero]]);
          DGCN_UNROLL
          for (int v = 0; v < kVectors; ++v) sums[v] = multiply_add(element, load(weights + v * kLanes), sums[v]);
        }
        job.finisher.finish(sums, row, column);
      });
    }
  }

  static void add_products(const OuterProducts& products, Index top, Index rows, float* room, float* sums) {
    const Activations &scalars = products.scalars, &vectors = products.vectors;
    const Index stride = products.stride();
    const Strips cut = strips(vectors.width);
    auto* positions = reinterpret_cast<std::int32_t*>(room + floats_for(scalars, 1));
    for (Index row = top; row < top + rows; ++row) {
      const float* elements = as_floats(scalars, row, 1, room).data;
      const Index count = list_nonzeros(elements, scalars.width, positions);
      cut.each<kStripVectors>([&](auto constant, Index column) {
        constexpr int kVectors = decltype(constant)::value;
        Floats factors[kVectors];
        read(vectors, row, column, lanes_within(vectors.width - column - (kVectors - 1) * kLanes), factors);
        for (Index nonzero = 0; nonzero < count; ++nonzero) {
          float* target = sums + positions[nonzero] * stride + column;
          const Floats element = splat(elements[positions[nonzero]]);
          DGCN_UNROLL
          for (int v = 0; v < kVectors; ++v) {
            store(target + v * kLanes, multiply_add(element, factors[v], load(target + v * kLanes)));
          }
        }
      });
    }
  }
};

}  // namespace
}  // namespace dgcn

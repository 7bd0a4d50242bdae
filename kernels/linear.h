// out = x·weightᵀ for a tall x. The weight is packed once into strips; x is read where it lies.
#pragma once

#include "dense.h"
#include "epilogue.h"

namespace dgcn {
namespace {

// Rows are taken this many at a time, which is a multiple of every tile's height.
constexpr Index kLinearRows = 24;

// Strip s holds [inputs, its floats], and starts at inputs × its first column.
inline void pack_weight(const Linear& request, const Strips& strips, Index first, Index last, float* packed) {
  for (Index strip = 0; strip < strips.count; ++strip) {
    const Index column = strips.first_column(strip), floats = strips.floats(strip);
    const Index outputs = std::min(floats, request.out.width - column);
    for (Index input = first; input < last; ++input) {
      const float* source = request.weight + column * request.output_stride + input * request.input_stride;
      float* target = packed + column * request.x.width + input * floats;
      for (Index output = 0; output < outputs; ++output) target[output] = source[output * request.output_stride];
      std::fill(target + outputs, target + floats, 0.0f);
    }
  }
}

// x holds the rows from `first`.
template <int kVectors>
__attribute__((noinline)) void dense_strip(
    const Matrix x, const float* strip, Index first, Index column, const Finisher& finisher,
    Lookahead& shared_lookahead) {
  constexpr int kRows = tile_height(kVectors);
  constexpr Index kAhead = 16;  // a long strip comes from the second-level cache for every tile
  Lookahead lookahead = shared_lookahead;
  for (Index top = 0; top < x.rows; top += kRows) {
    const float* rows[kRows];
    DGCN_UNROLL
    for (int r = 0; r < kRows; ++r) {
      rows[r] = x.row(std::min(top + r, x.rows - 1));
      finisher.anticipate(first + top + kRows + r, column, kVectors * kLanes);
    }
    Floats sums[kRows][kVectors] = {};
    const float* weights = strip;
    for (Index input = 0; input < x.width;) {
      lookahead.advance();
      const Index stop = std::min(x.width, input + kTurnsPerAdvance);
      do {
        add_outer_product(sums, [&](int r) { return rows[r][input]; }, weights);
        DGCN_UNROLL
        for (int v = 0; v < kVectors; v += kLineVectors) prefetch(weights + (kAhead * kVectors + v) * kLanes);
        weights += kVectors * kLanes;
      } while (++input < stop);
    }
    DGCN_UNROLL
    for (int r = 0; r < kRows; ++r) {
      if (top + r < x.rows) finisher.finish(sums[r], first + top + r, column);
    }
  }
  shared_lookahead = lookahead;
}

inline void dense_rows(
    const Linear& request, const float* packed, const Finisher& finisher, Index first, Index last, float* room) {
  const Activations& x = request.x;
  const Strips strips(request.out.width);
  const auto height_of = [&](Index strip) { return tile_height(static_cast<int>(strips.floats(strip) / kLanes)); };
  // Widened rows that only one strip reads should not leave the first-level cache.
  const Index height = x.is_narrow() && strips.count == 1 ? height_of(0) : kLinearRows;
  Index steps = 0;
  for (Index strip = 0; strip < strips.count; ++strip) steps += height / height_of(strip);
  for (Index top = first; top < last; top += height) {
    Lookahead lookahead = rows_ahead(x, top + kLinearRows, height, steps * ceil_div(x.width, kTurnsPerAdvance));
    const Matrix rows = as_floats(x, top, std::min(height, last - top), room);
    for (Index strip = 0; strip < strips.count; ++strip) {
      const Index column = strips.first_column(strip);
      with_constant<kTileVectors>(strips.floats(strip) / kLanes, [&](auto vectors) {
        dense_strip<decltype(vectors)::value>(rows, packed + column * x.width, top, column, finisher, lookahead);
      });
    }
  }
}

inline void sparse_rows(
    const Linear& request, const float* packed, const Finisher& finisher, Index first, Index last, float* room,
    std::int32_t* positions) {
  const Activations& x = request.x;
  const Strips strips(request.out.width);
  for (Index row = first; row < last; ++row) {
    const float* elements = as_floats(x, row, 1, room).data;
    const Index count = list_nonzeros(elements, x.width, positions);
    for (Index strip = 0, column = 0; strip < strips.count; ++strip) {
      const Index floats = strips.first_column(strip + 1) - column;
      with_constant<kTileVectors>(floats / kLanes, [&](auto vectors) {
        constexpr int kVectors = decltype(vectors)::value;
        Floats sums[kVectors] = {};
        for (Index nonzero = 0; nonzero < count; ++nonzero) {
          const float* weights = packed + column * x.width + Index{positions[nonzero]} * kVectors * kLanes;
          const Floats element = splat(elements[positions[nonzero]]);
          DGCN_UNROLL
          for (int v = 0; v < kVectors; ++v) sums[v] = multiply_add(element, load(weights + v * kLanes), sums[v]);
        }
        finisher.finish(sums, row, column);
      });
      column += floats;
    }
  }
}

void linear(const Linear& request, Pool& pool, int threads) {
  const Activations& x = request.x;
  if (x.rows == 0 || request.out.width == 0) return;
  const Strips strips(request.out.width);
  threads = threads_for(x.rows * (x.width + 8) * strips.vectors / 2, threads);
  const bool skips_zeros = zeros_pay(x, request.out.width);
  const Scratch<float> packed(pool, x.width * strips.vectors * kLanes);
  const Scratch<float> widening(pool, threads * floats_for(x, kLinearRows));
  const Scratch<std::int32_t> positions(pool, threads * nonzero_list_size(x.width));
  // A narrow strip may fill only a part of a cache line, and streaming that is slow.
  const Finisher finisher(request.epilogue, request.out, !request.out.is_narrow());
  const Index task_rows = std::min<Index>(round_up(ceil_div(x.rows, 8 * threads), kLinearRows), 64 * kLinearRows);

  in_team(threads, [&](Worker& worker) {
    worker.share_ranges(
        x.width, 128, [&](Index first, Index last) { pack_weight(request, strips, first, last, packed.data); });
    worker.share_ranges(x.rows, task_rows, [&](Index first, Index last) {
      float* room = widening.data + worker.number * floats_for(x, kLinearRows);
      if (skips_zeros) {
        std::int32_t* own_positions = positions.data + worker.number * nonzero_list_size(x.width);
        sparse_rows(request, packed.data, finisher, first, last, room, own_positions);
      } else {
        dense_rows(request, packed.data, finisher, first, last, room);
      }
      finisher.flush();
    });
  });
}

}  // namespace
}  // namespace dgcn

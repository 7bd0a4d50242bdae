// The tall products for a dense x: a tile of sums stays in registers while outer products are added to it.
//
// Unless Pairs is void, both factors are words of two bfloat16, and Pairs::multiply_add adds both of their products.
#pragma once

#include "dense.h"

namespace dgcn {
namespace {

template <class Pairs>
class ByTiles {
  static constexpr bool kPaired = !std::is_void_v<Pairs>;

 public:
  // A multiple of every tile's height, and as many rows of words as stay in the first-level cache.
  static constexpr Index kInputsPerWord = kPaired ? 2 : 1, kLinearRows = 24, kGradientRows = 96 * kInputsPerWord;

  static double cycles(double vectors, double) { return 0.55 * vectors / kInputsPerWord; }
  static Strips strips(Index width) { return {width, kTileVectors}; }

  static Index linear_room(const Activations& x) { return floats_for(x, kLinearRows); }
  static Index gradient_room(const OuterProducts& products) { return kChunkWords * products.stride(); }

  static void multiply(const LinearRows& job, float* room) {
    const Activations& x = job.x;
    const Strips& cut = job.strips;
    const Index words = ceil_div(x.width, kInputsPerWord);
    // Copied rows that only one strip reads should not leave the first-level cache.
    const Index height = x.is_narrow() && cut.count == 1 ? tile_height(cut.vectors) : kLinearRows;
    Index tiles = 0;
    cut.each<kTileVectors>([&](auto vectors, Index) { tiles += height / tile_height(vectors); });
    for (Index top = job.top, last = top + job.rows; top < last; top += height) {
      Lookahead lookahead = rows_ahead(x, top + kLinearRows, height, tiles * ceil_div(words, kTurnsPerAdvance));
      const Matrix rows = (kPaired ? as_pairs : as_floats)(x, top, std::min(height, last - top), room);
      cut.each<kTileVectors>([&](auto vectors, Index column) {
        const float* strip = job.weight + column * words;
        multiply_strip<decltype(vectors)::value>(rows, strip, top, column, job.finisher, lookahead);
      });
    }
  }

  // The vectors are packed into strips. Scalars that several strips use are packed too, since rows at a round stride
  // evict each other from the cache. So are narrow ones. A pair is of two rows.
  static void add_products(const OuterProducts& products, Index top, Index rows, float* packed, float* sums) {
    const Activations &scalars = products.scalars, &vectors = products.vectors;
    const Strips cut = strips(vectors.width);
    const Index stride = products.stride(), words = ceil_div(rows, kInputsPerWord), next = top + rows;
    Index steps = 0;
    cut.each<kTileVectors>([&](auto constant, Index column) {
      constexpr int kVectors = decltype(constant)::value;
      if constexpr (kPaired) {
        const Index count = std::min<Index>(kVectors * kLanes, vectors.width - column);
        pair_rows(vectors, top, rows, column, {packed + words * column, words, count, kVectors * kLanes});
      } else {
        pack_strip<kVectors>(vectors, top, rows, column, packed + words * column);
      }
      steps += ceil_div(scalars.width, tile_height(kVectors)) * ceil_div(words, kTurnsPerAdvance);
    });
    alignas(64) float slice[kChunkWords * kSliceColumns];
    Chunk chunk{words, nullptr, 0, {rows_ahead(scalars, next, rows, steps), rows_ahead(vectors, next, rows, steps)}};
    for (Index first = 0; first < scalars.width; first += kSliceColumns) {
      const Index count = std::min(kSliceColumns, scalars.width - first);
      chunk.scalars = slice;
      chunk.scalar_stride = kSliceColumns;
      if constexpr (kPaired) {
        pair_rows(scalars, top, rows, first, {slice, words, count, kSliceColumns});
      } else if ((cut.count > 1 && count == kSliceColumns) || scalars.is_narrow()) {
        with_constant<kSliceColumns / kLanes>(ceil_div(count, kLanes), [&](auto constant) {
          pack_strip<decltype(constant)::value>(scalars, top, rows, first, slice);
        });
        chunk.scalar_stride = round_up(count, kLanes);
      } else {
        chunk.scalars = reinterpret_cast<const float*>(scalars.at(top, first));
        chunk.scalar_stride = scalars.stride;
      }
      cut.each<kTileVectors>([&](auto constant, Index column) {
        float* target = sums + first * stride + column;
        add_outer_tiles<decltype(constant)::value>(chunk, count, packed + words * column, target, stride);
      });
    }
  }

 private:
  // A tile is up to kTileVectors wide, and as tall as the registers allow.
  static constexpr int kTileVectors = kSumRegisters / 6;
  static constexpr int tile_height(Index vectors) { return vectors == kTileVectors ? 6 : 8; }

  // The inner loops advance a Lookahead once in this many turns.
  static constexpr Index kTurnsPerAdvance = 32;

  // Scalars are taken in slices that are a multiple of every tile's height.
  static constexpr Index kChunkWords = kGradientRows / kInputsPerWord, kSliceColumns = 48;

  // One turn of a tile: sums[r] += *scalar(r)·vectors.
  template <int kRows, int kVectors, class Scalar>
  static DGCN_INLINE void add_outer_product(
      Floats (&sums)[kRows][kVectors], const Scalar& scalar, const float* vectors) {
    Floats factors[kVectors];
    DGCN_UNROLL
    for (int v = 0; v < kVectors; ++v) factors[v] = load(vectors + v * kLanes);
    DGCN_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Floats element = splat_word(scalar(r));
      DGCN_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        if constexpr (kPaired) {
          sums[r][v] = Pairs::multiply_add(element, factors[v], sums[r][v]);
        } else {
          sums[r][v] = multiply_add(element, factors[v], sums[r][v]);
        }
      }
    }
  }

  // x holds the rows from `first`.
  template <int kVectors>
  static __attribute__((noinline)) void multiply_strip(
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
          add_outer_product(sums, [&](int r) { return rows[r] + input; }, weights);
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

  // A slice of the scalars, and what to fetch while it is multiplied.
  struct Chunk {
    Index rows;
    const float* scalars;
    Index scalar_stride;
    Lookahead lookaheads[2];
  };

  template <int kRows, int kVectors>
  static DGCN_INLINE void add_outer_tile(
      Chunk& chunk, Index first_scalar, const float* strip, float* sums, Index stride) {
    Floats totals[kRows][kVectors] = {};
    sums += first_scalar * stride;
    DGCN_UNROLL
    for (int r = 0; r < kRows; ++r) {
      DGCN_UNROLL
      for (int v = 0; v < kVectors; v += kLineVectors) prefetch(sums + r * stride + v * kLanes);
    }
    const float* scalars = chunk.scalars + first_scalar;
    const Index scalar_stride = chunk.scalar_stride;
    for (Index left = chunk.rows; left > 0; left -= kTurnsPerAdvance) {
      for (Lookahead& lookahead : chunk.lookaheads) lookahead.advance();
      const float* stop = strip + std::min(left, kTurnsPerAdvance) * kVectors * kLanes;
      do {
        add_outer_product(totals, [&](int r) { return scalars + r; }, strip);
        scalars += scalar_stride;
      } while ((strip += kVectors * kLanes) < stop);
    }
    DGCN_UNROLL
    for (int r = 0; r < kRows; ++r) {
      DGCN_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        float* target = sums + r * stride + v * kLanes;
        store(target, load(target) + totals[r][v]);
      }
    }
  }

  template <int kVectors>
  static __attribute__((noinline)) void add_outer_tiles(
      Chunk& chunk, Index count, const float* strip, float* sums, Index stride) {
    constexpr int kRows = tile_height(kVectors);
    Index done = 0;
    // A low tile mostly waits for its sums, so a last eight rows go as four and four.
    for (; done + kRows <= count && (kRows == 8 || done + 8 != count); done += kRows) {
      add_outer_tile<kRows, kVectors>(chunk, done, strip, sums, stride);
    }
    for (; done + 4 <= count; done += 4) add_outer_tile<4, kVectors>(chunk, done, strip, sums, stride);
    for (; done + 2 <= count; done += 2) add_outer_tile<2, kVectors>(chunk, done, strip, sums, stride);
    if (done < count) add_outer_tile<1, kVectors>(chunk, done, strip, sums, stride);
  }
};

}  // namespace
}  // namespace dgcn

// The tall products for an x that is about half zeros or more, as after a ReLU.
//
// A word has a bit for each non-zero in a span of x. Each adds one row of a table to sums that stay in registers. The
// table fits the first-level cache, so a non-zero costs little more than an element of the dense product.
#pragma once

#include "dense.h"

namespace dgcn {
namespace {

class ByTables {
 public:
  static constexpr Index kSpan = 64, kInputsPerWord = 1, kLinearRows = 48, kGradientRows = kSpan;

  // A strip of fewer vectors mostly waits for its sums.
  static double cycles(double vectors, double density) {
    const double strips = std::ceil(vectors / kStripVectors);
    return 0.25 + 0.6 * strips + density * kSlowing * std::max(0.65 * vectors, 4.2 * strips);
  }
  static Strips strips(Index width) { return {width, kStripVectors, kStripVectors}; }

  static Index linear_room(const Activations& x) {
    return floats_for(x, kLinearRows) + 2 * kLinearRows * ceil_div(x.width, kSpan);
  }
  static Index gradient_room(const OuterProducts& products) {
    return (kSpan + 2) * round_up(products.scalars.width, kLineFloats);
  }

  // Spans run along the rows of x, and tables are parts of the weight.
  static void multiply(const LinearRows& job, float* room) {
    const Matrix x = as_floats(job.x, job.top, job.rows, room);
    auto* words = reinterpret_cast<std::uint64_t*>(room + floats_for(job.x, kLinearRows));
    for (Index row = 0; row < x.rows; ++row) {
      for (Index input = 0; input < x.width; input += kSpan) {
        words[input / kSpan * x.rows + row] = nonzero_bits(x.row(row) + input, x.width - input);
      }
    }
    const Index steps = x.rows * job.strips.count * ceil_div(x.width, kSpan);
    Lookahead lookahead = rows_ahead(job.x, job.top + x.rows, x.rows, steps);
    job.strips.each<kStripVectors>([&](auto vectors, Index column) {
      multiply_strip<decltype(vectors)::value>(job, x, words, column, lookahead);
    });
  }

  // Spans run down the columns of x, and tables are strips of the gradient.
  static void add_products(const OuterProducts& products, Index top, Index rows, float* room, float* sums) {
    const Activations &x = products.scalars, &gradient = products.vectors;
    auto* words = reinterpret_cast<std::uint64_t*>(room + kSpan * round_up(x.width, kLineFloats));
    pack_columns(x, top, rows, room, words);
    const Strips cut = strips(gradient.width);
    const Index next = top + rows, steps = cut.count * x.width;
    Lookahead lookaheads[2] = {rows_ahead(x, next, rows, steps), rows_ahead(gradient, next, rows, steps)};
    alignas(64) float table[kSpan * kStripVectors * kLanes];
    cut.each<kStripVectors>([&](auto vectors, Index column) {
      constexpr int kVectors = decltype(vectors)::value;
      pack_strip<kVectors>(gradient, top, rows, column, table);
      const Matrix strip{sums + column, x.width, kVectors * kLanes, products.stride()};
      add_strip<kVectors>(room, words, table, strip, lookaheads);
    });
  }

 private:
  static constexpr int kStripVectors = 8;
  // An estimate, for where a vector is a whole cache line and a table fills the first-level cache.
  static constexpr double kSlowing = kLanes == kLineFloats ? 1.5 : 1;

  template <Index kStride, int kVectors>
  static DGCN_INLINE void add_nonzeros(
      Floats (&sums)[kVectors], std::uint64_t bits, const float* span, const float* table) {
    for (; bits; bits &= bits - 1) {
      const Index place = __builtin_ctzll(bits);
      const Floats element = splat(span[place * kStride]);
      const float* row = in_register(table + place * kVectors * kLanes);
      DGCN_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[v] = multiply_add(element, load(row + v * kLanes), sums[v]);
    }
  }

  // All rows use one table before any goes on to the next.
  template <int kVectors>
  static __attribute__((noinline)) void multiply_strip(
      const LinearRows& job, const Matrix x, const std::uint64_t* words, Index column, Lookahead& shared_lookahead) {
    Lookahead lookahead = shared_lookahead;
    const float* strip = job.weight + column * x.width;
    Floats waiting[kLinearRows][kVectors];
    for (Index input = 0; input < x.width; input += kSpan, words += x.rows) {
      const bool is_last = input + kSpan >= x.width;
      for (Index row = 0; row < x.rows; ++row) {
        lookahead.advance();
        if (is_last) job.finisher.anticipate(job.top + row + 4, column, kVectors * kLanes);
        Floats sums[kVectors];
        DGCN_UNROLL
        for (int v = 0; v < kVectors; ++v) sums[v] = input ? waiting[row][v] : Floats{};
        add_nonzeros<1>(sums, words[row], x.row(row) + input, strip + input * kVectors * kLanes);
        if (is_last) {
          job.finisher.finish(sums, job.top + row, column);
        } else {
          DGCN_UNROLL
          for (int v = 0; v < kVectors; ++v) waiting[row][v] = sums[v];
        }
      }
    }
    shared_lookahead = lookahead;
  }

  // Copies the rows into planes of one vector's width, since rows at a round stride evict each other from the cache.
  static void pack_columns(const Activations x, Index top, Index rows, float* planes, std::uint64_t* words) {
    along_row(x.width, [&](auto vectors, Index column, int last_lanes) DGCN_INLINED {
      std::fill_n(words + column, vectors * kLanes, 0);
      for (Index half = 0; half < rows; half += 32) {
        Words found[vectors] = {}, bit = Words{} + 1;
        for (Index row = half; row < std::min(rows, half + 32); ++row, bit += bit) {
          Floats values[vectors];
          read(x, top + row, column, last_lanes, values);
          DGCN_UNROLL
          for (int v = 0; v < vectors.value; ++v) {
            store(planes + (column + v * kLanes) * kSpan + row * kLanes, values[v]);
            found[v] |= (Words)(values[v] != 0) & bit;
          }
        }
        std::uint32_t halves[vectors * kLanes];
        std::memcpy(halves, found, sizeof(halves));
        for (Index lane = 0; lane < vectors * kLanes; ++lane) {
          words[column + lane] |= std::uint64_t{halves[lane]} << half;
        }
      }
    });
  }

  template <int kVectors>
  static __attribute__((noinline)) void add_strip(
      const float* planes, const std::uint64_t* words, const float* table, const Matrix sums, Lookahead (&shared)[2]) {
    Lookahead lookaheads[2] = {shared[0], shared[1]};
    for (Index column = 0; column < sums.rows; ++column) {
      for (Lookahead& lookahead : lookaheads) lookahead.advance();
      float* target = sums.row(column);
      DGCN_UNROLL
      for (int v = 0; v < kVectors; v += kLineVectors) prefetch(target + v * kLanes);
      DGCN_UNROLL
      for (Index line = 0; line < kSpan; line += kLineFloats) prefetch(planes + (column + kLanes) * kSpan + line);
      Floats totals[kVectors] = {};
      const Index lane = column & (kLanes - 1);
      add_nonzeros<kLanes>(totals, words[column], planes + (column - lane) * kSpan + lane, table);
      DGCN_UNROLL
      for (int v = 0; v < kVectors; ++v) store(target + v * kLanes, load(target + v * kLanes) + totals[v]);
    }
    std::copy_n(lookaheads, 2, shared);
  }
};

}  // namespace
}  // namespace dgcn

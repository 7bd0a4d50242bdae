// Additive attention without an exponential for any entry.
//
// An entry's power is e^own·e^other if own + other > 0, and otherwise e^(slope·own)·e^(slope·other). So one loop adds
// the rows of either sign apart, each times the other end's factor, and the own factors come last. Factors are relative
// to the head's largest key. float32 spans less than the scores may, so a row that they cannot serve goes without them.
#pragma once

#include "chunks.h"

namespace dgcn {
namespace {

// A destination is served if its softmax's total is within e^kFactoredRange of what the largest key alone would give.
constexpr double kFactoredRange = 90;
// Factors are multiplied by these powers of e, which centre them in float32.
constexpr double kForwardShift = 60, kBackwardShift = -30;

// Of the other end. The term is 1 forward, where it makes the total, and backward the destination's delta.
struct Factors {
  float score, positive, negative, term;
};

// Zero if it is too small to matter, and infinite if it is out of range, which then shows in the sums.
inline float factor_of(double exponent, double shift) {
  if (exponent > kFactoredRange) return std::numeric_limits<float>::infinity();
  return exponent + shift < -69 ? 0 : static_cast<float>(std::exp(exponent + shift));
}

// The largest key of each head. NaN where scores are so large that their own rounding must be repeated in backward.
inline std::vector<float> largest_keys(const Attend& request) {
  constexpr float kLimit = 256;
  std::vector<float> largest(request.heads, -kLimit);
  for (const Matrix* scores : {&request.keys, &request.queries}) {
    for (Index row = 0; row < scores->rows; ++row) {
      for (Index head = 0; head < request.heads; ++head) {
        const float score = scores->row(row)[head];
        if (scores == &request.keys && score > largest[head]) largest[head] = score;
        if (!(std::fabs(score) <= kLimit)) largest[head] = std::numeric_limits<float>::quiet_NaN();
      }
    }
  }
  return largest;
}

// Some entries of one row.
struct SignedEntries {
  const std::int32_t* columns;
  Index count, ahead;  // the entry to prefetch must lie inside the block
  const Factors* factors;
  float threshold, *terms;
};

// Adds the rows whose score is above the threshold to `sums`, and the others a stride further on. With kTerms, it does
// the same for their terms. Whole rows have a constant stride.
template <int kVectors, bool kTerms, bool kWhole>
__attribute__((noinline)) void add_signed_strip(const SignedEntries& entries, const Plane strip, float* sums) {
  constexpr int kParts = kVectors + kTerms, kTurns = 4 * kParts < kSumRegisters ? 2 : 1;
  const Plane rows{strip.data, kWhole ? kVectors * kLanes : strip.stride};
  const std::int32_t *columns = entries.columns, *later = columns + entries.ahead;
  const Factors* factors = entries.factors;
  const Floats threshold = splat(entries.threshold);
  const Index count = entries.count;
  Floats totals[kTurns][2][kParts] = {};
  const auto add = [&](Floats(&total)[2][kParts], Index entry) DGCN_INLINED {
    DGCN_UNROLL
    for (int v = 0; v < kVectors; v += kLineVectors) prefetch_far(rows.row(later[entry]) + v * kLanes);
    prefetch_far(factors + later[entry]);
    const Factors& other = factors[columns[entry]];
    const float* row = rows.row(columns[entry]);
    const Ints above = splat(other.score) > threshold;
    const Floats positive = above ? splat(other.positive) : Floats{},
                 negative = above ? Floats{} : splat(other.negative);
    DGCN_UNROLL
    for (int v = 0; v < kParts; ++v) {
      const Floats value = v < kVectors ? load_once(row + v * kLanes) : splat(other.term);
      total[0][v] = multiply_add(positive, value, total[0][v]);
      total[1][v] = multiply_add(negative, value, total[1][v]);
    }
  };
  Index entry = 0;
  for (; entry + 4 <= count; entry += 4) {
    prefetch(columns + entry + 2 * kChunkEntries);
    DGCN_UNROLL
    for (int turn = 0; turn < 4; ++turn) add(totals[turn % kTurns], entry + turn);
  }
  for (; entry < count; ++entry) add(totals[0], entry);
  DGCN_UNROLL
  for (int sign = 0; sign < 2; ++sign) {
    DGCN_UNROLL
    for (int v = 0; v < kParts; ++v) {
      const Floats total = kTurns == 1 ? totals[0][sign][v] : totals[0][sign][v] + totals[kTurns - 1][sign][v];
      float* target = sums + sign * rows.stride + v * kLanes;
      v < kVectors ? store(target, load(target) + total) : void(entries.terms[sign] += total[0]);
    }
  }
}

// Rows narrower than their stride carry their term in the padding.
DGCN_INLINE void add_by_sign(const SignedEntries& entries, const Plane rows, Index width, float* sums) {
  constexpr int kMost = kSumRegisters / 2;
  for (Index offset = 0; offset < rows.stride; offset += kMost * kLanes) {
    with_constant<kMost>((rows.stride - offset) / kLanes, [&](auto vectors) {
      constexpr int kVectors = decltype(vectors)::value;
      const bool terms = offset + kVectors * kLanes == width;
      const auto whole = terms ? add_signed_strip<kVectors, true, true> : add_signed_strip<kVectors, false, true>;
      const auto part = terms ? add_signed_strip<kVectors, true, false> : add_signed_strip<kVectors, false, false>;
      (rows.stride == kVectors * kLanes ? whole : part)(entries, {rows.data + offset, rows.stride}, sums + offset);
    });
  }
  if (width < rows.stride) entries.terms[0] = sums[width], entries.terms[1] = sums[rows.stride + width];
}

// Turns the sums of either sign into the weighted sums, and those with the slopes too. False unless all are finite.
DGCN_INLINE bool join_signs(float* sums, Index stride, float positive, float negative, float slope) {
  Floats zeros{};
  for (Index offset = 0; offset < stride; offset += kLanes) {
    const Floats above = load(sums + offset) * positive, below = load(sums + stride + offset) * negative;
    store(sums + offset, above + below);
    store(sums + stride + offset, multiply_add(below, splat(slope), above));
    zeros = multiply_add(above + below, Floats{}, zeros);
  }
  return !nonzero_lanes(zeros);
}

}  // namespace
}  // namespace dgcn

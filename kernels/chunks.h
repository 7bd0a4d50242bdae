// A row's entries, a chunk at a time, and the loops that read the packed rows which they name.
#pragma once

#include "vector.h"

namespace dgcn {
namespace {

constexpr Index kChunkEntries = 256;

// Padded to whole vectors with copies of the last entry, which count for nothing.
struct Entries {
  alignas(64) std::int32_t columns[kChunkEntries];
  alignas(64) float counts[kChunkEntries];
  Index size;

  DGCN_INLINE void take(const Block& block, Index first, Index last) {
    const Index length = size = last - first;
    const std::int32_t* source = block.columns + first;
    const float* values = block.values ? block.values + first : nullptr;
    Index entry = 0;
    for (; entry + kLanes <= length; entry += kLanes) {
      prefetch(source + entry + 2 * kChunkEntries);
      std::memcpy(columns + entry, source + entry, sizeof(Ints));
      store(counts + entry, values ? load(values + entry) : splat(1));
    }
    if (entry == length) return;
    const int lanes = static_cast<int>(length - entry);
    const Ints live = lane_numbers() < lanes;
    const Ints taken = (Ints)load_first(reinterpret_cast<const float*>(source + entry), lanes);
    const Ints padded = live ? taken : source[length - 1] - Ints{};
    std::memcpy(columns + entry, &padded, sizeof(padded));
    store(counts + entry, values ? load_first(values + entry, lanes) : live ? splat(1) : Floats{});
  }
};

// Some columns of a matrix, with a row for each column of a block, and zeros up to a whole vector.
struct Plane {
  float* data;
  Index stride;

  DGCN_INLINE float* row(Index index) const { return data + index * stride; }

  // The first lines of the rows of one vector of entries.
  DGCN_INLINE void anticipate(const std::int32_t* columns) const {
    for (Index offset = 0; offset < std::min<Index>(stride, 4 * kLineFloats); offset += kLineFloats) {
      DGCN_UNROLL
      for (int lane = 0; lane < kLanes; ++lane) prefetch_far(row(columns[lane]) + offset);
    }
  }
};

DGCN_INLINE void copy_padded(float* target, const float* source, Index width, float factor = 1) {
  for (Index offset = 0; offset < width; offset += kLanes) {
    store(target + offset, load_first(source + offset, lanes_within(width - offset)) * factor);
  }
}

DGCN_INLINE void copy_unpadded(float* target, const float* source, Index width, float factor = 1, float shift = 0) {
  for (Index offset = 0; offset < width; offset += kLanes) {
    store_first(target + offset, load(source + offset) * factor + shift, lanes_within(width - offset));
  }
}

// For each entry, the sum of term(own, other, offset, sum) over the vectors of `own` and of the entry's row.
template <class Term>
DGCN_INLINE void fold_entries(
    const Entries& chunk, const float* own, const Plane others, float* out, const Term& term) {
  for (Index entry = 0; entry < chunk.size; entry += kLanes) {
    Floats sums[kLanes] = {};
    const float* rows[kLanes];
    DGCN_UNROLL
    for (int lane = 0; lane < kLanes; ++lane) rows[lane] = others.row(chunk.columns[entry + lane]);
    for (Index offset = 0; offset < others.stride; offset += kLanes) {
      const Floats mine = load(own + offset);
      DGCN_UNROLL
      for (int lane = 0; lane < kLanes; ++lane) sums[lane] = term(mine, load(rows[lane] + offset), offset, sums[lane]);
    }
    store(out + entry, fold_each(sums));
  }
}

// Entries take turns at several copies of the sums, where one copy is too few to hide the latency of an addition.
template <int kVectors, int kSets, bool kGated>
__attribute__((noinline)) void add_strip(
    const Entries& chunk, const float* weights, const Plane others, float* sums, const float* gates) {
  constexpr int kTurns = kVectors * kSets <= 2 ? 4 : kVectors * kSets <= 4 ? 2 : 1;
  Floats totals[kTurns][kSets][kVectors] = {};
  for (Index entry = 0, size = chunk.size; entry < size; entry += kTurns) {
    DGCN_UNROLL
    for (int turn = 0; turn < kTurns; ++turn) {
      const float* row = others.row(chunk.columns[entry + turn]);
      DGCN_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const Floats value = (kSets > 1 ? load_once : load)(row + v * kLanes);
        DGCN_UNROLL
        for (int set = 0; set < kSets; ++set) {
          const Floats weight = splat(weights[set * kChunkEntries + entry + turn]);
          Floats& total = totals[turn][set][v];
          if constexpr (kGated) {
            total += (Floats)((value + load(gates + v * kLanes) > 0) & (Ints)weight);
          } else {
            total = multiply_add(weight, value, total);
          }
        }
      }
    }
  }
  DGCN_UNROLL
  for (int set = 0; set < kSets; ++set) {
    DGCN_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      float* target = sums + set * others.stride + v * kLanes;
      DGCN_UNROLL
      for (int turn = 1; turn < kTurns; ++turn) totals[0][set][v] += totals[turn][set][v];
      store(target, load(target) + totals[0][set][v]);
    }
  }
}

// Adds Σ weight·row to `sums`, for kSets sets of weights and sums, each after the other in memory. With kGated, a
// row's element stands for 1 if it and its gate add up to more than 0, and otherwise for 0.
template <int kSets, bool kGated = false>
DGCN_INLINE void add_entries(
    const Entries& chunk, const float* weights, const Plane others, float* sums, const float* gates = nullptr) {
  constexpr int kMost = std::min(8, kSumRegisters / kSets);
  for (Index offset = 0; offset < others.stride; offset += kMost * kLanes) {
    with_constant<kMost>((others.stride - offset) / kLanes, [&](auto count) {
      add_strip<decltype(count)::value, kSets, kGated>(
          chunk, weights, {others.data + offset, others.stride}, sums + offset, kGated ? gates + offset : nullptr);
    });
  }
}

// For each of `planes` planes in turn: pack(plane, column) for all columns, then work(plane, worker, first, last).
template <class Pack, class Work>
void for_planes(const Block& block, Index planes, int threads, const Pack& pack, const Work& work) {
  constexpr Index kTaskEntries = 1 << 15;
  const Index step = std::clamp<Index>(kTaskEntries * block.rows / (block.entries + 1), 1, 1024);
  in_team(threads, [&](Worker& worker) {
    for (Index plane = 0; plane < planes; ++plane) {
      worker.share_ranges(block.num_columns, 1024, [&](Index first, Index last) { pack(plane, first, last); });
      worker.share_ranges(block.rows, step, [&](Index first, Index last) { work(plane, worker.number, first, last); });
    }
  });
}

inline int threads_for_entries(const Block& block, Index width, int threads) {
  return threads_for((block.entries + 8 * block.rows) * ceil_div(width, kLanes), threads);
}

}  // namespace
}  // namespace dgcn

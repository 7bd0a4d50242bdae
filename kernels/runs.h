// The inner loop of the sparse product: summing a tile's runs of packed rows.
#pragma once

#include "layout.h"
#include "vector.h"

namespace dgcn {
namespace {

// How many of a group's runs are summed at once, within the registers.
constexpr int runs_per_pass(int vectors) {
  int runs = kGroupRuns;
  while (runs > 1 && runs * vectors > kSumRegisters) runs /= 2;
  return runs;
}

// Short indices are loaded four at a time, which leaves the load ports to the packed rows.
template <int kRuns, class Slot>
DGCN_INLINE Index index_of(const Slot* indices, int run) {
  if constexpr (sizeof(Slot) == 2 && kRuns % 4 == 0) {
    std::uint64_t four;
    std::memcpy(&four, indices + run / 4 * 4, sizeof(four));
    return four >> (run % 4 * 16) & 0xFFFF;
  }
  return indices[run];
}

// How far a band has been read.
struct Cursor {
  std::size_t tile = 0;
  Index group = 0, index = 0;
};

// Adds the next tile to the band's sums. Slots and sums are kLines cache lines wide. With kAhead, the slots of the
// index that many places later are prefetched.
template <int kLines, int kAhead, bool kWeighted, class Slot>
__attribute__((noinline)) void add_runs(
    const Band& band, const Slot* band_indices, Cursor& cursor, const float* packed, float* sums,
    Lookahead& shared_lookahead) {
  constexpr int kVectors = kLines * kLineVectors, kRuns = runs_per_pass(kVectors);
  constexpr Index kFloats = kLines * kLineFloats;
  const Tile tile = band.tiles[cursor.tile];
  const Group* group = band.groups.data() + cursor.group;
  const Slot* indices = band_indices + cursor.index;
  const float* values = kWeighted ? band.values.data() + cursor.index : nullptr;
  Lookahead lookahead = shared_lookahead;
  for (const Group* end = group + tile.groups; group < end; ++group) {
    const Index count = Index{group->length} * kGroupRuns;
    prefetch(group + 64);
    if constexpr (sizeof(Slot) == 2) {
      const Group* later = std::min(group + 3, end - 1);
      DGCN_UNROLL
      for (int run = 0; run < kGroupRuns; ++run) prefetch(sums + later->rows[run] * kFloats);
      lookahead.advance();
    }
    for (int first_run = 0; first_run < kGroupRuns; first_run += kRuns) {
      Floats totals[kRuns][kVectors] = {};
      Index entry = first_run;
      do {
        prefetch(indices + entry + 3072 / sizeof(Slot));
        if constexpr (kWeighted) prefetch(values + entry + 512);
        DGCN_UNROLL
        for (int run = 0; run < kRuns; ++run) {
          if constexpr (kAhead > 0) {
            const float* later = packed + indices[entry + run + kAhead] * kFloats;
            DGCN_UNROLL
            for (int line = 0; line < kLines; ++line) prefetch(later + line * kLineFloats);
          }
          const float* source = packed + index_of<kRuns>(indices + entry, run) * kFloats;
          DGCN_UNROLL
          for (int v = 0; v < kVectors; ++v) {
            if constexpr (kWeighted) {
              totals[run][v] = multiply_add(splat(values[entry + run]), load(source + v * kLanes), totals[run][v]);
            } else {
              totals[run][v] += load(source + v * kLanes);
            }
          }
        }
      } while ((entry += kGroupRuns) < count);
      DGCN_UNROLL
      for (int run = 0; run < kRuns; ++run) {
        float* target = sums + group->rows[first_run + run] * kFloats;
        DGCN_UNROLL
        for (int v = 0; v < kVectors; ++v) store(target + v * kLanes, load(target + v * kLanes) + totals[run][v]);
      }
    }
    indices += count;
    if constexpr (kWeighted) values += count;
  }
  shared_lookahead = lookahead;
  cursor = {cursor.tile + 1, cursor.group + tile.groups, indices - band_indices};
}

template <int kLines, int kAhead, class Slot>
DGCN_INLINE void add_tile(
    const Band& band, const std::vector<Slot>& indices, Cursor& cursor, const float* packed, float* sums,
    Lookahead& lookahead) {
  static_assert(kAhead <= kIndexMargin);
  packed += band.tiles[cursor.tile].first_slot * kLines * kLineFloats;
  if (band.values.empty()) return add_runs<kLines, kAhead, false>(band, indices.data(), cursor, packed, sums, lookahead);
  add_runs<kLines, kAhead, true>(band, indices.data(), cursor, packed, sums, lookahead);
}

}  // namespace
}  // namespace dgcn

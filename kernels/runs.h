// The inner loop of the sparse product: summing a tile's runs of packed rows, each one cache line wide.
//
// A line holds floats, or pairs of bfloat16: in each word's lower half a column of one plane of the sums, and in its
// upper half the same column of the next plane.
#pragma once

#include "layout.h"
#include "vector.h"

namespace dgcn {
namespace {

// How many of a group's runs are summed at once, within the registers.
constexpr int pass_runs(int vectors) {
  int runs = kGroupRuns;
  while (runs * vectors > kSumRegisters) runs /= 2;
  return runs;
}

// How far a band has been read.
struct Cursor {
  std::size_t tile = 0;
  Index group = 0, index = 0;
};

// Indices are loaded four at a time, which leaves the load ports to the packed rows.
template <int kPassRuns>
DGCN_INLINE Index index_of(const std::uint16_t* indices, int run) {
  if constexpr (kPassRuns < 4) return indices[run];
  std::uint64_t four;
  std::memcpy(&four, indices + run / 4 * 4, sizeof(four));
  return four >> (run % 4 * 16) & 0xFFFF;
}

// Adds the band's next tile, whose slots start at `packed`, to the band's sums.
template <bool kWeighted, bool kPaired>
__attribute__((noinline)) void add_tile(
    const Band& band, Cursor& cursor, const float* packed, float* sums, Index plane_floats,
    Lookahead& shared_lookahead) {
  constexpr int kPlanes = kPaired ? 2 : 1, kPassRuns = pass_runs(kPlanes * kLineVectors);
  const Index groups = band.tiles[cursor.tile].groups;
  const Group* group = band.groups.data() + cursor.group;
  const std::uint16_t* indices = band.indices.data() + cursor.index;
  const float* values = kWeighted ? band.values.data() + cursor.index : nullptr;
  Lookahead lookahead = shared_lookahead;
  for (const Group* end = group + groups; group < end; ++group) {
    const Index count = Index{group->length} * kGroupRuns;
    const Group* later = std::min(group + 3, end - 1);
    DGCN_UNROLL
    for (int run = 0; run < kGroupRuns; ++run) {
      prefetch(sums + later->rows[run] * kLineFloats);
      if constexpr (kPaired) prefetch(sums + plane_floats + later->rows[run] * kLineFloats);
    }
    prefetch(group + 64);
    lookahead.advance();
    for (int first_run = 0; first_run < kGroupRuns; first_run += kPassRuns) {
      Floats totals[kPassRuns][kPlanes][kLineVectors] = {};
      Index entry = first_run;
      do {
        prefetch(indices + entry + 1536);
        if constexpr (kWeighted) prefetch(values + entry + 1024);
        DGCN_UNROLL
        for (int run = 0; run < kPassRuns; ++run) {
          const float* source = packed + index_of<kPassRuns>(indices + entry, run) * kLineFloats;
          // Unpacking leaves the processor too little room to start loads early by itself.
          if constexpr (kPaired) prefetch(packed + indices[entry + run + kIndicesAhead] * kLineFloats);
          const auto add = [&](Floats& total, Floats term) DGCN_INLINED {
            total = kWeighted ? multiply_add(splat(values[entry + run]), term, total) : total + term;
          };
          DGCN_UNROLL
          for (int v = 0; v < kLineVectors; ++v) {
            if constexpr (kPaired) {
              const Words pairs = (Words)load_once(source + v * kLanes);
              add(totals[run][0][v], (Floats)(pairs << 16));
              add(totals[run][1][v], (Floats)(pairs & 0xFFFF0000));
            } else {
              add(totals[run][0][v], load(source + v * kLanes));
            }
          }
        }
      } while ((entry += kGroupRuns) < count);
      DGCN_UNROLL
      for (int run = 0; run < kPassRuns; ++run) {
        DGCN_UNROLL
        for (int plane = 0; plane < kPlanes; ++plane) {
          float* target = sums + plane * plane_floats + group->rows[first_run + run] * kLineFloats;
          DGCN_UNROLL
          for (int v = 0; v < kLineVectors; ++v) {
            store(target + v * kLanes, load(target + v * kLanes) + totals[run][plane][v]);
          }
        }
      }
    }
    indices += count;
    if constexpr (kWeighted) values += count;
  }
  shared_lookahead = lookahead;
  cursor = {cursor.tile + 1, cursor.group + groups, indices - band.indices.data()};
}

}  // namespace
}  // namespace dgcn

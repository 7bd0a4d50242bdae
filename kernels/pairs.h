// Pairs of vertices, as the entries of a block: their dot products, which of them are edges, and the best of them.
#pragma once

#include "vector.h"

namespace dgcn {
namespace {

DGCN_INLINE void check_row(const Block& block, Index row) {
  if (block.offsets[row] < 0 || block.offsets[row] > block.offsets[row + 1]) throw kBadBlock;
  if (block.offsets[row + 1] > block.entries) throw kBadBlock;
}

// A vector of entries at a time, whatever their rows, so that short rows waste no lanes.
inline void sample_rows(const Sample request, Index first, Index last) {
  constexpr Index kAhead = 2 * kLanes;
  const Block block = request.block;
  const Matrix left = request.left, right = request.right;
  const Index whole = left.width / kLanes * kLanes, end = block.offsets[last];
  const int rest = static_cast<int>(left.width - whole);
  const Index fetched = right.rows * right.stride > Index{1} << 17 ? std::min<Index>(right.width, 4 * kLineFloats) : 0;
  for (Index row = first; row < last; ++row) check_row(block, row);

  for (Index row = first, entry = block.offsets[first]; entry < end; entry += kLanes) {
    const float *own[kLanes], *other[kLanes];
    DGCN_UNROLL
    for (int lane = 0; lane < kLanes; ++lane) {
      const Index place = std::min(entry + lane, end - 1), column = block.columns[place];
      if (static_cast<std::uint64_t>(column) >= static_cast<std::uint64_t>(right.rows)) throw kBadBlock;
      while (block.offsets[row + 1] <= place) ++row;
      own[lane] = left.row(row);
      other[lane] = right.row(column);
      const float* later = right.row(block.columns[std::min(place + kAhead, end - 1)]);
      for (Index offset = 0; offset < fetched; offset += kLineFloats) prefetch_far(later + offset);
    }
    Floats sums[kLanes] = {};
    DGCN_UNROLL
    for (int lane = 0; lane < kLanes; ++lane) {
      Floats sum = rest ? load_first(own[lane] + whole, rest) * load_first(other[lane] + whole, rest) : Floats{};
      for (Index offset = 0; offset < whole; offset += kLanes) {
        sum = multiply_add(load(own[lane] + offset), load(other[lane] + offset), sum);
      }
      sums[lane] = sum;
    }
    store_first(request.products + entry, fold_each(sums), lanes_within(end - entry));
  }
}

void sample(const Sample& request, Pool&, int threads) {
  const Block& block = request.block;
  const Index cycles = (1 + block.entries / std::max<Index>(block.rows, 1)) * (8 + request.left.width / 4);
  for_rows(threads, block.rows, cycles, [&](Index first, Index last) { sample_rows(request, first, last); });
}

// The row's columns ascend. The search has no branch that depends on them, so several searches overlap.
DGCN_INLINE bool row_has(const Block& block, Index row, std::int32_t column) {
  const std::int32_t* place = block.columns + block.offsets[row];
  Index length = block.offsets[row + 1] - block.offsets[row];
  if (length == 0) return false;
  for (; length > 1; length -= length / 2) place += (place[length / 2] <= column) * (length / 2);
  return *place == column;
}

void contains(const Contains& request, Pool&, int threads) {
  const Block &block = request.block, &sought = request.sought;
  const Index cycles = 10 + 30 * sought.entries / std::max<Index>(sought.rows, 1);
  for_rows(threads, sought.rows, cycles, [&](Index first, Index last) {
    for (Index row = first; row < last; ++row) {
      check_row(block, row);
      check_row(sought, row);
      for (Index entry = sought.offsets[row], end = sought.offsets[row + 1]; entry < end; ++entry) {
        request.found[entry] = row_has(block, row, sought.columns[entry]);
      }
    }
  });
}

// Flips the bits of a negative float so that integers compare as the floats do. It is its own inverse.
DGCN_INLINE std::int32_t comparable(std::int32_t bits) { return bits ^ (bits >> 31 & 0x7FFFFFFF); }

// As `ranking_keys` in dgcn/kernels/torch_pairs.py.
DGCN_INLINE Index ranking_key(float score, Index id) {
  std::int32_t bits;
  score += 0.0f;
  std::memcpy(&bits, &score, sizeof(bits));
  return comparable(bits) * (Index{1} << 32) + (0xFFFFFFFF - id);
}

DGCN_INLINE float score_in(Index key) {
  const std::int32_t bits = comparable(static_cast<std::int32_t>(key >> 32));
  float score;
  std::memcpy(&score, &bits, sizeof(score));
  return score;
}

inline void offer(const KeepBest& request, Index row, Index first, Index last) {
  Index* best = request.best.row(row);
  const Index worst = request.best.width - 1;
  const float bar = score_in(best[worst]), *scores = request.scores.row(row);
  for (Index column = first; column < last; ++column) {
    if (!(scores[column] >= bar)) continue;
    const Index key = ranking_key(scores[column], request.ids[column]);
    if (key <= best[worst] || row_has(request.known, row, request.first_column + column)) continue;
    Index place = worst;
    for (; place > 0 && best[place - 1] < key; --place) best[place] = best[place - 1];
    best[place] = key;
  }
}

// Nearly all scores are below the row's worst, which one comparison shows for several vectors of them.
inline void keep_best_of_rows(const KeepBest request, Index first, Index last) {
  constexpr Index kGroup = 4 * kLanes;
  const Index whole = request.scores.width / kGroup * kGroup;
  for (Index row = first; row < last; ++row) {
    check_row(request.known, row);
    const float* scores = request.scores.row(row);
    const Index* worst = request.best.row(row) + request.best.width - 1;
    Floats bar = splat(score_in(*worst));
    for (Index column = 0; column < whole; column += kGroup) {
      const float* group = scores + column;
      const Floats peak = Greatest()(
          Greatest()(load(group), load(group + kLanes)),
          Greatest()(load(group + 2 * kLanes), load(group + 3 * kLanes)));
      if (!nonzero_lanes((Floats)(peak >= bar))) continue;
      offer(request, row, column, column + kGroup);
      bar = splat(score_in(*worst));
    }
    offer(request, row, whole, request.scores.width);
  }
}

void keep_best(const KeepBest& request, Pool&, int threads) {
  if (request.best.width == 0) return;
  for_rows(threads, request.scores.rows, 20 + request.scores.width / 4, [&](Index first, Index last) {
    keep_best_of_rows(request, first, last);
  });
}

}  // namespace
}  // namespace dgcn

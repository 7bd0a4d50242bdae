// Row by row work: gathering, scattering and the epilogue on its own.
#pragma once

#include "epilogue.h"
#include "vector.h"

namespace dgcn {
namespace {

inline Index cycles_to_move(Index width) { return 8 + width / 4; }

// The row of `indexed` that an index names at `position`, with a later one prefetched.
DGCN_INLINE Index indexed_row(const Index* index, Index position, Index last, const Matrix& indexed) {
  constexpr Index kAhead = 8, kMostFloats = 128;
  if (!index) return position;
  const auto holds = [&](Index row) { return row >= 0 && row < indexed.rows; };
  if (position + kAhead < last && holds(index[position + kAhead])) {
    prefetch_floats(indexed.row(index[position + kAhead]), std::min(indexed.width, kMostFloats));
  }
  if (!holds(index[position])) throw kBadIndex;
  return index[position];
}

void take_rows(const MoveRows& request, Pool&, int threads) {
  const bool streams = suits_streaming(request.to);
  for_rows(threads, request.to.rows, cycles_to_move(request.to.width), [&](Index first, Index last) {
    const Matrix from = request.from, to = request.to;
    for (Index position = first; position < last; ++position) {
      const Index row = indexed_row(request.index, position, last, from);
      const float scale = request.scale ? request.scale[row] : 1.0f;
      for (Index column = 0; column < to.width; column += kLanes) {
        const int lanes = lanes_within(to.width - column);
        const Floats value = load_first(from.row(row) + column, lanes) * scale;
        streams ? stream(to.row(position) + column, value) : store_first(to.row(position) + column, value, lanes);
      }
    }
    if (streams) end_streams();
  });
}

void add_rows(const MoveRows& request, Pool&, int threads) {
  for_rows(threads, request.from.rows, cycles_to_move(request.to.width), [&](Index first, Index last) {
    const Matrix from = request.from, to = request.to;
    for (Index position = first; position < last; ++position) {
      const Index row = indexed_row(request.index, position, last, to);
      const float scale = request.scale ? request.scale[row] : 1.0f;
      for (Index column = 0; column < to.width; column += kLanes) {
        const int lanes = lanes_within(to.width - column);
        float* target = to.row(row) + column;
        store_first(target, load_first(target, lanes) + load_first(from.row(position) + column, lanes) * scale, lanes);
      }
    }
  });
}

void activate(const Activate& request, Pool&, int threads) {
  for_rows(threads, request.x.rows, cycles_to_move(request.x.width), [&](Index first, Index last) {
    constexpr int kVectors = 4;
    const Matrix x = request.x;
    const Finisher finisher(request.epilogue, request.out, request.out.data != x.data);
    for (Index row = first; row < last; ++row) {
      Index column = 0;
      for (; column + kVectors * kLanes <= x.width; column += kVectors * kLanes) {
        Floats values[kVectors];
        DGCN_UNROLL
        for (int v = 0; v < kVectors; ++v) values[v] = load(x.row(row) + column + v * kLanes);
        finisher.write(values, row, column);
      }
      for (; column < x.width; column += kLanes) {
        Floats value[1] = {load_first(x.row(row) + column, lanes_within(x.width - column))};
        finisher.write(value, row, column);
      }
    }
    finisher.flush();
  });
}

}  // namespace
}  // namespace dgcn

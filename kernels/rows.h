// Row by row work: gathering, scattering and the epilogue on its own.
#pragma once

#include "epilogue.h"

namespace dgcn {
namespace {

inline Index cycles_to_move(Index width) { return 8 + width / 4; }

// The row of `indexed` that an index names at `position`, with a later one prefetched.
DGCN_INLINE Index indexed_row(const Index* index, Index position, Index last, const Activations& indexed) {
  constexpr Index kAhead = 8, kMostFloats = 128;
  if (!index) return position;
  const auto holds = [&](Index row) { return row >= 0 && row < indexed.rows; };
  if (position + kAhead < last && holds(index[position + kAhead])) {
    prefetch_row(indexed, index[position + kAhead], 0, std::min(indexed.width, kMostFloats));
  }
  if (!holds(index[position])) throw kBadIndex;
  return index[position];
}

void take_rows(const MoveRows& request, Pool&, int threads) {
  const bool streams = suits_streaming(request.to);
  for_rows(threads, request.to.rows, cycles_to_move(request.to.width), [&](Index first, Index last) {
    const Activations from = request.from, to = request.to;
    for (Index position = first; position < last; ++position) {
      const Index row = indexed_row(request.index, position, last, from);
      const float scale = request.scale ? request.scale[row] : 1.0f;
      along_row(to.width, [&](auto vectors, Index column, int last_lanes) DGCN_INLINED {
        Floats values[vectors];
        read(from, row, column, last_lanes, values);
        for (Floats& value : values) value *= scale;
        write(to, position, column, last_lanes, values, streams);
      });
    }
    if (streams) end_streams();
  });
}

void add_rows(const MoveRows& request, Pool&, int threads) {
  for_rows(threads, request.from.rows, cycles_to_move(request.to.width), [&](Index first, Index last) {
    const Activations from = request.from, to = request.to;
    for (Index position = first; position < last; ++position) {
      const Index row = indexed_row(request.index, position, last, to);
      const float scale = request.scale ? request.scale[row] : 1.0f;
      along_row(to.width, [&](auto vectors, Index column, int last_lanes) DGCN_INLINED {
        Floats sums[vectors], terms[vectors];
        read(to, row, column, last_lanes, sums);
        read(from, position, column, last_lanes, terms);
        DGCN_UNROLL
        for (int v = 0; v < vectors.value; ++v) sums[v] += terms[v] * scale;
        write(to, row, column, last_lanes, sums, false);
      });
    }
  });
}

void activate(const Activate& request, Pool&, int threads) {
  for_rows(threads, request.x.rows, cycles_to_move(request.x.width), [&](Index first, Index last) {
    const Activations x = request.x;
    const Finisher finisher(request.epilogue, request.out, request.out.data != x.data);
    for (Index row = first; row < last; ++row) {
      along_row(x.width, [&](auto vectors, Index column, int last_lanes) DGCN_INLINED {
        Floats values[vectors];
        read(x, row, column, last_lanes, values);
        finisher.finish(values, row, column);
      });
    }
    finisher.flush();
  });
}

}  // namespace
}  // namespace dgcn

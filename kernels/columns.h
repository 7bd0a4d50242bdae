// Each column's sum, and its moments.
#pragma once

#include "column_sums.h"

namespace dgcn {
namespace {

void column_sum(const ColumnSum& request, Pool& pool, int threads) {
  const Activations x = request.x;
  const Index stride = round_up(x.width, kLineFloats);
  const auto sum_chunk = [&](Index top, Index rows, float* sums, double* total) {
    std::fill_n(sums, stride, 0.0f);
    add_column_sums(x, top, top + rows, sums);
    for (Index column = 0; column < x.width; ++column) total[column] += sums[column];
  };
  threads = threads_for(x.rows * (4 + x.width / 4), threads);
  PartSums(x.rows, x.width, stride, pool, threads, sum_chunk).write(request.sums);
}

// A chunk is summed as differences from its first row, so that a large mean does not drown the variance.
void column_moments(const ColumnMoments& request, Pool& pool, int threads) {
  const Index stride = round_up(request.x.width, kLineFloats);
  const auto sum_chunk = [&](Index top, Index rows, float* origin, double* total) {
    const Activations x = request.x;
    float *sums = origin + stride, *squares = sums + stride;
    widen(x, top, 0, x.width, origin);
    std::fill_n(sums, 2 * stride, 0.0f);
    for (Index row = top + 1; row < top + rows; ++row) {
      along_row(x.width, [&](auto vectors, Index column, int last_lanes) DGCN_INLINED {
        Floats values[vectors];
        read(x, row, column, last_lanes, values);
        DGCN_UNROLL
        for (int v = 0; v < vectors.value; ++v) {
          const Index place = column + v * kLanes;
          const Floats gap = values[v] - load(origin + place);
          add_to(sums + place, gap);
          store(squares + place, multiply_add(gap, gap, load(squares + place)));
        }
      });
    }
    for (Index column = 0; column < x.width; ++column) {
      const double first = origin[column], sum = sums[column];
      total[column] += sum + rows * first;
      total[x.width + column] += squares[column] + first * (2 * sum + rows * first);
    }
  };
  threads = threads_for(request.x.rows * (8 + request.x.width / 4), threads);
  PartSums(request.x.rows, 2 * request.x.width, 3 * stride, pool, threads, sum_chunk).write(request.sums);
}

}  // namespace
}  // namespace dgcn

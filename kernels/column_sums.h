// Summing down the columns of a tall matrix: a few rows in float32, and those sums in float64.
#pragma once

#include "activations.h"

namespace dgcn {
namespace {

DGCN_INLINE void add_to(float* sums, Floats terms) { store(sums, load(sums) + terms); }

// Adds the column sums of some rows to `sums`, which is padded to whole vectors.
inline void add_column_sums(const Activations x, Index first, Index last, float* sums) {
  // Rows go a few at a time: each would wait for the sums of the one before, and many would be read out of order.
  constexpr Index kRows = 8;
  for (Index top = first; top < last; top += kRows) {
    along_row(x.width, [&](auto vectors, Index column, int last_lanes) DGCN_INLINED {
      Floats totals[vectors] = {}, values[vectors];
      for (Index row = top; row < std::min(last, top + kRows); ++row) {
        read(x, row, column, last_lanes, values);
        DGCN_UNROLL
        for (int v = 0; v < vectors.value; ++v) totals[v] += values[v];
      }
      DGCN_UNROLL
      for (int v = 0; v < vectors.value; ++v) add_to(sums + column + v * kLanes, totals[v]);
    });
  }
}

// The parts of the rows that are summed apart do not depend on the thread count, so neither do the sums.
class PartSums {
 public:
  // Runs task(top, rows, room, sums) for each chunk of rows. It adds to `count` sums, and has `floats` of room.
  template <class Task>
  PartSums(Index rows, Index count, Index floats, Pool& pool, int threads, const Task& task) : count_(count) {
    constexpr Index kChunkRows = 64;
    const Index step = round_up(std::max<Index>(ceil_div(rows, 256), 256), kChunkRows);
    sums_.resize(ceil_div(rows, step) * count);
    const Index stride = round_up(floats, kLineFloats) + kLineFloats;
    const Scratch<float> rooms(pool, threads * stride);
    in_team(threads, [&](Worker& worker) {
      float* room = rooms.data + worker.number * stride;
      worker.share_ranges(rows, step, [&](Index first, Index last) {
        for (Index top = first; top < last; top += kChunkRows) {
          task(top, std::min(kChunkRows, last - top), room, sums_.data() + first / step * count);
        }
        end_streams();
      });
    });
  }

  template <class Number>
  void write(Number* out) const {
    for (Index place = 0; place < count_; ++place) {
      double total = 0;
      for (std::size_t part = place; part < sums_.size(); part += count_) total += sums_[part];
      out[place] = static_cast<Number>(total);
    }
  }

 private:
  const Index count_;
  std::vector<double> sums_;
};

}  // namespace
}  // namespace dgcn

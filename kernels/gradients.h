// gradientᵀ·x for two tall matrices, and column sums. Fixed parts of the rows are summed apart, so results repeat.
#pragma once

#include "dense.h"

namespace dgcn {
namespace {

// Adds the column sums of some rows to `sums`, which is padded to whole vectors.
inline void add_column_sums(const Activations x, Index first, Index last, float* sums) {
  for (Index column = 0; column < x.width; column += kLanes) {
    const int lanes = lanes_within(x.width - column);
    Floats even{}, odd{};
    Index row = first;
    for (; row + 1 < last; row += 2) {
      even += read(x, row, column, lanes);
      odd += read(x, row + 1, column, lanes);
    }
    if (row < last) even += read(x, row, column, lanes);
    store(sums + column, load(sums + column) + (even + odd));
  }
}

// Column sums in float64, fed with the float32 sums of a few rows at a time.
class ColumnTotals {
 public:
  ColumnTotals(Index parts, Index width)
      : width_(width),
        stride_(round_up(width, kLineFloats) + kLineFloats),
        recent_(parts * stride_),
        totals_(parts * stride_) {}

  void add(Index part, const Activations& x, Index first, Index last) {
    float* recent = recent_.data() + part * stride_;
    double* totals = totals_.data() + part * stride_;
    add_column_sums(x, first, last, recent);
    for (Index column = 0; column < width_; ++column) totals[column] += recent[column];
    std::fill_n(recent, stride_, 0.0f);
  }

  void write(float* out) const {
    for (Index column = 0; column < width_; ++column) {
      double total = 0;
      for (std::size_t place = column; place < totals_.size(); place += stride_) total += totals_[place];
      out[column] = static_cast<float>(total);
    }
  }

 private:
  const Index width_, stride_;
  std::vector<float> recent_;
  std::vector<double> totals_;
};

void column_sum(const ColumnSum& request, Pool&, int threads) {
  constexpr Index kChunk = 64;
  const Activations& x = request.x;
  const int parts = threads_for(x.rows * ceil_div(x.width, kLanes) * 2, threads);
  ColumnTotals totals(parts, x.width);
  for_tasks(parts, parts, [&](Index part) {
    const Index last = x.rows * (part + 1) / parts;
    for (Index top = x.rows * part / parts; top < last; top += kChunk) {
      totals.add(part, x, top, std::min(last, top + kChunk));
    }
  });
  totals.write(request.sums);
}

// sums[i, j] = Σ scalars[row, i]·vectors[row, j]. Either operand may play either part.
struct OuterProducts {
  Activations scalars, vectors;

  Index stride() const { return round_up(vectors.width, kLanes); }
  Index sum_floats() const { return round_up(scalars.width * stride(), kLineFloats); }

  // Roughly the vector operations per row.
  Index cost() const { return (std::max<Index>(scalars.width, 8) + 8) * ceil_div(vectors.width, kLanes); }
};

// Rows are taken this many at a time, and their scalars in slices that are a multiple of every tile's height.
constexpr Index kChunkRows = 96, kSliceColumns = 48;

// A slice of the scalars, and what to fetch while it is multiplied.
struct Chunk {
  Index rows;
  const float* scalars;
  Index scalar_stride;
  Lookahead lookaheads[2];
};

template <int kRows, int kVectors>
DGCN_INLINE void add_outer_tile(Chunk& chunk, Index first_scalar, const float* strip, float* sums, Index stride) {
  Floats totals[kRows][kVectors] = {};
  sums += first_scalar * stride;
  DGCN_UNROLL
  for (int r = 0; r < kRows; ++r) {
    DGCN_UNROLL
    for (int v = 0; v < kVectors; v += kLineVectors) prefetch(sums + r * stride + v * kLanes);
  }
  const float* scalars = chunk.scalars + first_scalar;
  const Index scalar_stride = chunk.scalar_stride;
  for (Index left = chunk.rows; left > 0; left -= kTurnsPerAdvance) {
    for (Lookahead& lookahead : chunk.lookaheads) lookahead.advance();
    const float* stop = strip + std::min(left, kTurnsPerAdvance) * kVectors * kLanes;
    do {
      add_outer_product(totals, [&](int r) { return scalars[r]; }, strip);
      scalars += scalar_stride;
    } while ((strip += kVectors * kLanes) < stop);
  }
  DGCN_UNROLL
  for (int r = 0; r < kRows; ++r) {
    DGCN_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      float* target = sums + r * stride + v * kLanes;
      store(target, load(target) + totals[r][v]);
    }
  }
}

template <int kVectors>
__attribute__((noinline)) void add_outer_tiles(
    Chunk& chunk, Index count, const float* strip, float* sums, Index stride) {
  constexpr int kRows = tile_height(kVectors);
  Index done = 0;
  for (; done + kRows <= count; done += kRows) add_outer_tile<kRows, kVectors>(chunk, done, strip, sums, stride);
  for (; done + 2 <= count; done += 2) add_outer_tile<2, kVectors>(chunk, done, strip, sums, stride);
  if (done < count) add_outer_tile<1, kVectors>(chunk, done, strip, sums, stride);
}

inline void pack_strip(const Activations matrix, Index top, Index rows, Index column, Index floats, float* strip) {
  with_constant<kTileVectors>(floats / kLanes, [&](auto vectors) {
    constexpr int kVectors = decltype(vectors)::value;
    const int last_lanes = lanes_within(matrix.width - column - (kVectors - 1) * kLanes);
    for (Index row = 0; row < rows; ++row) {
      Floats values[kVectors];
      read(matrix, top + row, column, last_lanes, values);
      DGCN_UNROLL
      for (int v = 0; v < kVectors; ++v) store(strip + row * floats + v * kLanes, values[v]);
    }
  });
}

// The vectors are packed into strips. Scalars that several strips use are packed too, since rows at a round stride
// evict each other from the cache. So are narrow ones.
inline void add_dense_rows(const OuterProducts& products, Index top, Index rows, float* packed, float* sums) {
  const Activations &scalars = products.scalars, &vectors = products.vectors;
  const Strips strips(vectors.width);
  const Index stride = products.stride();
  Index steps = 0;
  for (Index strip = 0; strip < strips.count; ++strip) {
    const Index column = strips.first_column(strip), floats = strips.floats(strip);
    pack_strip(vectors, top, rows, column, floats, packed + rows * column);
    steps += ceil_div(scalars.width, tile_height(static_cast<int>(floats / kLanes))) * ceil_div(rows, kTurnsPerAdvance);
  }
  const Index next = top + rows;
  alignas(64) float slice[kChunkRows * kSliceColumns];
  Chunk chunk{rows, nullptr, 0, {rows_ahead(scalars, next, rows, steps), rows_ahead(vectors, next, rows, steps)}};
  for (Index first = 0; first < scalars.width; first += kSliceColumns) {
    chunk.scalars = reinterpret_cast<const float*>(scalars.at(top, first));
    chunk.scalar_stride = scalars.stride;
    const Index count = std::min(kSliceColumns, scalars.width - first);
    if ((strips.count > 1 && count == kSliceColumns) || scalars.is_narrow()) {
      for (Index row = 0; row < rows; ++row) widen(scalars, top + row, first, count, slice + row * kSliceColumns);
      chunk.scalars = slice;
      chunk.scalar_stride = kSliceColumns;
    }
    for (Index strip = 0, column = 0; strip < strips.count; ++strip) {
      const Index floats = strips.first_column(strip + 1) - column;
      with_constant<kTileVectors>(floats / kLanes, [&](auto constant) {
        float* target = sums + first * stride + column;
        add_outer_tiles<decltype(constant)::value>(chunk, count, packed + rows * column, target, stride);
      });
      column += floats;
    }
  }
}

inline void add_sparse_rows(
    const OuterProducts& products, Index top, Index rows, float* room, std::int32_t* positions, float* sums) {
  const Activations &scalars = products.scalars, &vectors = products.vectors;
  const Index stride = products.stride();
  for (Index row = top; row < top + rows; ++row) {
    const float* elements = as_floats(scalars, row, 1, room).data;
    const Index count = list_nonzeros(elements, scalars.width, positions);
    for (Index column = 0; column < stride; column += kTileFloats) {
      with_constant<kTileVectors>((stride - column) / kLanes, [&](auto constant) {
        constexpr int kVectors = decltype(constant)::value;
        Floats factors[kVectors];
        DGCN_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          const Index first = column + v * kLanes;
          factors[v] = read(vectors, row, first, lanes_within(vectors.width - first));
        }
        for (Index nonzero = 0; nonzero < count; ++nonzero) {
          float* target = sums + positions[nonzero] * stride + column;
          const Floats element = splat(elements[positions[nonzero]]);
          DGCN_UNROLL
          for (int v = 0; v < kVectors; ++v) {
            store(target + v * kLanes, multiply_add(element, factors[v], load(target + v * kLanes)));
          }
        }
      });
    }
  }
}

void gradients(const Gradients& request, Pool& pool, int threads) {
  const Activations &gradient = request.gradient, &x = request.x;
  const OuterProducts by_output{gradient, x}, by_input{x, gradient};
  const bool skips_zeros = zeros_pay(x, gradient.width);
  const bool transposed = skips_zeros || by_input.cost() <= by_output.cost();
  const OuterProducts& products = transposed ? by_input : by_output;
  const Index size = products.sum_floats(), stride = products.stride();
  threads = threads_for(x.rows * products.cost() / 2, std::min<Index>(threads, ceil_div(x.rows + 1, kChunkRows)));
  // Several parts per thread, where they are cheap, keep a slow core from holding up the rest.
  const Index parts = threads * std::clamp<Index>(std::min(x.rows / 4096, kCachedFloats / (size + 1)) / threads, 1, 8);
  const Index packing_size = skips_zeros ? floats_for(x, 1) : kChunkRows * stride;
  const Scratch<float> sums(pool, parts * size), packing(pool, threads * packing_size);
  const Scratch<std::int32_t> positions(pool, threads * nonzero_list_size(x.width));
  ColumnTotals bias(parts, request.bias ? gradient.width : 0);

  in_team(threads, [&](Worker& worker) {
    worker.share(parts, [&](Index part) {
      float *own_sums = sums.data + part * size, *room = packing.data + worker.number * packing_size;
      std::int32_t* own_positions = positions.data + worker.number * nonzero_list_size(x.width);
      std::fill_n(own_sums, size, 0.0f);
      const Index last = x.rows * (part + 1) / parts;
      for (Index top = x.rows * part / parts; top < last; top += kChunkRows) {
        const Index rows = std::min(kChunkRows, last - top);
        if (skips_zeros) {
          add_sparse_rows(products, top, rows, room, own_positions, own_sums);
        } else {
          add_dense_rows(products, top, rows, room, own_sums);
        }
        if (request.bias) bias.add(part, gradient, top, top + rows);
      }
    });
    worker.share_ranges(products.scalars.width, 4 * kLineFloats, [&](Index first, Index last) {
      for (Index part = 1; part < parts; ++part) {
        const float* other = sums.data + part * size;
        for (Index place = first * stride; place < last * stride; ++place) sums.data[place] += other[place];
      }
      if (transposed) {
        for (Index output = 0; output < gradient.width; ++output) {
          float* target = request.weight + output * x.width;
          for (Index input = first; input < last; ++input) target[input] = sums.data[input * stride + output];
        }
      } else {
        for (Index output = first; output < last; ++output) {
          std::copy_n(sums.data + output * stride, x.width, request.weight + output * x.width);
        }
      }
    });
  });
  if (request.bias) bias.write(request.bias);
}

}  // namespace
}  // namespace dgcn

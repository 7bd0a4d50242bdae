// Layer and batch norm with the ReLU and dropout after them, in one pass each way. Backward repeats forward's
// arithmetic, so it needs neither the statistics nor the output.
#pragma once

#include "epilogue.h"

namespace dgcn {
namespace {

// Sums down the columns, in float64. The parts do not depend on the thread count, so neither do the sums.
class PartSums {
 public:
  static constexpr Index kChunkRows = 64;

  PartSums(Index rows, Index count)
      : step_(round_up(std::max<Index>(ceil_div(rows, 256), 256), kChunkRows)),
        rows_(rows),
        count_(count),
        sums_(ceil_div(rows, step_) * count) {}

  // Runs task(worker, top, rows, sums) for each chunk of rows.
  template <class Task>
  void fill(int threads, const Task& task) {
    in_team(threads, [&](Worker& worker) {
      worker.share_ranges(rows_, step_, [&](Index first, Index last) {
        for (Index top = first; top < last; top += kChunkRows) {
          task(worker.number, top, std::min(kChunkRows, last - top), sums_.data() + first / step_ * count_);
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
  const Index step_, rows_, count_;
  std::vector<double> sums_;
};

// A chunk is summed in float32 as differences from its first row, so that a large mean does not drown the variance.
void column_moments(const ColumnMoments& request, Pool& pool, int threads) {
  const Activations x = request.x;
  const Index stride = round_up(x.width, kLineFloats);
  threads = threads_for(x.rows * (8 + x.width / 4), threads);
  const Scratch<float> scratch(pool, threads * 3 * stride);
  PartSums totals(x.rows, 2 * x.width);
  totals.fill(threads, [&](int worker, Index top, Index rows, double* total) {
    float *origin = scratch.data + worker * 3 * stride, *sums = origin + stride, *squares = sums + stride;
    widen(x, top, 0, x.width, origin);
    std::fill_n(sums, 2 * stride, 0.0f);
    for (Index row = top + 1; row < top + rows; ++row) {
      prefetch_row(x, row + 4, 0, x.width);
      for (Index column = 0; column < x.width; column += kLanes) {
        const Floats gap = read(x, row, column, lanes_within(x.width - column)) - load(origin + column);
        store(sums + column, load(sums + column) + gap);
        store(squares + column, multiply_add(gap, gap, load(squares + column)));
      }
    }
    for (Index column = 0; column < x.width; ++column) {
      const double first = origin[column], sum = sums[column];
      total[column] += sum + rows * first;
      total[x.width + column] += squares[column] + first * (2 * sum + rows * first);
    }
  });
  totals.write(request.sums);
}

// A norm's vectors, with zeros up to whole vectors. It takes kLanes rows at a time, whose sums are folded together.
class Standardiser {
 public:
  const Index width, stride;
  const bool by_rows;

  Standardiser(const Norm& norm, Index width, const float* means)
      : width(width),
        stride(round_up(width, kLineFloats)),
        by_rows(!norm.moments),
        eps_(static_cast<float>(norm.eps)),
        vectors_(kCount * stride) {
    const float* sources[kCount] = {
        norm.weight, norm.bias, norm.moments, by_rows ? nullptr : norm.moments + width, means,
        means ? means + width : nullptr};
    for (int vector = 0; vector < kCount; ++vector) {
      if (sources[vector]) std::copy_n(sources[vector], width, vectors_.data() + vector * stride);
    }
    float* inverses = vectors_.data() + kInverse * stride;
    for (Index column = 0; column < width; ++column) inverses[column] = 1 / std::sqrt(inverses[column] + eps_);
  }

  enum Vector { kWeight, kBias, kMean, kInverse, kMeanSlope, kMeanGradient, kCount };
  const float* operator[](Vector vector) const { return vectors_.data() + vector * stride; }

  // Writes the rows less their means. Returns what each row is still to be multiplied by.
  DGCN_INLINE Floats centre(const Activations x, Index top, Index rows, float* centred) const {
    const Index width = this->width, stride = this->stride;
    const float *column_means = (*this)[kMean], *inverses = (*this)[kInverse];
    Floats sums[kLanes] = {};
    for (Index r = 0; r < rows; ++r) {
      Floats sum{};
      along_row(width, [&](auto vectors, Index column, int last_lanes) DGCN_INLINED {
        Floats values[vectors], part{};
        read(x, top + r, column, last_lanes, values);
        DGCN_UNROLL
        for (int v = 0; v < vectors.value; ++v) {
          const Index place = column + v * kLanes;
          if (!by_rows) values[v] = (values[v] - load(column_means + place)) * load(inverses + place);
          store(centred + r * stride + place, values[v]);
          part = v ? part + values[v] : values[v];
        }
        sum += part;
      });
      sums[r] = sum;
    }
    if (!by_rows) return splat(1);
    const Floats means = fold_each(sums) / static_cast<float>(width);
    for (Index r = 0; r < rows; ++r) {
      const Floats mean = splat(means[r]);
      Floats sum{};
      along_row(width, [&](auto vectors, Index column, int last_lanes) DGCN_INLINED {
        Floats part{};
        DGCN_UNROLL
        for (int v = 0; v < vectors.value; ++v) {
          float* place = centred + r * stride + column + v * kLanes;
          Floats gap = load(place) - mean;
          if (last_lanes < kLanes) gap = lane_numbers() < last_lanes ? gap : Floats{};
          store(place, gap);
          part = multiply_add(gap, gap, part);
        }
        sum += part;
      });
      sums[r] = sum;
    }
    Floats factors = fold_each(sums) / static_cast<float>(width) + eps_;
    for (int lane = 0; lane < kLanes; ++lane) factors[lane] = 1 / std::sqrt(factors[lane]);
    return factors;
  }

 private:
  const float eps_;
  std::vector<float> vectors_;
};

void normalise(const Normalise& request, Pool& pool, int threads) {
  const Standardiser norm(request.norm, request.x.width, nullptr);
  threads = threads_for(request.x.rows * (16 + norm.width), threads);
  const Scratch<float> scratch(pool, threads * kLanes * norm.stride);
  in_team(threads, [&](Worker& worker) {
    worker.share_ranges(request.x.rows, 1024, [&](Index first, Index last) {
      const Activations x = request.x;
      const Finisher finisher(request.activation, request.out, true);
      const float *weight = norm[norm.kWeight], *bias = norm[norm.kBias];
      float* centred = scratch.data + worker.number * kLanes * norm.stride;
      for (Index top = first; top < last; top += kLanes) {
        const Index rows = std::min<Index>(kLanes, last - top);
        const Floats factors = norm.centre(x, top, rows, centred);
        for (Index r = 0; r < rows; ++r) {
          const float factor = factors[r], *row = centred + r * norm.stride;
          along_row(x.width, [&](auto vectors, Index column, int) DGCN_INLINED {
            prefetch_vectors(x, top + kLanes + r, column, vectors);
            Floats values[vectors];
            DGCN_UNROLL
            for (int v = 0; v < vectors.value; ++v) {
              const Index place = column + v * kLanes;
              values[v] = multiply_add(load(row + place) * factor, load(weight + place), load(bias + place));
            }
            finisher.finish(values, top + r, column);
          });
        }
      }
      finisher.flush();
    });
  });
}

// One thread's room: for kLanes rows the standardised values and their gradients, and a chunk's column sums.
struct NormScratch {
  float *standard, *slopes, *weight_sums, *bias_sums;

  static constexpr Index kRows = 2 * kLanes + 2;
  NormScratch(float* room, Index stride)
      : standard(room),
        slopes(standard + kLanes * stride),
        weight_sums(slopes + kLanes * stride),
        bias_sums(weight_sums + stride) {}
};

// Up to kLanes rows from `top`.
inline void norm_gradient_rows(
    const NormGradients& request, const Standardiser& norm, Index top, Index rows, const NormScratch room) {
  const Activations x = request.x, gradient = request.gradient;
  const Epilogue activation = request.activation;
  const float *weight = norm[norm.kWeight], *bias = norm[norm.kBias];
  const Index stride = norm.stride;
  const Floats factors = norm.centre(x, top, rows, room.standard);
  Floats sums[kLanes] = {}, products[kLanes] = {};
  for (Index r = 0; r < rows; ++r) {
    const float factor = factors[r];
    Floats sum{}, product{};
    along_row(x.width, [&](auto vectors, Index column, int last_lanes) DGCN_INLINED {
      prefetch_vectors(x, top + kLanes + r, column, vectors);
      prefetch_vectors(gradient, top + kLanes + r, column, vectors);
      Floats values[vectors];
      read(gradient, top + r, column, last_lanes, values);
      drop_out(activation, values, top + r, column);
      DGCN_UNROLL
      for (int v = 0; v < vectors.value; ++v) {
        const Index place = column + v * kLanes;
        const Floats standard = load(room.standard + r * stride + place) * factor, scale = load(weight + place);
        const Floats passed = multiply_add(standard, scale, load(bias + place)) > 0 ? values[v] : Floats{};
        const Floats value = activation.relu ? passed : values[v], slope = value * scale;
        store(room.weight_sums + place, multiply_add(value, standard, load(room.weight_sums + place)));
        store(room.bias_sums + place, value + load(room.bias_sums + place));
        store(room.standard + r * stride + place, standard);
        store(room.slopes + r * stride + place, slope);
        sum += slope;
        product = multiply_add(slope, standard, product);
      }
    });
    sums[r] = sum, products[r] = product;
  }
  if (!request.out.data) return;

  // What the gradient would do to the mean and to the variance is taken out of it.
  const Floats means = fold_each(sums) / static_cast<float>(x.width);
  const Floats mean_slopes = fold_each(products) / static_cast<float>(x.width);
  const float *column_means = norm[norm.kMeanGradient], *column_slopes = norm[norm.kMeanSlope];
  const float* inverses = norm[norm.kInverse];
  const bool by_rows = norm.by_rows;
  const Finisher finisher(request.finish, request.out, true);
  for (Index r = 0; r < rows; ++r) {
    const Floats factor = splat(factors[r]), mean = splat(means[r]), mean_slope = splat(mean_slopes[r]);
    finisher.anticipate(top + kLanes + r, 0, x.width);
    along_row(x.width, [&](auto vectors, Index column, int) DGCN_INLINED {
      Floats values[vectors];
      DGCN_UNROLL
      for (int v = 0; v < vectors.value; ++v) {
        const Index place = column + v * kLanes;
        const Floats standard = load(room.standard + r * stride + place);
        const Floats slope = load(room.slopes + r * stride + place);
        if (by_rows) {
          values[v] = (slope - multiply_add(standard, mean_slope, mean)) * factor;
        } else {
          const Floats shift = multiply_add(standard, load(column_slopes + place), load(column_means + place));
          values[v] = (slope - shift * load(weight + place)) * load(inverses + place);
        }
      }
      finisher.finish(values, top + r, column);
    });
  }
}

void norm_gradients(const NormGradients& request, Pool& pool, int threads) {
  const Standardiser norm(request.norm, request.x.width, request.means);
  const Index width = norm.width, floats = NormScratch::kRows * norm.stride;
  threads = threads_for(request.x.rows * (16 + 2 * width), threads);
  const Scratch<float> scratch(pool, threads * floats);
  PartSums totals(request.x.rows, 2 * width);
  totals.fill(threads, [&](int worker, Index first, Index rows, double* total) {
    const NormScratch room(scratch.data + worker * floats, norm.stride);
    std::fill_n(room.weight_sums, 2 * norm.stride, 0.0f);
    for (Index top = first; top < first + rows; top += kLanes) {
      norm_gradient_rows(request, norm, top, std::min<Index>(kLanes, first + rows - top), room);
    }
    for (Index column = 0; column < width; ++column) {
      total[column] += room.weight_sums[column];
      total[width + column] += room.bias_sums[column];
    }
  });
  totals.write(request.sums);
}

}  // namespace
}  // namespace dgcn

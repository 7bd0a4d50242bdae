// Layer norm. It takes kLanes rows at a time, whose sums are folded together.
#pragma once

#include "affine.h"

namespace dgcn {
namespace {

class LayerNorm {
 public:
  explicit LayerNorm(const Norm& norm) : eps_(static_cast<float>(norm.eps)) {}

  // For the standardised rows, and their gradients.
  static Index room(Index stride) { return 2 * kLanes * stride; }

  void forward(const Normalise& request, const Affine affine, Index first, Index last, float* centred) const {
    const Activations x = request.x;
    const Finisher finisher(request.activation, request.out, true);
    for (Index top = first; top < last; top += kLanes) {
      const Index rows = std::min<Index>(kLanes, last - top);
      const Floats factors = centre(x, top, rows, centred, affine.stride);
      for (Index r = 0; r < rows; ++r) {
        const float factor = factors[r], *row = centred + r * affine.stride;
        along_row(x.width, [&](auto vectors, Index column, int) DGCN_INLINED {
          prefetch_vectors(x, top + kLanes + r, column, vectors);
          Floats values[vectors];
          DGCN_UNROLL
          for (int v = 0; v < vectors.value; ++v) {
            const Index place = column + v * kLanes;
            values[v] = affine.of(load(row + place) * factor, place);
          }
          finisher.finish(values, top + r, column);
        });
      }
    }
  }

  void backward(
      const NormGradients& request, const Affine affine, Index first, Index last, float* sums, float* room) const {
    for (Index top = first; top < last; top += kLanes) {
      backward_rows(request, affine, top, std::min<Index>(kLanes, last - top), sums, room);
    }
  }

 private:
  // Writes the rows less their means. Returns what each row is still to be multiplied by.
  DGCN_INLINE Floats centre(const Activations x, Index top, Index rows, float* centred, Index stride) const {
    Floats sums[kLanes] = {};
    for (Index r = 0; r < rows; ++r) {
      Floats sum{};
      along_row(x.width, [&](auto vectors, Index column, int last_lanes) DGCN_INLINED {
        Floats values[vectors], part{};
        read(x, top + r, column, last_lanes, values);
        DGCN_UNROLL
        for (int v = 0; v < vectors.value; ++v) {
          store(centred + r * stride + column + v * kLanes, values[v]);
          part = v ? part + values[v] : values[v];
        }
        sum += part;
      });
      sums[r] = sum;
    }
    const Floats means = fold_each(sums) / static_cast<float>(x.width);
    for (Index r = 0; r < rows; ++r) {
      const Floats mean = splat(means[r]);
      Floats sum{};
      along_row(x.width, [&](auto vectors, Index column, int last_lanes) DGCN_INLINED {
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
    Floats factors = fold_each(sums) / static_cast<float>(x.width) + eps_;
    for (int lane = 0; lane < kLanes; ++lane) factors[lane] = 1 / std::sqrt(factors[lane]);
    return factors;
  }

  void backward_rows(
      const NormGradients& request, const Affine affine, Index top, Index rows, float* parameter_sums,
      float* standards) const {
    const Activations x = request.x, gradient = request.gradient;
    const Epilogue activation = request.activation;
    const Index stride = affine.stride;
    float* slopes = standards + kLanes * stride;
    const Floats factors = centre(x, top, rows, standards, stride);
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
          const Floats standard = load(standards + r * stride + place) * factor;
          const Floats slope = affine.back(values[v], standard, activation.relu, place, parameter_sums);
          store(standards + r * stride + place, standard);
          store(slopes + r * stride + place, slope);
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
    const Finisher finisher(request.finish, request.out, true);
    for (Index r = 0; r < rows; ++r) {
      const Floats factor = splat(factors[r]), mean = splat(means[r]), mean_slope = splat(mean_slopes[r]);
      finisher.anticipate(top + kLanes + r, 0, x.width);
      along_row(x.width, [&](auto vectors, Index column, int) DGCN_INLINED {
        Floats values[vectors];
        DGCN_UNROLL
        for (int v = 0; v < vectors.value; ++v) {
          const Index place = r * stride + column + v * kLanes;
          values[v] = (load(slopes + place) - multiply_add(load(standards + place), mean_slope, mean)) * factor;
        }
        finisher.finish(values, top + r, column);
      });
    }
  }

  const float eps_;
};

}  // namespace
}  // namespace dgcn

// Batch norm, for which each column's mean and variance are given.
#pragma once

#include "affine.h"

namespace dgcn {
namespace {

class BatchNorm {
 public:
  // `means` are those of the batch's gradients of the weight and of the bias, or null if the moments are constants.
  BatchNorm(const Norm& norm, Index width, const float* means)
      : means_(padded(norm.moments, width)),
        inverses_(padded(norm.moments + width, width)),
        mean_slopes_(padded(means, width)),
        mean_gradients_(padded(means ? means + width : nullptr, width)) {
    for (Index column = 0; column < width; ++column) {
      inverses_[column] = 1 / std::sqrt(inverses_[column] + static_cast<float>(norm.eps));
    }
  }

  static Index room(Index) { return 0; }

  void forward(const Normalise& request, const Affine affine, Index first, Index last, float*) const {
    const Activations x = request.x;
    const Finisher finisher(request.activation, request.out, true);
    const float *means = means_.data(), *inverses = inverses_.data();
    for (Index row = first; row < last; ++row) {
      along_row(x.width, [&](auto vectors, Index column, int last_lanes) DGCN_INLINED {
        Floats values[vectors];
        read(x, row, column, last_lanes, values);
        DGCN_UNROLL
        for (int v = 0; v < vectors.value; ++v) {
          const Index place = column + v * kLanes;
          values[v] = affine.of((values[v] - load(means + place)) * load(inverses + place), place);
        }
        finisher.finish(values, row, column);
      });
    }
  }

  void backward(const NormGradients& request, const Affine affine, Index first, Index last, float* sums, float*) const {
    const Activations x = request.x, gradient = request.gradient;
    const Epilogue activation = request.activation;
    const Finisher finisher(request.finish, request.out, true);
    const float *means = means_.data(), *inverses = inverses_.data();
    const float *mean_slopes = mean_slopes_.data(), *mean_gradients = mean_gradients_.data();
    const bool writes = request.out.data;
    for (Index row = first; row < last; ++row) {
      along_row(x.width, [&](auto vectors, Index column, int last_lanes) DGCN_INLINED {
        Floats standard[vectors], slopes[vectors];
        read(x, row, column, last_lanes, standard);
        read(gradient, row, column, last_lanes, slopes);
        drop_out(activation, slopes, row, column);
        DGCN_UNROLL
        for (int v = 0; v < vectors.value; ++v) {
          const Index place = column + v * kLanes;
          standard[v] = (standard[v] - load(means + place)) * load(inverses + place);
          slopes[v] = affine.back(slopes[v], standard[v], activation.relu, place, sums);
        }
        if (!writes) return;
        // What the gradient would do to the mean and to the variance is taken out of it.
        DGCN_UNROLL
        for (int v = 0; v < vectors.value; ++v) {
          const Index place = column + v * kLanes;
          const Floats shift = multiply_add(standard[v], load(mean_slopes + place), load(mean_gradients + place));
          slopes[v] = (slopes[v] - shift * load(affine.weight + place)) * load(inverses + place);
        }
        finisher.finish(slopes, row, column);
      });
    }
  }

 private:
  std::vector<float> means_, inverses_, mean_slopes_, mean_gradients_;
};

}  // namespace
}  // namespace dgcn

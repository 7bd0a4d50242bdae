// Layer and batch norm with the ReLU and dropout after them, in one pass each way. Backward repeats forward's
// arithmetic, so it needs neither the statistics nor the output.
#pragma once

#include "batch_norm.h"
#include "layer_norm.h"

namespace dgcn {
namespace {

// Calls body(method, affine), where the method is a LayerNorm or a BatchNorm.
template <class Body>
void with_norm(const Norm& norm, Index width, const float* means, const Body& body) {
  const std::vector<float> weight = padded(norm.weight, width), bias = padded(norm.bias, width);
  const Affine affine{weight.data(), bias.data(), static_cast<Index>(weight.size())};
  norm.moments ? body(BatchNorm(norm, width, means), affine) : body(LayerNorm(norm), affine);
}

void normalise(const Normalise& request, Pool& pool, int threads) {
  const Activations& x = request.x;
  threads = threads_for(x.rows * (16 + x.width), threads);
  with_norm(request.norm, x.width, nullptr, [&](const auto& method, const Affine affine) {
    const Index room = method.room(affine.stride);
    const Scratch<float> rooms(pool, threads * room);
    in_team(threads, [&](Worker& worker) {
      worker.share_ranges(x.rows, 1024, [&](Index first, Index last) {
        method.forward(request, affine, first, last, rooms.data + worker.number * room);
        end_streams();
      });
    });
  });
}

void norm_gradients(const NormGradients& request, Pool& pool, int threads) {
  const Activations& x = request.x;
  threads = threads_for(x.rows * (16 + 2 * x.width), threads);
  with_norm(request.norm, x.width, request.means, [&](const auto& method, const Affine affine) {
    const Index stride = affine.stride;
    const auto sum_chunk = [&](Index top, Index rows, float* sums, double* total) {
      std::fill_n(sums, 2 * stride, 0.0f);
      method.backward(request, affine, top, top + rows, sums, sums + 2 * stride);
      for (Index column = 0; column < x.width; ++column) {
        total[column] += sums[column];
        total[x.width + column] += sums[stride + column];
      }
    };
    PartSums(x.rows, 2 * x.width, 2 * stride + method.room(stride), pool, threads, sum_chunk).write(request.sums);
  });
}

}  // namespace
}  // namespace dgcn

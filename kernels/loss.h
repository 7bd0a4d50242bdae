// Softmax cross-entropy and its gradient in one pass.
#pragma once

#include "activations.h"

namespace dgcn {
namespace {

// The lanes past the row's end read as −∞.
DGCN_INLINE Floats load_logits(const float* row, Index column, Index width) {
  const int lanes = lanes_within(width - column);
  return lane_numbers() < lanes ? load_first(row + column, lanes) : splat(-std::numeric_limits<float>::infinity());
}

constexpr Index kLossBatch = 16;

// Returns the loss of up to kLossBatch rows. Each stage takes all of them, so that their latencies overlap.
inline double cross_entropy_batch(const CrossEntropy& request, Index top, Index rows, float* powers) {
  const Activations gradient = request.gradient;
  const Matrix logits = as_floats(request.logits, top, rows, powers + kLossBatch * round_up(gradient.width, kLanes));
  const Index width = logits.width, stride = round_up(width, kLanes);
  const float scale = static_cast<float>(request.scale);
  float peaks[kLossBatch], totals[kLossBatch];
  for (Index r = 0; r < rows; ++r) {
    prefetch_row(request.logits, top + r + 2 * kLossBatch, 0, width);
    prefetch_row(gradient, top + r + 2 * kLossBatch, 0, width);
    Floats peak = load_logits(logits.row(r), 0, width);
    for (Index column = kLanes; column < width; column += kLanes) {
      peak = Greatest()(peak, load_logits(logits.row(r), column, width));
    }
    peaks[r] = fold<Greatest>(peak);
  }
  for (Index r = 0; r < rows; ++r) {
    Floats total{};
    for (Index column = 0; column < width; column += kLanes) {
      const Floats power = exponential(load_logits(logits.row(r), column, width) - peaks[r]);
      store(powers + r * stride + column, power);
      total += power;
    }
    totals[r] = fold<Sum>(total);
  }
  // Each total lies between 1 and the width, so one logarithm of their product serves the batch.
  double margins = 0, product = 1;
  for (Index r = 0; r < rows; ++r) {
    const Index label = request.labels[top + r];
    if (label >= width) throw kBadLabel;
    if (label < 0) {
      std::fill_n(gradient.at(top + r, 0), width * gradient.element_bytes, 0);
      continue;
    }
    margins += peaks[r] - logits.row(r)[label];
    product *= totals[r];
    const float share = 1 / totals[r];
    for (Index column = 0; column < width; column += kLanes) {
      const Floats chance = load(powers + r * stride + column) * share;
      const Floats error = lane_numbers() == static_cast<std::int32_t>(label - column) ? chance - 1 : chance;
      const Floats scaled[1] = {error * scale};
      write(gradient, top + r, column, lanes_within(width - column), scaled, false);
    }
  }
  return margins + std::log(product);
}

void cross_entropy(const CrossEntropy& request, Pool& pool, int threads) {
  constexpr Index kTaskRows = 32 * kLossBatch;
  const Index rows = request.logits.rows;
  const Index batch_floats =
      kLossBatch * round_up(request.logits.width, kLanes) + floats_for(request.logits, kLossBatch);
  threads = threads_for(rows * (30 + request.logits.width), threads);
  const Scratch<float> powers(pool, threads * batch_floats);
  std::vector<double> losses(ceil_div(rows, kTaskRows));
  in_team(threads, [&](Worker& worker) {
    float* own_powers = powers.data + worker.number * batch_floats;
    worker.share_ranges(rows, kTaskRows, [&](Index first, Index last) {
      double loss = 0;
      for (Index top = first; top < last; top += kLossBatch) {
        loss += cross_entropy_batch(request, top, std::min(kLossBatch, last - top), own_powers);
      }
      losses[first / kTaskRows] = loss;
    });
  });
  double total = 0;
  for (double loss : losses) total += loss;
  *request.loss = static_cast<float>(total);
}

}  // namespace
}  // namespace dgcn

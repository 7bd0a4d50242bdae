// gradientᵀ·x for tall matrices, and the bias gradient. Fixed parts of the rows are summed apart, so results repeat.
#pragma once

#include "column_sums.h"
#include "methods.h"

namespace dgcn {
namespace {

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

template <class Method>
void gradients_by(Method, const Gradients& request, bool transposed, Pool& pool, int threads) {
  constexpr Index kRows = Method::kGradientRows;
  const Activations &gradient = request.gradient, &x = request.x;
  const OuterProducts products = transposed ? OuterProducts{x, gradient} : OuterProducts{gradient, x};
  const Index size = products.sum_floats(), stride = products.stride();
  threads = threads_for(x.rows * products.cost() / 2, std::min<Index>(threads, ceil_div(x.rows + 1, kRows)));
  // Several parts per thread, where they are cheap, keep a slow core from holding up the rest.
  const Index parts = threads * std::clamp<Index>(std::min(x.rows / 4096, kCachedFloats / (size + 1)) / threads, 1, 8);
  const Index room = round_up(Method::gradient_room(products), kLineFloats);
  const Scratch<float> sums(pool, parts * size), rooms(pool, threads * room);
  ColumnTotals bias(parts, request.bias ? gradient.width : 0);

  in_team(threads, [&](Worker& worker) {
    worker.share(parts, [&](Index part) {
      float* own_sums = sums.data + part * size;
      std::fill_n(own_sums, size, 0.0f);
      const Index last = x.rows * (part + 1) / parts;
      for (Index top = x.rows * part / parts; top < last; top += kRows) {
        const Index rows = std::min(kRows, last - top);
        Method::add_products(products, top, rows, rooms.data + worker.number * room, own_sums);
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

template <class Pairs = void>
void gradients(const Gradients& request, Pool& pool, int threads) {
  const OuterProducts by_output{request.gradient, request.x}, by_input{request.x, request.gradient};
  with_method<ByTiles<Pairs>>(request.x, request.gradient.width, [&](auto method) {
    const bool skips_zeros = !std::is_same_v<decltype(method), ByTiles<Pairs>>;
    gradients_by(method, request, skips_zeros || by_input.cost() <= by_output.cost(), pool, threads);
  });
}

}  // namespace
}  // namespace dgcn

// What layer and batch norm share: the weight and bias that follow them, and the way back through the activation.
#pragma once

#include "column_sums.h"
#include "epilogue.h"

namespace dgcn {
namespace {

// A copy with zeros up to whole cache lines. Without `values` it is all zeros.
inline std::vector<float> padded(const float* values, Index width) {
  std::vector<float> copy(round_up(width, kLineFloats));
  if (values) std::copy_n(values, width, copy.data());
  return copy;
}

struct Affine {
  const float *weight, *bias;  // padded
  Index stride;

  DGCN_INLINE Floats of(Floats standard, Index place) const {
    return multiply_add(standard, load(weight + place), load(bias + place));
  }

  // Takes a gradient back through any ReLU and the affine map, and adds to the weight's `sums` and then the bias's.
  DGCN_INLINE Floats back(Floats gradient, Floats standard, bool relu, Index place, float* sums) const {
    const Floats passed = of(standard, place) > 0 ? gradient : Floats{}, value = relu ? passed : gradient;
    store(sums + place, multiply_add(value, standard, load(sums + place)));
    add_to(sums + stride + place, value);
    return value * load(weight + place);
  }
};

}  // namespace
}  // namespace dgcn

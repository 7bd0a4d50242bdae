// The counter-based generator of dgcn/kernels/noise.py, bit for bit.
#pragma once

#include "vector.h"

namespace dgcn {
namespace {

constexpr int kNoiseBits = 24;

DGCN_INLINE std::uint64_t row_seed(std::uint64_t mixed_key, Index id) {
  std::uint64_t seed = static_cast<std::uint64_t>(id) * 0x9E3779B97F4A7C15 + mixed_key;
  seed = (seed ^ seed >> 30) * 0xBF58476D1CE4E5B9;
  seed = (seed ^ seed >> 27) * 0x94D049BB133111EB;
  return seed ^ seed >> 31;
}

// The part of the noise that rows have in common, for a vector of features from `first`.
DGCN_INLINE Words feature_words(Index first) {
  return (Words)lane_numbers() * 0x9E3779B9u + static_cast<std::uint32_t>(first) * 0x9E3779B9u;
}

// Uniform in [0, 2^24).
DGCN_INLINE Ints noise(std::uint64_t seed, Words features) {
  Words word = features + static_cast<std::uint32_t>(seed);
  word = (word ^ word >> 16) * 0x21F0AAADu;
  word = (word ^ word >> 15 ^ static_cast<std::uint32_t>(seed >> 32)) * 0x735A2D97u;
  return (Ints)(word >> (32 - kNoiseBits));
}

// Whether the entries of one row survive a mask, given their columns' words.
DGCN_INLINE Ints survives(const EdgeMask& mask, std::uint32_t row_word, Words column_words, Index head) {
  const std::uint32_t seed = row_word + static_cast<std::uint32_t>(head) * 0x9E3779B9u;
  return noise(seed, column_words) < static_cast<std::int32_t>(mask.kept);
}

}  // namespace
}  // namespace dgcn

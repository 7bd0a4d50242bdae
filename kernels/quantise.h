// The activation quantiser of dgcn/kernels/torch_quantiser.py, byte for byte.
#pragma once

#include "noise.h"
#include "vector.h"

namespace dgcn {
namespace {

typedef std::uint8_t Bytes __attribute__((vector_size(kLanes)));
typedef std::uint16_t Shorts __attribute__((vector_size(2 * kLanes)));

constexpr Index kBoundsBytes = 4;

DGCN_INLINE float from_bits(std::uint32_t word) {
  float value;
  std::memcpy(&value, &word, sizeof(value));
  return value;
}

// The bits of the nearest bfloat16 at or above, or at or below, a value.
DGCN_INLINE std::uint32_t round_outwards(float value, bool up) {
  value += 0.0f;  // turns −0 into 0
  std::uint32_t word;
  std::memcpy(&word, &value, sizeof(word));
  const bool negative = word >> 31;
  return (word + (up != negative ? 0xFFFF : 0)) & 0xFFFF0000;
}

// Both bounds of a row as they are stored, the lower in the low half.
DGCN_INLINE std::uint32_t row_bounds(const float* row, Index width) {
  constexpr std::uint32_t kBothNaN = 0x7FC07FC0;
  if (width == 0) return 0;
  prefetch_stream(row, width);
  Floats least = splat(row[0]), greatest = least, poison{};
  for (Index column = 0; column < width; column += kLanes) {
    const int lanes = lanes_within(width - column);
    const Floats value = lane_numbers() < lanes ? load_first(row + column, lanes) : splat(row[0]);
    least = Least()(least, value);
    greatest = Greatest()(greatest, value);
    poison += value * 0.0f;
  }
  const std::uint32_t low = round_outwards(fold<Least>(least), false);
  const std::uint32_t high = round_outwards(fold<Greatest>(greatest), true);
  const bool usable = !nonzero_lanes(poison) && (from_bits(high) - from_bits(low)) * 0.0f == 0;
  return usable ? high | low >> 16 : kBothNaN;
}

// A vector's codes, packed. With four lanes of 2 bits that is one byte.
template <int kBits>
struct Fields {
  static constexpr int kBytes = kLanes * kBits / 8;

  static DGCN_INLINE void write(Ints codes, std::uint8_t* target) {
    if constexpr (kBits == 16) {
      const Shorts shorts = __builtin_convertvector(codes, Shorts);
      std::memcpy(target, &shorts, kBytes);
    } else {
      const Bytes bytes = __builtin_convertvector(codes, Bytes);
      constexpr int kStep = kLanes < 8 ? kLanes : 8;
      DGCN_UNROLL
      for (int lane = 0; lane < kLanes; lane += kStep) {
        std::uint64_t word = 0;
        std::memcpy(&word, reinterpret_cast<const char*>(&bytes) + lane, kStep);
        if constexpr (kBits < 8) {
          word = (word | word >> (8 - kBits)) & 0x0001000100010001u * ((1 << 2 * kBits) - 1);
          word = (word | word >> (16 - 2 * kBits)) & 0x0000000100000001u * ((1 << 4 * kBits) - 1);
          word |= word >> (32 - 4 * kBits);
        }
        std::memcpy(target + lane * kBits / 8, &word, kStep * kBits / 8);
      }
    }
  }

  static DGCN_INLINE Ints read(const std::uint8_t* source) {
    if constexpr (kBits >= 8) {
      std::conditional_t<kBits == 16, Shorts, Bytes> codes;
      std::memcpy(&codes, source, kBytes);
      return __builtin_convertvector(codes, Ints);
    } else {
      std::uint64_t word = 0;
      std::memcpy(&word, source, kBytes);
      const Words shifts = (Words)lane_numbers() * kBits;
      const Words low = Words{} + static_cast<std::uint32_t>(word),
                  high = Words{} + static_cast<std::uint32_t>(word >> 32);
      return (Ints)((shifts < 32 ? low : high) >> (shifts & 31) & ((1 << kBits) - 1));
    }
  }
};

// Finding the bounds of several rows first lets their latencies overlap.
constexpr Index kQuantiserBatch = 16;

template <int kBits>
void quantise_rows(const Quantise request, Index first, Index last) {
  const Index width = request.values.width, code_bytes = request.packed.width - kBoundsBytes;
  for (Index top = first; top < last; top += kQuantiserBatch) {
    const Index rows = std::min(kQuantiserBatch, last - top);
    std::uint32_t bounds[kQuantiserBatch];
    for (Index r = 0; r < rows; ++r) bounds[r] = row_bounds(request.values.row(top + r), width);
    for (Index r = 0; r < rows; ++r) {
      const float* values = request.values.row(top + r);
      std::uint8_t* target = request.packed.row(top + r);
      std::memcpy(target, &bounds[r], kBoundsBytes);
      target += kBoundsBytes;
      const float low = from_bits(bounds[r] << 16), span = from_bits(bounds[r] & 0xFFFF0000) - low;
      if (!(span > 0)) {
        std::memset(target, 0, code_bytes);
        continue;
      }
      const std::uint64_t seed = row_seed(request.key, top + r);
      for (Index column = 0; column < width; column += kLanes, target += Fields<kBits>::kBytes) {
        const int lanes = lanes_within(width - column);
        const Floats scaled = (load_first(values + column, lanes) - low) / span * float{(1 << kBits) - 1};
        const Floats levels = lane_numbers() < lanes ? scaled : Floats{};
        const Ints lower = __builtin_convertvector(levels, Ints);
        const Floats drawn =
            __builtin_convertvector(noise(seed, feature_words(column)), Floats) / float{1 << kNoiseBits};
        const Ints codes = drawn >= 1 - (levels - __builtin_convertvector(lower, Floats)) ? lower + 1 : lower;
        // Spilling into the next row is harmless while this thread has yet to write that row.
        if (target + Fields<kBits>::kBytes <= request.packed.row(last - 1) + request.packed.width) {
          Fields<kBits>::write(codes, target);
        } else {
          std::uint8_t staged[Fields<kBits>::kBytes];
          Fields<kBits>::write(codes, staged);
          std::memcpy(target, staged, ceil_div(lanes * kBits, 8));
        }
      }
    }
  }
}

template <int kBits>
void dequantise_rows(const Quantise request, Index first, Index last) {
  const Index width = request.values.width;
  const std::uint8_t* end = request.packed.row(request.packed.rows - 1) + request.packed.width;
  for (Index row = first; row < last; ++row) {
    const std::uint8_t* source = request.packed.row(row);
    std::uint32_t bounds;
    std::memcpy(&bounds, source, kBoundsBytes);
    source += kBoundsBytes;
    const float low = from_bits(bounds << 16);
    const float step = (from_bits(bounds & 0xFFFF0000) - low) * static_cast<float>(1.0 / ((1 << kBits) - 1));
    for (Index column = 0; column < width; column += kLanes, source += Fields<kBits>::kBytes) {
      const int lanes = lanes_within(width - column);
      Ints codes;
      if (source + Fields<kBits>::kBytes <= end) {
        codes = Fields<kBits>::read(source);
      } else {
        std::uint8_t staged[Fields<kBits>::kBytes] = {};
        std::memcpy(staged, source, ceil_div(lanes * kBits, 8));
        codes = Fields<kBits>::read(staged);
      }
      store_first(request.values.row(row) + column, __builtin_convertvector(codes, Floats) * step + low, lanes);
    }
  }
}

// `bits` is 2, 4, 8 or 16.
template <class Body>
void for_quantised_rows(const Quantise& request, int threads, const Body& body) {
  for_rows(threads, request.values.rows, 20 + request.values.width, [&](Index first, Index last) {
    with_constant<4>(__builtin_ctzll(request.bits), [&](auto exponent) { body(exponent, first, last); });
  });
}

void quantise(const Quantise& request, Pool&, int threads) {
  for_quantised_rows(request, threads, [&](auto exponent, Index first, Index last) {
    quantise_rows<1 << decltype(exponent)::value>(request, first, last);
  });
}

void dequantise(const Quantise& request, Pool&, int threads) {
  for_quantised_rows(request, threads, [&](auto exponent, Index first, Index last) {
    dequantise_rows<1 << decltype(exponent)::value>(request, first, last);
  });
}

}  // namespace
}  // namespace dgcn

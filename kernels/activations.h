// Reading and writing rows of float32 or bfloat16. In registers they are always float32.
#pragma once

#include "vector.h"

namespace dgcn {
namespace {

// The nearest bfloat16, ties to even, in the upper half of each word. The lower half is arbitrary.
DGCN_INLINE Words rounded(Floats value) {
  const Words word = (Words)value;
  return value == value ? word + 0x7FFF + (word >> 16 & 1) : Words{} + 0x7FC00000;
}

// Two bfloat16 in each word, in the order of memory.
DGCN_INLINE Floats paired(Floats first, Floats second) {
  return (Floats)(rounded(first) >> 16 | (rounded(second) & 0xFFFF0000));
}

// As `load_first`. Most processors cannot mask lanes of 16 bits, but reading on within a page is harmless.
DGCN_INLINE Floats load_narrow(const char* source, int count) {
  constexpr std::uintptr_t kPageBytes = 4096;
  const bool fits = count == kLanes || reinterpret_cast<std::uintptr_t>(source) % kPageBytes <= kPageBytes - 2 * kLanes;
  Halves halves;
  // Near a page's end, the vector that ends with the elements starts in their page.
  std::memcpy(&halves, fits ? source : source - 2 * (kLanes - count), sizeof(halves));
  Floats value = (Floats)(extended(halves) << 16);
  if (count == kLanes) return value;
  if (__builtin_expect(!fits, 0)) {
    float lanes[2 * kLanes] = {};
    store(lanes, value);
    value = load(lanes + kLanes - count);
  }
  return lane_numbers() < count ? value : Floats{};
}

template <bool kNarrow>
DGCN_INLINE Floats load_as(const char* row, Index column, int count) {
  if constexpr (kNarrow) return load_narrow(row + 2 * column, count);
  return load_first(reinterpret_cast<const float*>(row) + column, count);
}

// `count` elements, from 1 to kLanes.
DGCN_INLINE Floats read(const Activations& x, Index row, Index column, int count) {
  return x.is_narrow() ? load_as<true>(x.at(row, 0), column, count) : load_as<false>(x.at(row, 0), column, count);
}

// Of kVectors vectors, only the last may be short.
template <int kVectors>
DGCN_INLINE void read(const Activations& x, Index row, Index column, int last_lanes, Floats (&values)[kVectors]) {
  const char* source = x.at(row, column);
  if (x.is_narrow()) {
    DGCN_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      values[v] = load_as<true>(source, v * kLanes, v + 1 < kVectors ? kLanes : last_lanes);
    }
  } else {
    DGCN_UNROLL
    for (int v = 0; v < kVectors; ++v) values[v] = load_part<kVectors>((const float*)source, v, last_lanes);
  }
}

__attribute__((noinline)) void store_few(char* target, Halves halves, int count) {
  const char* source = reinterpret_cast<const char*>(&halves);
  DGCN_UNROLL
  for (int lanes = kLanes / 2; lanes > 0; lanes /= 2) {
    if (!(count & lanes)) continue;
    std::memcpy(target, source, 2 * lanes);
    target += 2 * lanes, source += 2 * lanes;
  }
}

template <int kVectors>
DGCN_INLINE void write(
    const Activations& out, Index row, Index column, int last_lanes, const Floats (&values)[kVectors], bool streams) {
  char* target = out.at(row, column);
  if (out.is_narrow()) {
    DGCN_UNROLL
    for (int v = 0; v < kVectors; ++v, target += sizeof(Halves)) {
      const Halves halves = shortened(rounded(values[v]) >> 16);
      if (streams) {
        stream(target, halves);
      } else if (v + 1 < kVectors || last_lanes == kLanes) {
        std::memcpy(target, &halves, sizeof(halves));
      } else {
        store_few(target, halves, last_lanes);
      }
    }
  } else if (float* floats = reinterpret_cast<float*>(target); streams) {
    DGCN_UNROLL
    for (int v = 0; v < kVectors; ++v) stream(floats + v * kLanes, values[v]);
  } else {
    DGCN_UNROLL
    for (int v = 0; v < kVectors - 1; ++v) store(floats + v * kLanes, values[v]);
    store_first(floats + (kVectors - 1) * kLanes, values[kVectors - 1], last_lanes);
  }
}

// Calls body(vectors, column, last_lanes) along a row, where `vectors` is a std::integral_constant.
template <class Body>
DGCN_INLINE void along_row(Index width, const Body& body) {
  constexpr int kVectors = 4;
  Index column = 0;
  for (; column + kVectors * kLanes <= width; column += kVectors * kLanes) {
    body(std::integral_constant<int, kVectors>(), column, kLanes);
  }
  for (; column < width; column += kLanes) body(std::integral_constant<int, 1>(), column, lanes_within(width - column));
}

// `count` elements of a row as floats, with zeros up to a whole vector.
DGCN_INLINE void widen(const Activations& x, Index row, Index first, Index count, float* target) {
  along_row(count, [&](auto vectors, Index column, int last_lanes) DGCN_INLINED {
    Floats values[vectors];
    read(x, row, first + column, last_lanes, values);
    DGCN_UNROLL
    for (int v = 0; v < vectors.value; ++v) store(target + column + v * kLanes, values[v]);
  });
}

// Some rows as floats: where they lie or, if they are narrow, in `room`, which has `floats_for` them.
inline Matrix as_floats(const Activations& x, Index first, Index rows, float* room) {
  if (!x.is_narrow()) return {reinterpret_cast<float*>(x.at(first, 0)), rows, x.width, x.stride};
  const Matrix wide{room, rows, x.width, round_up(x.width, kLineFloats)};
  for (Index row = 0; row < rows; ++row) widen(x, first + row, 0, x.width, wide.row(row));
  return wide;
}

// Narrow rows as words of two neighbours: where they lie or, if a word would straddle a row's end, in `room`.
inline Matrix as_pairs(const Activations& x, Index first, Index rows, float* room) {
  const Index words = ceil_div(x.width, 2);
  const bool aligned = (x.width | x.stride | reinterpret_cast<std::uintptr_t>(x.data) / 2) % 2 == 0;
  if (aligned || words == 0) return {reinterpret_cast<float*>(x.at(first, 0)), rows, words, x.stride / 2};
  for (Index row = 0; row < rows; ++row) {
    room[(row + 1) * words - 1] = 0;
    std::memcpy(room + row * words, x.at(first + row, 0), 2 * x.width);
  }
  return {room, rows, words, words};
}

// Narrow rows as words of two, one above the other, from `column` on. Zeros fill the last row and the last vector.
inline void pair_rows(const Activations x, Index top, Index rows, Index column, const Matrix out) {
  for (Index row = 0; row < rows; row += 2) {
    along_row(out.width, [&](auto vectors, Index offset, int last_lanes) DGCN_INLINED {
      DGCN_UNROLL
      for (int v = 0; v < vectors.value; ++v) {
        const Index place = offset + v * kLanes;
        const auto bits = [&](Index r) { return (Words)load_narrow(x.at(top + r, column + place), last_lanes); };
        store(out.row(row / 2) + place, (Floats)(bits(row) >> 16 | (row + 1 < rows ? bits(row + 1) : Words{})));
      }
    });
  }
}

inline Index floats_for(const Activations& x, Index rows) {
  return x.is_narrow() ? rows * round_up(x.width, kLineFloats) : 0;
}

DGCN_INLINE void prefetch_row(const Activations& x, Index row, Index column, Index count) {
  const char *first = x.at(row, column), *last = first + count * x.element_bytes - 1;
  for (; first < last; first += kLineBytes) prefetch(first);
  prefetch(last);
}

// For loops along a row, in which the next call fetches what this one misses.
DGCN_INLINE void prefetch_vectors(const Activations& x, Index row, Index column, int vectors) {
  DGCN_UNROLL
  for (int v = 0; v < vectors; v += kLineVectors) prefetch(x.at(row, column + v * kLanes));
}

inline Activations from_column(Activations x, Index column) {
  x.data = x.at(0, column);
  x.width -= column;
  return x;
}

inline bool has_whole_lines(const Activations& x) {
  const Index bytes = reinterpret_cast<std::uintptr_t>(x.data) | x.stride * x.element_bytes | x.width * x.element_bytes;
  return bytes % kLineBytes == 0;
}

inline bool suits_streaming(const Activations& out) {
  return has_whole_lines(out) && out.rows * out.width * out.element_bytes > 4 * kCachedFloats;
}

}  // namespace
}  // namespace dgcn

// Vectors of DGCN_LANES floats. No other header knows instruction sets apart.
#pragma once

#include "routines.h"

#define DGCN_INLINED __attribute__((always_inline))
#define DGCN_INLINE inline DGCN_INLINED
// Arrays of vectors stay in registers only if every loop over them is unrolled.
#define DGCN_UNROLL _Pragma("GCC unroll 32")

namespace dgcn {
namespace {

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "indices and quantised rows are read as little-endian words");

constexpr int kLanes = DGCN_LANES;
constexpr Index kLineBytes = 4 * kLineFloats;
constexpr int kLineVectors = kLineFloats / kLanes;

// How many registers may hold running sums.
#if DGCN_LANES == 16 || defined(__aarch64__)
constexpr int kSumRegisters = 24;
#else
constexpr int kSumRegisters = 12;
#endif

typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef std::int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef std::uint32_t Words __attribute__((vector_size(4 * kLanes)));
typedef std::uint16_t Halves __attribute__((vector_size(2 * kLanes)));
typedef float UnalignedFloats __attribute__((vector_size(4 * kLanes), aligned(4)));

DGCN_INLINE Floats splat(float value) { return value - Floats{}; }
DGCN_INLINE Floats load(const float* source) { return *reinterpret_cast<const UnalignedFloats*>(source); }
DGCN_INLINE void store(float* target, Floats value) { *reinterpret_cast<UnalignedFloats*>(target) = value; }

// `load_first` and `store_first` touch only `count` floats; the other lanes load as zeros.
// `stream` writes past the cache to an aligned target, and needs `end_streams` before another thread reads.
// `nonzero_lanes` has a bit for each lane that is not zero.
// `load_quads` joins the records of four floats that every fourth index names.
// `extended` and `shortened` change the size of lanes whose values fit 16 bits.
#if DGCN_LANES == 16

DGCN_INLINE Ints lane_numbers() { return Ints{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15}; }
DGCN_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
DGCN_INLINE Floats load_first(const float* source, int count) {
  return _mm512_maskz_loadu_ps(_bzhi_u32(0xFFFF, count), source);
}
DGCN_INLINE void store_first(float* target, Floats value, int count) {
  _mm512_mask_storeu_ps(target, _bzhi_u32(0xFFFF, count), value);
}
DGCN_INLINE void stream(float* target, Floats value) { _mm512_stream_ps(target, value); }
DGCN_INLINE void stream(char* target, Halves value) { _mm256_stream_si256((__m256i*)target, (__m256i)value); }
DGCN_INLINE Words extended(Halves value) { return (Words)_mm512_cvtepu16_epi32((__m256i)value); }
DGCN_INLINE Halves shortened(Words value) { return (Halves)_mm512_cvtepi32_epi16((__m512i)value); }
DGCN_INLINE void end_streams() { _mm_sfence(); }
DGCN_INLINE unsigned nonzero_lanes(Floats value) { return _mm512_cmp_ps_mask(value, Floats{}, _CMP_NEQ_UQ); }
DGCN_INLINE Floats load_quads(const float* records, const std::int32_t* index) {
  __m512 quads = _mm512_maskz_loadu_ps(0xF, records + Index{4} * index[0]);
  quads = _mm512_insertf32x4(quads, _mm_loadu_ps(records + Index{4} * index[4]), 1);
  quads = _mm512_insertf32x4(quads, _mm_loadu_ps(records + Index{4} * index[8]), 2);
  return _mm512_insertf32x4(quads, _mm_loadu_ps(records + Index{4} * index[12]), 3);
}

#elif DGCN_LANES == 8

DGCN_INLINE Ints lane_numbers() { return Ints{0, 1, 2, 3, 4, 5, 6, 7}; }
DGCN_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
DGCN_INLINE Floats load_first(const float* source, int count) {
  return count == kLanes ? load(source) : (Floats)_mm256_maskload_ps(source, (__m256i)(lane_numbers() < count));
}
DGCN_INLINE void store_first(float* target, Floats value, int count) {
  if (count == kLanes) return store(target, value);
  _mm256_maskstore_ps(target, (__m256i)(lane_numbers() < count), value);
}
DGCN_INLINE void stream(float* target, Floats value) { _mm256_stream_ps(target, value); }
DGCN_INLINE void stream(char* target, Halves value) { _mm_stream_si128((__m128i*)target, (__m128i)value); }
DGCN_INLINE Words extended(Halves value) { return (Words)_mm256_cvtepu16_epi32((__m128i)value); }
DGCN_INLINE Halves shortened(Words value) {
  return (Halves)_mm_packus_epi32(_mm256_castsi256_si128((__m256i)value), _mm256_extracti128_si256((__m256i)value, 1));
}
DGCN_INLINE void end_streams() { _mm_sfence(); }
DGCN_INLINE unsigned nonzero_lanes(Floats value) { return _mm256_movemask_ps((__m256)(value != 0)); }
DGCN_INLINE Floats load_quads(const float* records, const std::int32_t* index) {
  const __m256 low = _mm256_castps128_ps256(_mm_loadu_ps(records + Index{4} * index[0]));
  return _mm256_insertf128_ps(low, _mm_loadu_ps(records + Index{4} * index[4]), 1);
}

#else

DGCN_INLINE Ints lane_numbers() { return Ints{0, 1, 2, 3}; }
DGCN_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
#ifdef __aarch64__
  return (Floats)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
#else
  return a * b + c;
#endif
}
DGCN_INLINE Floats load_first(const float* source, int count) {
  if (count == kLanes) return load(source);
  return Floats{count > 0 ? source[0] : 0, count > 1 ? source[1] : 0, count > 2 ? source[2] : 0, 0};
}
DGCN_INLINE void store_first(float* target, Floats value, int count) {
  if (count == kLanes) return store(target, value);
  if (count > 0) target[0] = value[0];
  if (count > 1) target[1] = value[1];
  if (count > 2) target[2] = value[2];
}
DGCN_INLINE void stream(float* target, Floats value) { store(target, value); }
DGCN_INLINE void stream(char* target, Halves value) { std::memcpy(target, &value, sizeof(value)); }
DGCN_INLINE Words extended(Halves value) { return __builtin_convertvector(value, Words); }
DGCN_INLINE Halves shortened(Words value) { return __builtin_convertvector(value, Halves); }
DGCN_INLINE void end_streams() {}
DGCN_INLINE unsigned nonzero_lanes(Floats value) {
  const Ints bits = (value != 0) & Ints{1, 2, 4, 8};
  return bits[0] | bits[1] | bits[2] | bits[3];
}
DGCN_INLINE Floats load_quads(const float* records, const std::int32_t* index) {
  return load(records + Index{4} * index[0]);
}

#endif

// The bits at `source` in every lane. They need not be a float's.
DGCN_INLINE Floats splat_word(const float* source) {
  std::uint32_t word;
  std::memcpy(&word, source, sizeof(word));
  return (Floats)(Words{} + word);
}

// For a value with two uses, which the compiler would otherwise load twice.
DGCN_INLINE Floats load_once(const float* source) {
  Floats value = load(source);
#ifdef __x86_64__
  __asm__("" : "+v"(value));
#endif
  return value;
}

// Spares each load from a row the sum that finds it, which would split the instruction in two on Intel's processors.
DGCN_INLINE const float* in_register(const float* address) {
  __asm__("" : "+r"(address));
  return address;
}

// The lanes of the vector that starts `remaining` floats before the end of a row.
DGCN_INLINE int lanes_within(Index remaining) { return remaining < kLanes ? static_cast<int>(remaining) : kLanes; }

// One of kVectors vectors from `source`, of which the last has `last_lanes` floats.
template <int kVectors>
DGCN_INLINE Floats load_part(const float* source, int vector, int last_lanes) {
  return vector + 1 < kVectors ? load(source + vector * kLanes) : load_first(source + vector * kLanes, last_lanes);
}

struct Sum {
  template <class Value>
  DGCN_INLINE Value operator()(Value a, Value b) const {
    return a + b;
  }
};
struct Least {
  template <class Value>
  DGCN_INLINE Value operator()(Value a, Value b) const {
    return a < b ? a : b;
  }
};
struct Greatest {
  template <class Value>
  DGCN_INLINE Value operator()(Value a, Value b) const {
    return a > b ? a : b;
  }
};

// Folds the lanes into one value, by halves.
template <class Combine, int kCount = kLanes, class Vector>
DGCN_INLINE float fold(Vector value) {
  if constexpr (kCount == 4) {
    return Combine()(Combine()(value[0], value[2]), Combine()(value[1], value[3]));
  } else {
    typedef float Half __attribute__((vector_size(2 * kCount)));
    Half low, high;
    std::memcpy(&low, &value, sizeof(Half));
    std::memcpy(&high, reinterpret_cast<const char*>(&value) + sizeof(Half), sizeof(Half));
    return fold<Combine, kCount / 2>(Combine()(low, high));
  }
}

using EachLane = std::make_integer_sequence<int, kLanes>;

template <int... kLane>
DGCN_INLINE Floats gather(const float* source, const std::int32_t* index, std::integer_sequence<int, kLane...>) {
  return Floats{source[index[kLane]]...};
}
DGCN_INLINE Floats gather(const float* source, const std::int32_t* index) { return gather(source, index, EachLane()); }

// Takes the even or the odd units of `unit` lanes: within each span, first those of one vector and then the other's.
constexpr int alternate_lane(int lane, int unit, int span, int odd) {
  const int place = lane % span / unit * 2 + odd, units = span / unit;
  return place / units * kLanes + lane / span * span + place % units * unit + lane % unit;
}

template <int kUnit, int kSpan, int kOdd, int... kLane>
DGCN_INLINE Floats alternate(Floats a, Floats b, std::integer_sequence<int, kLane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, alternate_lane(kLane, kUnit, kSpan, kOdd)...);
#else
  return __builtin_shuffle(a, b, Ints{alternate_lane(kLane, kUnit, kSpan, kOdd)...});
#endif
}
DGCN_INLINE Floats evens(Floats a, Floats b) { return alternate<1, 4, 0>(a, b, EachLane()); }
DGCN_INLINE Floats odds(Floats a, Floats b) { return alternate<1, 4, 1>(a, b, EachLane()); }

// Lane k of the result is the sum of vector k, which is added up in the same order for every k.
template <int kCount>
DGCN_INLINE Floats fold_each(const Floats (&vectors)[kCount]) {
  if constexpr (kCount == 1) {
    return vectors[0];
  } else {
    constexpr int kUnit = 4 * kCount > kLanes ? 1 : 4, kSpan = kUnit == 1 ? 4 : kLanes;
    Floats halves[kCount / 2];
    DGCN_UNROLL
    for (int k = 0; k < kCount / 2; ++k) {
      const Floats a = vectors[2 * k], b = vectors[2 * k + 1];
      halves[k] = alternate<kUnit, kSpan, 0>(a, b, EachLane()) + alternate<kUnit, kSpan, 1>(a, b, EachLane());
    }
    return fold_each(halves);
  }
}

// From records of four floats, a vector of each field.
DGCN_INLINE void gather_fields(const float* records, const std::int32_t* index, Floats (&fields)[4]) {
  const Floats a = load_quads(records, index), b = load_quads(records, index + 1);
  const Floats c = load_quads(records, index + 2), d = load_quads(records, index + 3);
  fields[0] = evens(evens(a, b), evens(c, d));
  fields[1] = evens(odds(a, b), odds(c, d));
  fields[2] = odds(evens(a, b), evens(c, d));
  fields[3] = odds(odds(a, b), odds(c, d));
}

// e^x for x ≤ 88, to about one unit in the last place. Results under 2^-100 become 0, since denormal gradients would
// slow every later product.
// Several vectors go through each step together, since one alone would mostly wait for its own last step.
template <int kCount>
DGCN_INLINE void exponentiate(Floats (&x)[kCount]) {
  constexpr float kRounder = 12582912.0f;  // 1.5 × 2^23: adding it leaves the nearest integer in the low bits
  Floats powers[kCount], series[kCount];
  DGCN_UNROLL
  for (int k = 0; k < kCount; ++k) {
    const Floats shifted = multiply_add(x[k], splat(1.44269504f), splat(kRounder)), twos = shifted - kRounder;
    const Ints vanishes = x[k] < -69.3f;
    // ln 2 comes in two parts, the first short enough for an exact product.
    x[k] = multiply_add(twos, splat(2.12194440e-4f), multiply_add(twos, splat(-0.693359375f), x[k]));
    x[k] = (Floats)((Ints)x[k] & ~vanishes);
    powers[k] = (Floats)((Ints)(((Words)shifted + 127) << 23) & ~vanishes);
    series[k] = splat(1.0f / 5040);
  }
  DGCN_UNROLL
  for (float term : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) {
    DGCN_UNROLL
    for (int k = 0; k < kCount; ++k) series[k] = multiply_add(series[k], x[k], splat(term));
  }
  DGCN_UNROLL
  for (int k = 0; k < kCount; ++k) x[k] = series[k] * powers[k];
}

DGCN_INLINE Floats exponential(Floats x) {
  Floats one[1] = {x};
  exponentiate(one);
  return one[0];
}

DGCN_INLINE void prefetch(const void* address) { __builtin_prefetch(address); }

// Only into the second-level cache, which can wait for many more lines at once than the first.
DGCN_INLINE void prefetch_far(const void* address) { __builtin_prefetch(address, 0, 2); }

DGCN_INLINE void prefetch_floats(const float* first, Index count) {
  for (Index offset = 0; offset < count; offset += kLineFloats) prefetch(first + offset);
  prefetch(first + count - 1);
}

// For loops that read on through memory but branch too much for the processor to run ahead of them.
DGCN_INLINE void prefetch_stream(const float* position, Index count) {
  constexpr Index kFloatsAhead = 1024;
  for (Index offset = 0; offset < count; offset += kLineFloats) prefetch(position + kFloatsAhead + offset);
}

// Fetches memory that will be needed soon into the second-level cache, at the pace of the loop that computes.
class Lookahead {
 public:
  Lookahead() = default;
  Lookahead(const void* first, Index bytes, Index steps)
      : next_(static_cast<const char*>(first)),
        end_(next_ + bytes),
        pace_(round_up(ceil_div(bytes, std::max<Index>(steps, 1)), kLineBytes)) {}

  DGCN_INLINE void advance() {
    for (const char* stop = next_ + std::min(pace_, end_ - next_); next_ < stop; next_ += kLineBytes) {
      prefetch_far(next_);
    }
  }

 private:
  const char *next_ = nullptr, *end_ = nullptr;
  std::ptrdiff_t pace_ = 0;
};

// More floats than this will not stay in the cache, and are best streamed past it.
constexpr Index kCachedFloats = Index{4} << 20;

// Calls body(std::integral_constant<int, count>()), for a count from 1 to kMost.
template <int kMost, class Body>
DGCN_INLINE void with_constant(Index count, const Body& body) {
  if constexpr (kMost > 1) {
    if (count < kMost) return with_constant<kMost - 1>(count, body);
  }
  body(std::integral_constant<int, kMost>());
}

}  // namespace
}  // namespace dgcn

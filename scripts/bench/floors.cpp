// Loops that each saturate one part of a core. They share no code with the kernel that they bound.
#include <cstdint>

#if defined(__AVX512F__)
constexpr int kBytes = 64;
#elif defined(__AVX__)
constexpr int kBytes = 32;
#else
constexpr int kBytes = 16;
#endif
typedef float Vector __attribute__((vector_size(kBytes)));
constexpr int kChains = 12;

#define EACH_CHAIN _Pragma("GCC unroll 12") for (int chain = 0; chain < kChains; ++chain)

// Each loop works on `bytes` of aligned memory, `rounds` times, and returns its operations or bytes.
extern "C" double multiply_add(Vector* data, std::int64_t, std::int64_t rounds) {
  Vector sums[kChains];
  const Vector factor = data[kChains];
  EACH_CHAIN sums[chain] = data[chain];
  for (std::int64_t round = 0; round < rounds; ++round) {
    EACH_CHAIN sums[chain] = sums[chain] * factor + factor;
  }
  EACH_CHAIN data[chain] = sums[chain];
  return 2.0 * rounds * kChains * (kBytes / 4);
}

extern "C" double add_up(Vector* data, std::int64_t bytes, std::int64_t rounds) {
  const std::int64_t vectors = bytes / kBytes / kChains * kChains;
  Vector sums[kChains] = {};
  for (std::int64_t round = 0; round < rounds; ++round) {
    for (const Vector* next = data; next < data + vectors; next += kChains) {
      EACH_CHAIN sums[chain] += next[chain];
    }
  }
  EACH_CHAIN data[chain] = sums[chain];
  return 1.0 * rounds * vectors * kBytes;
}

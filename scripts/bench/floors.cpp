// Loops that each saturate one part of a core. They share no code with the kernel that they bound.
#include <chrono>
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

// Adds up pieces of kLines cache lines at random places, fetching kAhead pieces early unless that is 0.
template <int kLines, int kAhead>
double read_pieces(Vector* data, std::int64_t bytes, std::int64_t rounds) {
  constexpr int kPlaces = 512, kVectors = kLines * 64 / kBytes, kTurns = kVectors < 8 ? 8 / kVectors : 1;
  std::uint64_t state = std::chrono::steady_clock::now().time_since_epoch().count();
  const auto draw = [&] {
    state = state * 6364136223846793005 + 1442695040888963407;
    return static_cast<std::uint32_t>(state >> 32) & (bytes - 64 * kLines);
  };
  std::uint32_t places[kPlaces + kAhead];
  for (std::uint32_t& place : places) place = draw();
  const char* table = reinterpret_cast<const char*>(data);
  Vector sums[8] = {};
  for (std::int64_t round = 0; round < rounds; round += kLines) {
    const std::uint32_t shift = draw();
    for (int next = 0; next < kPlaces; next += kTurns) {
      _Pragma("GCC unroll 8") for (int turn = 0; turn < kTurns; ++turn) {
        _Pragma("GCC unroll 8") for (int line = 0; line < kLines * (kAhead > 0); ++line) {
          __builtin_prefetch(table + (places[next + turn + kAhead] ^ shift) + 64 * line, 0, 2);
        }
        const Vector* piece = reinterpret_cast<const Vector*>(table + (places[next + turn] ^ shift));
        _Pragma("GCC unroll 32") for (int v = 0; v < kVectors; ++v) sums[(turn * kVectors + v) % 8] += piece[v];
      }
    }
  }
  volatile float kept = 0;
  for (const Vector& sum : sums) {
    for (int lane = 0; lane < kBytes / 4; ++lane) kept = kept + sum[lane];
  }
  return 64.0 * kPlaces * rounds;
}

// `bytes` is a power of two, and `rounds` a multiple of 8.
#define SCATTERED(lines, ahead)                                                                      \
  extern "C" double read_##lines##_##ahead(Vector* data, std::int64_t bytes, std::int64_t rounds) { \
    return read_pieces<lines, ahead / lines>(data, bytes, rounds);                                   \
  }
SCATTERED(1, 0) SCATTERED(2, 0) SCATTERED(4, 0) SCATTERED(8, 0)
SCATTERED(1, 64) SCATTERED(2, 64) SCATTERED(4, 64) SCATTERED(8, 64)

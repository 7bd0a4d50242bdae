// The two loops of dgcn.partition that NumPy cannot do quickly. Loaded with ctypes by partition/native.py.

#include <cstdint>
#include <cstring>
#include <vector>

#define DGCN_EXPORT extern "C" __attribute__((visibility("default")))

namespace {

// SplitMix64's finaliser, as in partition/hashing.py.
inline uint64_t mix(uint64_t value) {
    value += 0x9E3779B97F4A7C15ULL;
    value = (value ^ (value >> 30)) * 0xBF58476D1CE4E5B9ULL;
    value = (value ^ (value >> 27)) * 0x94D049BB133111EBULL;
    return value ^ (value >> 31);
}

// A float's bits, read as an integer, are a piecewise linear logarithm.
inline double rough_log2(double value) {
    const float narrow = static_cast<float>(value);
    int32_t bits;
    std::memcpy(&bits, &narrow, sizeof bits);
    return bits / 8388608.0 - 127.0;
}

constexpr int64_t kLookAhead = 48;

}  // namespace

// sums[0] and sums[1] receive order-free hashes of the entries and of their transposes.
DGCN_EXPORT void dgcn_hash_entries(const uint64_t* keys, const uint32_t* weight_bits, int64_t count, uint64_t* sums) {
    uint64_t forward = 0, backward = 0;
    for (int64_t i = 0; i < count; ++i) {
        // A weight of 1 hashes like no weight.
        const uint64_t salt = weight_bits ? (weight_bits[i] ^ 0x3F800000U) * 0x9E3779B97F4A7C15ULL : 0;
        forward += mix(keys[i] ^ salt);
        backward += mix((keys[i] << 32 | keys[i] >> 32) ^ salt);
    }
    sums[0] = forward;
    sums[1] = backward;
}

// Moves each of the vertices first .. first + rows − 1, in turn, to the label that scores best among its neighbours:
//     weight of its edges to the label − crowding · its row's weight · volume + pull · log2(1 + volume).
// `tally` is scratch space, one zero per label, and is left so. Returns how many vertices moved.
DGCN_EXPORT int64_t dgcn_propagate(const int64_t* offsets, const int32_t* columns, const float* weights, int64_t first,
                                   int64_t rows, const double* sizes, int32_t* labels, double* volumes, float* tally,
                                   double crowding, double pull) {
    std::vector<int32_t> seen;
    const int64_t entries = offsets[rows];
    int64_t moved = 0;
    for (int64_t row = 0; row < rows; ++row) {
        const int64_t begin = offsets[row], end = offsets[row + 1], vertex = first + row;
        if (begin == end) continue;
        if (static_cast<int64_t>(seen.size()) <= end - begin) seen.resize(end - begin + 1);
        int64_t candidates = 0;
        double row_weight = 0;
        for (int64_t entry = begin; entry < end; ++entry) {
            if (entry + kLookAhead < entries) {
                __builtin_prefetch(labels + columns[entry + kLookAhead]);
                const int32_t coming = labels[columns[entry + kLookAhead / 2]];
                __builtin_prefetch(tally + coming);
                __builtin_prefetch(volumes + coming);
            }
            const int32_t label = labels[columns[entry]];
            const float weight = weights ? weights[entry] : 1.0f;
            seen[candidates] = label;
            candidates += tally[label] == 0;
            tally[label] += weight;
            row_weight += weight;
        }
        const int32_t old = labels[vertex];
        volumes[old] -= sizes[vertex];
        const auto score = [&](int32_t label) {
            return tally[label] - crowding * row_weight * volumes[label] + pull * rough_log2(1 + volumes[label]);
        };
        int32_t best = old;
        double best_score = score(old);
        for (int64_t i = 0; i < candidates; ++i) {
            const double value = score(seen[i]);
            if (value > best_score) best_score = value, best = seen[i];
            tally[seen[i]] = 0;
        }
        volumes[best] += sizes[vertex];
        labels[vertex] = best;
        moved += best != old;
    }
    return moved;
}

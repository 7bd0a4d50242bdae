// The entries of a block that survive edge dropout.
#pragma once

#include "chunks.h"
#include "noise.h"

namespace dgcn {
namespace {

// A bit for each of up to 64 entries.
DGCN_INLINE std::uint64_t survivors(const Entries& chunk, const EdgeMask& mask, Index row) {
  std::uint64_t bits = 0;
  for (Index entry = 0; entry < chunk.size; entry += kLanes) {
    const Words words = (Words)gather(reinterpret_cast<const float*>(mask.column_words), chunk.columns + entry);
    const Floats kept = survives(mask, mask.row_words[row], words, 0) ? splat(1) : Floats{};
    bits |= std::uint64_t{nonzero_lanes(kept)} << entry;
  }
  return bits & ~std::uint64_t{0} >> (64 - chunk.size);
}

inline void thin_rows(const Thin request, Index first, Index last) {
  const Block block = request.block;
  Entries chunk;
  for (Index row = first; row < last; ++row) {
    Index place = request.columns ? request.offsets[row] : 0;
    for (Index entry = block.offsets[row], end = block.offsets[row + 1]; entry < end; entry += 64) {
      chunk.take(block, entry, std::min(end, entry + 64));
      std::uint64_t bits = survivors(chunk, request.mask, row);
      if (!request.columns) place += __builtin_popcountll(bits);
      for (; request.columns && bits; bits &= bits - 1, ++place) {
        request.columns[place] = chunk.columns[__builtin_ctzll(bits)];
        if (request.values) request.values[place] = chunk.counts[__builtin_ctzll(bits)];
      }
    }
    if (!request.columns) request.offsets[row + 1] = place;
  }
}

void thin(const Thin& request, Pool&, int threads) {
  const Block& block = request.block;
  if (request.columns) advise_huge_pages(request.columns, request.offsets[block.rows] * sizeof(*request.columns));
  const Index cycles = 10 + 3 * block.entries / std::max<Index>(block.rows, 1);
  for_rows(threads, block.rows, cycles, [&](Index first, Index last) { thin_rows(request, first, last); });
  if (request.columns) return;
  request.offsets[0] = 0;
  std::partial_sum(request.offsets, request.offsets + block.rows + 1, request.offsets);
}

}  // namespace
}  // namespace dgcn

// The sparse product straight from CSR, for a block that is too small, or used too little, to repay a layout.
#pragma once

#include "epilogue.h"
#include "vector.h"

namespace dgcn {
namespace {

constexpr int kBlockVectors = 8;

// An operand this small stays in the cache, and needs no prefetching.
inline bool is_near(const Matrix& x) { return x.rows * x.stride <= Index{1} << 20; }

// kLean is the commonest case, with nothing to test in the loop: a near operand, a column scale and no values.
template <int kVectors, bool kLean>
void multiply_block_rows(const MultiplyBlock request, const Finisher finisher, Index first, Index last, Index column) {
  constexpr Index kAhead = 32 / kVectors;
  const Block& block = request.block;
  const Matrix& x = request.operands.x;
  const float* scales = request.operands.column_scale;
  const int last_lanes = lanes_within(x.width - column - (kVectors - 1) * kLanes);
  const bool prefetches = !kLean && !is_near(x);
  for (Index row = first; row < last; ++row) {
    const Index start = block.offsets[row], end = block.offsets[row + 1];
    if (start < 0 || end > block.entries) throw kBadBlock;
    // Two sets of sums that take turns hide the latency of the additions, where one set is too few.
    constexpr bool kTwoSets = kVectors <= 4;
    Floats sums[kVectors] = {}, others[kVectors] = {};
    for (Index entry = start; entry < end; ++entry) {
      if (prefetches && entry + kAhead < block.entries) {
        prefetch_floats(x.row(block.columns[entry + kAhead]) + column, kVectors * kLanes);
      }
      const Index source = block.columns[entry];
      if (static_cast<std::uint64_t>(source) >= static_cast<std::uint64_t>(x.rows)) throw kBadBlock;
      const float scale = kLean || scales ? scales[source] : 1.0f;
      const Floats factor = splat(!kLean && block.values ? block.values[entry] * scale : scale);
      DGCN_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const Floats operand = load_part<kVectors>(x.row(source) + column, v, last_lanes);
        const Floats sum = multiply_add(factor, operand, kTwoSets ? others[v] : sums[v]);
        others[v] = sums[v];
        sums[v] = sum;
      }
    }
    if constexpr (kTwoSets) {
      DGCN_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[v] += others[v];
    }
    finish_sums(request.operands, finisher, sums, row, column);
  }
}

void multiply_block(const MultiplyBlock& request, Pool&, int threads) {
  const Matrix& out = request.operands.out;
  const Index vectors = ceil_div(out.width, kLanes);
  const Finisher finisher(request.operands.epilogue, out, false);
  const Index cycles = (2 + vectors) * (4 + 2 * request.block.entries / std::max<Index>(out.rows, 1));
  const bool lean = request.operands.column_scale && !request.block.values && is_near(request.operands.x);
  for_rows(threads, out.rows, cycles, [&](Index first, Index last) {
    for (Index vector = 0; vector < vectors; vector += kBlockVectors) {
      with_constant<kBlockVectors>(vectors - vector, [&](auto count) {
        constexpr int kVectors = decltype(count)::value;
        const auto multiply_rows = lean ? multiply_block_rows<kVectors, true> : multiply_block_rows<kVectors, false>;
        multiply_rows(request, finisher, first, last, vector * kLanes);
      });
    }
  });
}

}  // namespace
}  // namespace dgcn

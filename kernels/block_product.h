// The sparse product straight from CSR, for a block that is used too little to repay a layout.
#pragma once

#include "epilogue.h"
#include "vector.h"

namespace dgcn {
namespace {

constexpr int kBlockVectors = 4;

template <int kVectors>
void multiply_block_rows(const MultiplyBlock request, const Finisher finisher, Index first, Index last, Index column) {
  constexpr Index kAhead = 32 / kVectors;
  const Block& block = request.block;
  const Matrix& x = request.operands.x;
  const float* scales = request.operands.column_scale;
  const int last_lanes = lanes_within(x.width - column - (kVectors - 1) * kLanes);
  const bool is_far = x.rows * x.stride > (Index{1} << 18);
  for (Index row = first; row < last; ++row) {
    const Index start = block.offsets[row], end = block.offsets[row + 1];
    if (start < 0 || end > block.entries) throw kBadBlock;
    // Two sets of sums that take turns hide the latency of the additions.
    Floats sums[kVectors] = {}, others[kVectors] = {};
    for (Index entry = start; entry < end; ++entry) {
      if (is_far && entry + kAhead < block.entries) {
        prefetch_floats(x.row(block.columns[entry + kAhead]) + column, kVectors * kLanes);
      }
      const Index source = block.columns[entry];
      if (source < 0 || source >= x.rows) throw kBadBlock;
      const Floats factor = splat((block.values ? block.values[entry] : 1.0f) * (scales ? scales[source] : 1.0f));
      DGCN_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const Floats sum = multiply_add(factor, load_part<kVectors>(x.row(source) + column, v, last_lanes), others[v]);
        others[v] = sums[v];
        sums[v] = sum;
      }
    }
    DGCN_UNROLL
    for (int v = 0; v < kVectors; ++v) sums[v] += others[v];
    finish_sums(request.operands, finisher, sums, row, column);
  }
}

void multiply_block(const MultiplyBlock& request, Pool&, int threads) {
  const Matrix& out = request.operands.out;
  const Index vectors = ceil_div(out.width, kLanes);
  const Finisher finisher(request.operands.epilogue, out, false);
  const Index cycles = (2 + vectors) * (4 + 2 * request.block.entries / std::max<Index>(out.rows, 1));
  for_rows(threads, out.rows, cycles, [&](Index first, Index last) {
    for (Index vector = 0; vector < vectors; vector += kBlockVectors) {
      with_constant<kBlockVectors>(vectors - vector, [&](auto count) {
        multiply_block_rows<decltype(count)::value>(request, finisher, first, last, vector * kLanes);
      });
    }
  });
}

}  // namespace
}  // namespace dgcn

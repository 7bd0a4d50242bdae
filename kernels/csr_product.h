// The sparse product from CSR, reading the operand where it lies. It serves whole blocks that are too small or too
// little used to repay a layout, and a layout's scattered entries. It also finishes every row of a product.
#pragma once

#include "epilogue.h"

namespace dgcn {
namespace {

constexpr int kCsrVectors = 8;

// Floats for a list of slots or rows, with each cache line of their width in a plane of its own.
struct Planes {
  float* data = nullptr;
  Index items = 0;

  DGCN_INLINE float* at(Index item, Index offset) const {
    return data + (offset / kLineFloats * items + item) * kLineFloats + offset % kLineFloats;
  }
};

// Entries, and the rows that their columns name.
struct Terms {
  Block block;
  Activations sources;  // from the first column that is summed
  const float* scales;  // of the sources, if any
};

// Rows `first` to `last` of the terms, at some columns of the result.
struct CsrRows : Terms {
  Index first, last, column;
  const std::int32_t* result_rows;  // null if they are the block's own
  Planes sums;                      // what the rows' tiles have added up, if any
};

// An operand this small stays in the cache, and needs no prefetching.
inline bool is_near(const Activations& x) { return x.rows * x.stride * x.element_bytes <= Index{4} << 20; }

// The operand's row for a result row's diagonal term, or a negative number.
DGCN_INLINE Index own_row(const Multiply& operands, Index row) {
  if (!operands.diagonal) return -1;
  const Index own = operands.diagonal_rows ? operands.diagonal_rows[row] : row;
  if (own >= operands.x.rows) throw kBadIndex;
  return own;
}

template <int kVectors>
DGCN_INLINE void finish_sums(
    const Multiply& operands, const Finisher& finisher, Floats (&sums)[kVectors], Index row, Index column) {
  const int last_lanes = lanes_within(operands.out.width - column - (kVectors - 1) * kLanes);
  if (operands.row_scale) {
    DGCN_UNROLL
    for (int v = 0; v < kVectors; ++v) sums[v] *= operands.row_scale[row];
  }
  Floats terms[kVectors];
  if (operands.accumulate) {
    read(operands.out, row, column, last_lanes, terms);
    DGCN_UNROLL
    for (int v = 0; v < kVectors; ++v) sums[v] += terms[v];
  }
  if (const Index own = own_row(operands, row); own >= 0) {
    const Floats factor = splat(operands.diagonal[row]);
    read(operands.x, own, column, last_lanes, terms);
    DGCN_UNROLL
    for (int v = 0; v < kVectors; ++v) sums[v] = multiply_add(factor, terms[v], sums[v]);
  }
  finisher.finish(sums, row, column);
}

// Fetches what finishing the rows after `position` will need: first their numbers, then the lines that those name.
DGCN_INLINE void anticipate_rows(
    const Multiply& operands, const Finisher& finisher, const CsrRows& rows, Index position, Index floats) {
  constexpr Index kAhead = 4;
  if (position + 2 * kAhead < rows.last) {
    const Index row = rows.result_rows[position + 2 * kAhead];
    if (operands.row_scale) prefetch(operands.row_scale + row);
    if (operands.diagonal) prefetch(operands.diagonal + row);
    if (operands.diagonal_rows) prefetch(operands.diagonal_rows + row);
  }
  if (position + kAhead < rows.last) {
    const Index row = rows.result_rows[position + kAhead], own = own_row(operands, row);
    if (own >= 0) prefetch_row(operands.x, own, rows.column, floats);
    finisher.anticipate(row, rows.column, floats);
  }
}

// kLean is the commonest small case, with nothing to test in the loop: a near operand, a column scale and no values.
template <int kVectors, bool kLean, bool kNarrow = false>
void multiply_csr_strip(const Multiply operands, const Finisher finisher, const CsrRows rows) {
  constexpr Index kAhead = kVectors * kLanes < 4 * kLineFloats ? 48 : 16;
  const Block& block = rows.block;
  const Activations& x = rows.sources;
  constexpr Index kElementBytes = kNarrow ? 2 : 4;
  const Index stride = x.stride * kElementBytes;
  const float* scales = rows.scales;
  const int last_lanes = lanes_within(operands.x.width - rows.column - (kVectors - 1) * kLanes);
  const Index floats = (kVectors - 1) * kLanes + last_lanes;
  const Index last_prefetched = kLean || is_near(x) ? 0 : block.entries - kAhead;
  const bool whole_lines = has_whole_lines(x);
  for (Index position = rows.first; position < rows.last; ++position) {
    const Index start = block.offsets[position], end = block.offsets[position + 1];
    if (start < 0 || end > block.entries) throw kBadBlock;
    // Two sets of sums that take turns hide the latency of the additions, where one set is too few.
    constexpr bool kTwoSets = kVectors <= 4;
    Floats sums[kVectors] = {}, others[kVectors] = {};
    if (!kLean && rows.result_rows) anticipate_rows(operands, finisher, rows, position, floats);
    if (!kLean && rows.sums.data) {
      DGCN_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        sums[v] = load(rows.sums.at(position, v * kLanes));
        if (v % kLineVectors == 0) prefetch(rows.sums.at(position + 8, v * kLanes));
      }
    }
    const auto add = [&](Floats(&totals)[kVectors], Index entry) DGCN_INLINED {
      if (!kLean && entry < last_prefetched) {
        const Index later = block.columns[entry + kAhead];
        DGCN_UNROLL
        for (Index offset = 0; offset < kVectors * kLanes * kElementBytes; offset += kLineBytes) {
          prefetch_far(x.data + later * stride + offset);
        }
        if (!whole_lines) prefetch_far(x.data + later * stride + floats * kElementBytes - 1);
        if (scales) prefetch_far(scales + later);
      }
      const Index source = block.columns[entry];
      if (static_cast<std::uint64_t>(source) >= static_cast<std::uint64_t>(x.rows)) throw kBadBlock;
      const float scale = kLean || scales ? scales[source] : 1.0f;
      const Floats factor = splat(!kLean && block.values ? block.values[entry] * scale : scale);
      DGCN_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const int lanes = v + 1 < kVectors ? kLanes : last_lanes;
        totals[v] = multiply_add(factor, load_as<kNarrow>(x.data + source * stride, v * kLanes, lanes), totals[v]);
      }
    };
    Index entry = start;
    if constexpr (kTwoSets) {
      for (; entry + 1 < end; entry += 2) {
        add(sums, entry);
        add(others, entry + 1);
      }
    }
    for (; entry < end; ++entry) add(sums, entry);
    if constexpr (kTwoSets) {
      DGCN_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[v] += others[v];
    }
    finish_sums(
        operands, finisher, sums, !kLean && rows.result_rows ? rows.result_rows[position] : position, rows.column);
  }
}

// Takes the rows through `width` columns, a strip at a time.
inline void multiply_csr(const Multiply& operands, const Finisher& finisher, CsrRows rows, Index width) {
  const bool lean = rows.scales && !rows.block.values && !rows.result_rows && is_near(rows.sources);
  for (Index vectors = ceil_div(width, kLanes); vectors > 0; vectors -= kCsrVectors) {
    with_constant<kCsrVectors>(vectors, [&](auto count) {
      constexpr int kVectors = decltype(count)::value;
      if (rows.sources.is_narrow()) return multiply_csr_strip<kVectors, false, true>(operands, finisher, rows);
      (lean ? multiply_csr_strip<kVectors, true> : multiply_csr_strip<kVectors, false>)(operands, finisher, rows);
    });
    rows.column += kCsrVectors * kLanes;
    rows.sources = from_column(rows.sources, kCsrVectors * kLanes);
    if (rows.sums.data && vectors > kCsrVectors) rows.sums.data = rows.sums.at(0, kCsrVectors * kLanes);
  }
  finisher.flush();
}

void multiply_block(const MultiplyBlock& request, Pool&, int threads) {
  const Activations& out = request.operands.out;
  const Finisher finisher(request.operands.epilogue, out, !request.operands.accumulate);
  const Terms terms{request.block, request.operands.x, request.operands.column_scale};
  const Index row_length = request.block.entries / std::max<Index>(out.rows, 1);
  for_rows(threads, out.rows, (2 + ceil_div(out.width, kLanes)) * (4 + 2 * row_length), [&](Index first, Index last) {
    multiply_csr(request.operands, finisher, {terms, first, last, 0, nullptr, {}}, out.width);
  });
}

}  // namespace
}  // namespace dgcn

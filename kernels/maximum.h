// The maximum over a row's entries, and the sums over tied entries that its gradient needs.
#pragma once

#include "chunks.h"

namespace dgcn {
namespace {

constexpr int kStripVectors = kLanes == 16 ? 2 : 4;
constexpr Index kStripFloats = kStripVectors * kLanes;

// The lanes past a matrix's width are zeros.
DGCN_INLINE void load_strip(const Matrix& x, Index row, Index strip, Floats* target) {
  DGCN_UNROLL
  for (int v = 0; v < kStripVectors; ++v) {
    const Index column = strip * kStripFloats + v * kLanes;
    target[v] = column < x.width ? load_first(x.row(row) + column, lanes_within(x.width - column)) : Floats{};
  }
}

DGCN_INLINE void store_strip(const Matrix& x, Index row, Index strip, const Floats* source) {
  DGCN_UNROLL
  for (int v = 0; v < kStripVectors; ++v) {
    const Index column = strip * kStripFloats + v * kLanes;
    if (column < x.width) store_first(x.row(row) + column, source[v], lanes_within(x.width - column));
  }
}

DGCN_INLINE const Floats* packed_strips(const Block& block, Index entry, const Floats* packed, int strips) {
  constexpr Index kAhead = 12;
  const Floats* later =
      packed + Index{block.columns[std::min(entry + kAhead, block.entries - 1)]} * strips * kStripVectors;
  DGCN_UNROLL
  for (int v = 0; v < strips * kStripVectors; v += kLineVectors) prefetch(later + v);
  return packed + Index{block.columns[entry]} * strips * kStripVectors;
}

inline void maximum_of_rows(const Maximum request, const Floats* packed, Index strip, Index first, Index last) {
  const Block block = request.neighbours.block;
  for (Index position = first; position < last; ++position) {
    Floats largest[kStripVectors];
    Ints unordered[kStripVectors] = {};  // all bits set are a NaN too
    DGCN_UNROLL
    for (Floats& lanes : largest) lanes = splat(-std::numeric_limits<float>::infinity());
    for (Index entry = block.offsets[position]; entry < block.offsets[position + 1]; ++entry) {
      const Floats* row = packed_strips(block, entry, packed, 1);
      DGCN_UNROLL
      for (int v = 0; v < kStripVectors; ++v) {
        largest[v] = Greatest()(row[v], largest[v]);
        unordered[v] |= row[v] != row[v];
      }
    }
    DGCN_UNROLL
    for (int v = 0; v < kStripVectors; ++v) largest[v] = (Floats)((Ints)largest[v] | unordered[v]);
    store_strip(request.out, request.neighbours.rows[position], strip, largest);
  }
}

void maximum(const Maximum& request, Pool& pool, int threads) {
  const Block& block = request.neighbours.block;
  const Scratch<float> scratch(pool, block.num_columns * kStripFloats + 1);
  Floats* packed = reinterpret_cast<Floats*>(scratch.data);
  for_planes(
      block, ceil_div(request.x.width, kStripFloats), threads_for_entries(block, request.x.width, threads),
      [&](Index strip, Index first, Index last) {
        for (Index slot = first; slot < last; ++slot) {
          load_strip(request.x, request.neighbours.columns[slot], strip, packed + slot * kStripVectors);
        }
      },
      [&](Index strip, int, Index first, Index last) { maximum_of_rows(request, packed, strip, first, last); });
}

// With two strips, a packed row's terms follow it.
template <int kStrips>
void sum_ties_of_rows(const SumTies request, const Floats* packed, Index strip, Index first, Index last) {
  const Block block = request.neighbours.block;
  for (Index position = first; position < last; ++position) {
    Floats own[kStripVectors], sums[kStripVectors] = {};
    load_strip(request.own, request.neighbours.rows[position], strip, own);
    for (Index entry = block.offsets[position]; entry < block.offsets[position + 1]; ++entry) {
      const Floats *row = packed_strips(block, entry, packed, kStrips),
                   count = splat(block.values ? block.values[entry] : 1);
      DGCN_UNROLL
      for (int v = 0; v < kStripVectors; ++v) {
        const Floats term = kStrips == 2 ? row[kStripVectors + v] * count : count;
        sums[v] += (Floats)((row[v] == own[v]) & (Ints)term);
      }
    }
    store_strip(request.out, request.neighbours.rows[position], strip, sums);
  }
}

void sum_ties(const SumTies& request, Pool& pool, int threads) {
  const Block& block = request.neighbours.block;
  const int strips = request.terms.data ? 2 : 1;
  const Scratch<float> scratch(pool, block.num_columns * strips * kStripFloats + 1);
  Floats* packed = reinterpret_cast<Floats*>(scratch.data);
  for_planes(
      block, ceil_div(request.own.width, kStripFloats), threads_for_entries(block, request.own.width, threads),
      [&](Index strip, Index first, Index last) {
        for (Index slot = first; slot < last; ++slot) {
          Floats* row = packed + slot * strips * kStripVectors;
          load_strip(request.other, request.neighbours.columns[slot], strip, row);
          if (strips == 2) load_strip(request.terms, request.neighbours.columns[slot], strip, row + kStripVectors);
        }
      },
      [&](Index strip, int, Index first, Index last) {
        (strips == 2 ? sum_ties_of_rows<2> : sum_ties_of_rows<1>)(request, packed, strip, first, last);
      });
}

}  // namespace
}  // namespace dgcn

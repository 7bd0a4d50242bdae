// A sparse block, arranged for the product.
//
// Rows and columns are sorted by key, then by falling length, and each used column gets a slot in the packed operand.
// The rows are cut into bands, and a band's entries are split by slot into tiles that fit a cache. A row's entries in
// one tile form a run. Runs are sorted by length and interleaved in groups of eight, which gives the processor eight
// independent sums and loop counts that it can predict. Entries too scattered for tiles stay as CSR.
#pragma once

#include <memory>
#include <vector>

#include "api.h"

namespace dgcn {

constexpr int kLineFloats = 16;
constexpr int kGroupRuns = 8;
constexpr Index kIndicesAhead = 12 * kGroupRuns;  // may be read past a band's last

// At a cache line per slot, these take 32 KiB and 512 KiB. Each small tile starts with a slot of zeros, for padding.
constexpr Index kSmallTileSlots = 512;
constexpr Index kLargeTileSlots = 8192;

struct Group {
  std::uint16_t rows[kGroupRuns];  // within the band; padding goes to the row after the last
  std::uint16_t length;
};

struct Tile {
  Index first_slot, groups;
};

struct Band {
  Index first_row = 0, rows = 0, entries = 0;

  std::vector<Tile> tiles;  // by ascending slot; a large one leaves out the small ones that follow it
  std::vector<Group> groups;
  std::vector<std::uint16_t> indices;  // slots, counted from the tile's first
  std::vector<float> values;

  std::vector<Index> scattered_offsets;
  std::vector<std::int32_t> scattered_columns;  // slots, if the layout is tiled
  std::vector<float> scattered_values;
};

struct Layout {
  Index entries = 0;
  std::vector<std::int32_t> row_order;
  std::vector<std::int32_t> slot_columns;  // −1 for zeros; empty if tiles would not repay the packing
  std::vector<Band> bands;

  bool tiled() const { return !slot_columns.empty(); }
};

std::unique_ptr<Layout> make_layout(const Prepare& request, int threads);
void save_layout(const LayoutBytes& request, int threads);
void load_layout(const LayoutBytes& request, int threads);

}  // namespace dgcn

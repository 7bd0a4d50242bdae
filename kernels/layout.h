// A sparse block, arranged for the product.
//
// Rows and columns are sorted by key, then by falling length. Each used column gets a slot in the packed operand.
// The rows are cut into bands, which threads take one at a time, and a band's entries are split into tiles by slot.
// A row's entries in one tile form a run. Runs are sorted by length and interleaved in groups of eight, which gives
// the processor eight independent sums and loop counts that it can predict.
#pragma once

#include <cstdlib>
#include <memory>
#include <vector>

#include "api.h"

namespace dgcn {

inline Index knob(const char* name, Index fallback) { const char* text = std::getenv(name); return text ? std::atoll(text) : fallback; }

constexpr int kLineFloats = 16;
constexpr int kGroupRuns = 8;

// A cache line per slot makes these 32 KiB and 512 KiB. Each small tile starts with a slot of zeros, for padding.
constexpr Index kSmallTileSlots = 512;
constexpr Index kLargeTileSlots = 8192;

// Short indices are stored times 8, which an addressing mode turns into a cache line's offset at no cost.
constexpr int kShortIndexFactor = 8;

// The product prefetches through this many indices past the last of a band.
constexpr Index kIndexMargin = 128;

struct Group {
  std::uint16_t rows[kGroupRuns];  // within the band; padding goes to the row after the last
  std::uint16_t length;
};

struct Tile {
  Index first_slot, groups;
  bool is_short;  // 16-bit indices from `first_slot`. The one other tile takes a band's scattered entries.
};

struct Band {
  Index first_row = 0, rows = 0;
  std::vector<Tile> tiles;
  std::vector<Group> groups;
  std::vector<std::uint16_t> short_indices;
  std::vector<std::uint32_t> long_indices;
  std::vector<float> values;
};

struct Layout {
  Index entries = 0, tallest_band = 0;
  bool weighted = false;
  bool tiled = false;  // dense enough for tiles, which then want panels one cache line wide
  std::vector<std::int32_t> row_order;
  std::vector<std::int32_t> slot_columns;  // −1 for zeros
  std::vector<Band> bands;
};

std::unique_ptr<Layout> make_layout(const Prepare& request, int threads);

}  // namespace dgcn

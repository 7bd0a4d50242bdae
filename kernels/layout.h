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

// At a cache line per slot, a small tile fits the first-level cache. Each starts with a slot of zeros, for padding.
constexpr Index kSmallTileSlots = 512;

// The product prefetches through this many indices past the last of a band.
constexpr Index kIndexMargin = 128;

struct Group {
  std::uint16_t rows[kGroupRuns];  // within the band; padding goes to the row after the last
  std::uint16_t length;
};

struct Tile {
  Index first_slot, groups;
};

struct Band {
  Index first_row = 0, rows = 0, entries = 0;
  std::vector<Tile> tiles;  // those within one large tile are together, and the large tiles ascend
  std::vector<Group> groups;
  std::vector<std::uint16_t> short_indices;  // when tiled: counted from the tile's first slot
  std::vector<std::uint32_t> long_indices;   // otherwise: slots, in a single tile
  std::vector<float> values;
};

struct Layout {
  Index entries = 0;
  Index large_tile_slots = 0;  // 0 if the block is too sparse for tiles
  Index neighbourhood = 0;     // how many slots share a key with the typical slot
  std::vector<std::int32_t> row_order;
  std::vector<std::int32_t> slot_columns;  // −1 for zeros
  std::vector<Band> bands;

  bool tiled() const { return large_tile_slots > 0; }
};

std::unique_ptr<Layout> make_layout(const Prepare& request, int threads);

}  // namespace dgcn

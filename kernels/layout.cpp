#include "layout.h"

#include <array>
#include <numeric>

#include "blocks.h"
#include "pool.h"
#include "team.h"

namespace dgcn {
namespace {

constexpr Index kBandRows = 2048, kBandEntries = 1 << 20;
constexpr Index kLeastSlotUses = 12;     // tiled entries per slot from which packing the operand pays
constexpr Index kLongestRun = 128;       // longer ones are cut, which bounds a tile's padding
constexpr Index kKeylessWindow = 16384;  // without keys, the given order is trusted down to this many neighbours

// A stable radix sort of `items` by digits(item), a 32-bit number.
template <class Digits>
void sort_by(std::vector<std::int32_t>& items, const Digits& digits) {
  constexpr int kBits = 11;
  constexpr std::uint32_t kMask = (1 << kBits) - 1;
  std::uint32_t varying = 0;
  for (std::int32_t item : items) varying |= digits(item) ^ digits(items[0]);
  std::vector<std::int32_t> sorted(items.size());
  for (int shift = 0; shift < 32; shift += kBits) {
    if ((varying >> shift & kMask) == 0) continue;
    std::array<Index, kMask + 2> places{};
    for (std::int32_t item : items) ++places[(digits(item) >> shift & kMask) + 1];
    std::partial_sum(places.begin(), places.end(), places.begin());
    for (std::int32_t item : items) sorted[places[digits(item) >> shift & kMask]++] = item;
    items.swap(sorted);
  }
}

// Rises with the length, in four steps per doubling.
std::uint32_t length_class(Index length) {
  if (length < 8) return static_cast<std::uint32_t>(length);
  const int shift = 61 - __builtin_clzll(length);
  return static_cast<std::uint32_t>(4 * shift + (length >> shift));
}

template <class Length>
void sort_for_locality(std::vector<std::int32_t>& items, const std::int32_t* keys, const Length& length) {
  sort_by(items, [&](std::int32_t item) { return 255 - length_class(length(item)); });
  sort_by(items, [&](std::int32_t item) {
    return keys ? static_cast<std::uint32_t>(keys[item]) ^ 0x80000000u
                : static_cast<std::uint32_t>(item / kKeylessWindow);
  });
}

// Fills `slot_columns` and returns each column's slot, unless the columns are used too little.
std::vector<std::uint32_t> assign_slots(const Prepare& request, int threads, Layout& layout) {
  const std::vector<Index> lengths = column_lengths(request.block, threads);
  std::vector<std::int32_t> used;
  for (Index column = 0; column < request.block.num_columns; ++column) {
    if (lengths[column] > 0) used.push_back(static_cast<std::int32_t>(column));
  }
  if (request.block.entries < kLeastSlotUses * static_cast<Index>(used.size())) return {};
  sort_for_locality(used, request.column_keys, [&](std::int32_t column) { return lengths[column]; });
  std::vector<std::uint32_t> slots;
  slots.reserve(request.block.num_columns);
  advise_huge_pages(slots.data(), request.block.num_columns * sizeof(slots[0]));
  slots.resize(request.block.num_columns);
  layout.slot_columns.reserve(used.size() + ceil_div(used.size(), kSmallTileSlots - 1));
  for (std::int32_t column : used) {
    if (layout.slot_columns.size() % kSmallTileSlots == 0) layout.slot_columns.push_back(-1);
    slots[column] = static_cast<std::uint32_t>(layout.slot_columns.size());
    layout.slot_columns.push_back(column);
  }
  return slots;
}

// The cuts do not depend on the thread count, so neither do the sums.
std::vector<Band> cut_bands(const Block& block, const std::vector<std::int32_t>& row_order) {
  const Index most_entries = std::clamp<Index>(block.entries / 32, 4096, kBandEntries);
  std::vector<Band> bands;
  for (Index position = 0; position < block.rows; ++position) {
    if (bands.empty() || bands.back().rows == kBandRows || bands.back().entries >= most_entries) {
      bands.emplace_back().first_row = position;
    }
    ++bands.back().rows;
    bands.back().entries += block.offsets[row_order[position] + 1] - block.offsets[row_order[position]];
  }
  return bands;
}

// Fills bands one after another, reusing its buffers.
class BandBuilder {
 public:
  BandBuilder(const Block& block, const Layout& layout, const std::vector<std::uint32_t>& column_slots)
      : block_(block), layout_(layout), column_slots_(column_slots) {}

  void build(Band& band) {
    read(band);
    if (!layout_.tiled()) {
      band.scattered_offsets = starts_;
      band.scattered_columns.assign(slots_.begin(), slots_.end());
      band.scattered_values = values_;
      return;
    }
    choose_tiles(band.rows);
    sort_by_tile(band.rows);
    write_scattered(band);
    runs_.clear();
    Index indices = 0;
    for (std::size_t tile = 1; tile < tiles_.size(); ++tile) indices += list_runs(tile, band.rows);
    band.groups.resize(runs_.size() / kGroupRuns);
    band.indices.resize(indices + kIndicesAhead);
    band.values.resize(block_.values ? indices : 0);
    write_tiles(band);
  }

  Index tiled_entries(const Band& band) {
    read(band);
    return choose_tiles(band.rows);
  }

 private:
  struct Run {
    Index first;
    std::uint16_t row, length;
  };

  // Copies the band's rows. `slots_` holds columns until `choose_tiles` renames them.
  void read(const Band& band) {
    const std::int32_t* rows = layout_.row_order.data() + band.first_row;
    starts_.assign(band.rows + 1, 0);
    for (Index row = 0; row < band.rows; ++row) {
      starts_[row + 1] = starts_[row] + block_.offsets[rows[row] + 1] - block_.offsets[rows[row]];
    }
    slots_.resize(starts_.back());
    values_.resize(block_.values ? starts_.back() : 0);
    for (Index row = 0; row < band.rows; ++row) {
      if (row + 4 < band.rows) __builtin_prefetch(block_.columns + block_.offsets[rows[row + 4]]);
      const Index first = block_.offsets[rows[row]], length = starts_[row + 1] - starts_[row];
      std::copy_n(block_.columns + first, length, slots_.data() + starts_[row]);
      if (block_.values) std::copy_n(block_.values + first, length, values_.data() + starts_[row]);
    }
  }

  // A small tile stands alone if its runs are long and its slots are used often. Its large tile takes it otherwise, if
  // that repays fetching. Tile 0 stands for the scattered rest. Returns how many entries are tiled.
  Index choose_tiles(Index rows) {
    constexpr Index kSmallPerLarge = kLargeTileSlots / kSmallTileSlots;
    const Index least_small = std::max(6 * rows, 4 * kSmallTileSlots), least_large = kLargeTileSlots / 8;
    const Index small_tiles = round_up(ceil_div(layout_.slot_columns.size(), kSmallTileSlots), kSmallPerLarge);
    counts_.assign(small_tiles, 0);
    tile_of_.resize(small_tiles);
    for (std::uint32_t& slot : slots_) slot = column_slots_[slot];
    for (std::uint32_t slot : slots_) ++counts_[slot / kSmallTileSlots];
    tiles_.assign(1, {0, 0});
    const auto add_tile = [&](Index small) {
      tiles_.push_back({small * kSmallTileSlots, 0});
      return static_cast<std::uint32_t>(tiles_.size() - 1);
    };
    Index tiled = 0;
    for (Index first = 0; first < small_tiles; first += kSmallPerLarge) {
      Index rest = 0;
      for (Index small = first; small < first + kSmallPerLarge; ++small) {
        rest += counts_[small] < least_small ? counts_[small] : 0;
      }
      const std::uint32_t large = rest < least_large ? 0 : add_tile(first);
      for (Index small = first; small < first + kSmallPerLarge; ++small) {
        tile_of_[small] = counts_[small] < least_small ? large : add_tile(small);
        tiled += tile_of_[small] ? counts_[small] : 0;
      }
    }
    return tiled;
  }

  // Afterwards starts_[tile * rows + row] is where a row's entries in a tile begin.
  void sort_by_tile(Index rows) {
    const Index tiles = tiles_.size();
    places_.assign(tiles * rows, 0);
    for (Index row = 0; row < rows; ++row) {
      Index* counts = places_.data() + row * tiles;
      for (Index entry = starts_[row], last = starts_[row + 1]; entry < last; ++entry) {
        ++counts[tile_of_[slots_[entry] / kSmallTileSlots]];
      }
    }
    sorted_starts_.assign(tiles * rows + 1, 0);
    for (Index tile = 0, run = 0; tile < tiles; ++tile) {
      for (Index row = 0; row < rows; ++row, ++run) {
        sorted_starts_[run + 1] = sorted_starts_[run] + places_[row * tiles + tile];
        places_[row * tiles + tile] = sorted_starts_[run];
      }
    }
    sorted_slots_.resize(slots_.size());
    sorted_values_.resize(values_.size());
    const bool weighted = block_.values;
    for (Index row = 0; row < rows; ++row) {
      Index* places = places_.data() + row * tiles;
      for (Index entry = starts_[row], last = starts_[row + 1]; entry < last; ++entry) {
        const Index place = places[tile_of_[slots_[entry] / kSmallTileSlots]]++;
        sorted_slots_[place] = slots_[entry];
        if (weighted) sorted_values_[place] = values_[entry];
      }
    }
    starts_.swap(sorted_starts_);
    slots_.swap(sorted_slots_);
    values_.swap(sorted_values_);
  }

  // Appends the tile's runs, longest first and in whole groups. Returns how many indices they take with padding.
  Index list_runs(Index tile, Index rows) {
    const Index* starts = starts_.data() + tile * rows;
    const auto each_run = [&](const auto& visit) {
      for (Index row = 0; row < rows; ++row) {
        for (Index first = starts[row]; first < starts[row + 1]; first += kLongestRun) {
          const Index length = std::min(kLongestRun, starts[row + 1] - first);
          visit(Run{first, static_cast<std::uint16_t>(row), static_cast<std::uint16_t>(length)});
        }
      }
    };
    std::array<Index, kLongestRun + 1> places{};
    each_run([&](const Run& run) { ++places[kLongestRun - run.length + 1]; });
    std::partial_sum(places.begin(), places.end(), places.begin());
    const Index known = runs_.size(), groups = ceil_div(places.back(), kGroupRuns);
    runs_.resize(known + groups * kGroupRuns, Run{0, static_cast<std::uint16_t>(rows), 0});
    each_run([&](const Run& run) { runs_[known + places[kLongestRun - run.length]++] = run; });
    tiles_[tile].groups = groups;
    Index indices = 0;
    for (Index group = 0; group < groups; ++group) indices += runs_[known + group * kGroupRuns].length * kGroupRuns;
    return indices;
  }

  template <class Element, class Source>
  static Element* interleave(const Run* runs, Element* target, const Source& source) {
    for (int lane = 0; lane < kGroupRuns; ++lane) {
      const Run run = runs[lane];
      for (Index step = 0; step < run.length; ++step) {
        target[step * kGroupRuns + lane] = static_cast<Element>(source(run.first + step));
      }
    }
    return target + runs[0].length * kGroupRuns;
  }

  void write_scattered(Band& band) const {
    const Index count = starts_[band.rows];
    band.scattered_offsets.assign(starts_.begin(), starts_.begin() + band.rows + 1);
    band.scattered_columns.assign(slots_.begin(), slots_.begin() + count);
    if (block_.values) band.scattered_values.assign(values_.begin(), values_.begin() + count);
  }

  void write_tiles(Band& band) const {
    std::uint16_t* indices = band.indices.data();
    const Run* runs = runs_.data();
    Group* group = band.groups.data();
    float* values = band.values.data();
    for (const Tile tile : tiles_) {
      if (tile.groups > 0) band.tiles.push_back(tile);
      for (Index count = 0; count < tile.groups; ++count, ++group, runs += kGroupRuns) {
        group->length = runs[0].length;
        for (int lane = 0; lane < kGroupRuns; ++lane) group->rows[lane] = runs[lane].row;
        indices = interleave(runs, indices, [&](Index entry) { return slots_[entry] - tile.first_slot; });
        if (block_.values) values = interleave(runs, values, [&](Index entry) { return values_[entry]; });
      }
    }
  }

  const Block block_;
  const Layout& layout_;
  const std::vector<std::uint32_t>& column_slots_;
  std::vector<Index> starts_, sorted_starts_, places_, counts_;
  std::vector<std::uint32_t> slots_, sorted_slots_, tile_of_;
  std::vector<float> values_, sorted_values_;
  std::vector<Tile> tiles_;
  std::vector<Run> runs_;
};

// Judged from a sample of the bands.
bool tiles_pay(const Layout& layout, BandBuilder builder) {
  double tiled = 0, sampled = 0;
  for (std::size_t band = 0; band < layout.bands.size(); band += (layout.bands.size() / 16) | 1) {
    tiled += builder.tiled_entries(layout.bands[band]);
    sampled += layout.bands[band].entries;
  }
  return tiled * layout.entries > sampled * kLeastSlotUses * layout.slot_columns.size();
}

}  // namespace

std::unique_ptr<Layout> make_layout(const Prepare& request, int threads) {
  const Block& block = request.block;
  auto layout = std::make_unique<Layout>();
  layout->entries = block.entries;
  const std::vector<std::uint32_t> slots = assign_slots(request, threads, *layout);
  layout->row_order.resize(block.rows);
  std::iota(layout->row_order.begin(), layout->row_order.end(), 0);
  const auto row_length = [&](std::int32_t row) { return block.offsets[row + 1] - block.offsets[row]; };
  sort_for_locality(layout->row_order, request.row_keys, row_length);

  layout->bands = cut_bands(block, layout->row_order);
  if (layout->tiled() && !tiles_pay(*layout, BandBuilder(block, *layout, slots))) {
    layout->slot_columns = std::vector<std::int32_t>();
  }
  in_team(threads_for(10 * block.entries, threads), [&](Worker& worker) {
    BandBuilder builder(block, *layout, slots);
    worker.share(layout->bands.size(), [&](Index band) { builder.build(layout->bands[band]); });
  });
  return layout;
}

}  // namespace dgcn

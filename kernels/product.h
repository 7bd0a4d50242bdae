// The sparse product on a layout.
//
// The operand is taken a panel of columns at a time, and packed in slot order with its scale. Each cache line of the
// panel's width is a plane with a pass of its own over the tiles, so that the caches hold as many slots as they can.
#pragma once

#include "csr_product.h"
#include "runs.h"
#include "scattered.h"

namespace dgcn {
namespace {

// Rows that are read from memory at random come much faster in long pieces.
constexpr Index kMostPanelFloats = 128;

struct Panel {
  Index column, width;
  bool is_narrow = false;

  // How many of its planes share the packed lines at `offset`.
  Index planes_at(Index offset) const { return is_narrow && offset + kLineFloats < width ? 2 : 1; }
};

inline void pack_slots(
    const MultiplyLayout& request, const Panel panel, const Planes packed, Origin* origins, Index first, Index last) {
  constexpr Index kAhead = 24;
  const std::int32_t* columns = request.layout->slot_columns.data();
  const Activations x = request.operands.x;
  const float* scales = request.operands.column_scale;
  const Index floats = round_up(panel.width, kLineFloats);
  const bool streams = packed.items * floats > kCachedFloats;
  for (Index slot = first; slot < last; ++slot) {
    if (const Index ahead = slot + kAhead; ahead < last && columns[ahead] >= 0) {
      prefetch_row(x, columns[ahead], panel.column, panel.width);
      if (scales) prefetch(scales + columns[ahead]);
    }
    const Index column = columns[slot], width = column < 0 ? 0 : panel.width;
    const float scale = scales && column >= 0 ? scales[column] : 1.0f;
    if (origins) origins[slot] = {columns[slot], scale};
    const auto scaled = [&](Index offset) DGCN_INLINED {
      return offset < width ? read(x, column, panel.column + offset, lanes_within(width - offset)) * scale : Floats{};
    };
    for (Index line = 0; line < floats; line += panel.planes_at(line) * kLineFloats) {
      DGCN_UNROLL
      for (Index offset = line; offset < line + kLineFloats; offset += kLanes) {
        Floats value = scaled(offset);
        if (panel.planes_at(line) == 2) value = paired(value, scaled(offset + kLineFloats));
        float* target = packed.at(slot, line) + (offset - line);
        streams ? stream(target, value) : store(target, value);
      }
    }
  }
  if (streams) end_streams();
}

// Consecutive bands that one thread sums together. Each band's sums have one more row, for padding.
struct Stripe {
  const Band *first, *last;

  Index place(const Band* band) const { return band->first_row - first->first_row + (band - first); }
  Index places() const { return place(last - 1) + last[-1].rows + 1; }
};

// Tall stripes fetch each tile less often. They shrink towards the end, so that the threads finish together.
inline std::vector<Stripe> cut_stripes(const Layout& layout, int threads) {
  constexpr Index kMostRows = 32768;
  std::vector<Stripe> stripes;
  Index entries_left = layout.entries;
  for (const Band *band = layout.bands.data(), *end = band + layout.bands.size(); band < end;) {
    const Band* first = band;
    const Index share = std::max(entries_left, layout.entries / 4) / (2 * threads - 1);
    Index entries = 0;
    do {
      entries += band->entries;
    } while (++band < end && entries < share && band->first_row - first->first_row < kMostRows);
    entries_left -= entries;
    stripes.push_back({first, band});
  }
  return stripes;
}

// The first slots of the large tiles that a stripe uses, ascending.
inline std::vector<Index> large_tiles_of(const Stripe stripe) {
  std::vector<Index> firsts;
  for (const Band* band = stripe.first; band < stripe.last; ++band) {
    for (const Tile& tile : band->tiles) firsts.push_back(tile.first_slot / kLargeTileSlots * kLargeTileSlots);
  }
  std::sort(firsts.begin(), firsts.end());
  firsts.erase(std::unique(firsts.begin(), firsts.end()), firsts.end());
  return firsts;
}

// Every band takes its entries in one large tile, while the next is fetched, before any band goes on.
inline void sum_plane(
    const Stripe stripe, const std::vector<Index>& firsts, const float* packed, Index slots, const Planes sums,
    Index planes) {
  std::vector<Cursor> cursors(stripe.last - stripe.first);
  for (Index plane = 0; plane < planes; ++plane) {
    std::fill_n(sums.at(0, plane * kLineFloats), stripe.places() * kLineFloats, 0.0f);
  }
  const Index steps = std::max<Index>(stripe.places() / (2 * kGroupRuns), kLargeTileSlots / 16);
  for (std::size_t large = 0; large < firsts.size(); ++large) {
    const Index next = large + 1 < firsts.size() ? firsts[large + 1] : slots;
    Lookahead lookahead(packed + next * kLineFloats, std::min(kLargeTileSlots, slots - next) * kLineBytes, steps);
    for (const Band* band = stripe.first; band < stripe.last; ++band) {
      Cursor& cursor = cursors[band - stripe.first];
      const auto add = band->values.empty() ? (planes == 2 ? add_tile<false, true> : add_tile<false, false>)
                                            : (planes == 2 ? add_tile<true, true> : add_tile<true, false>);
      while (cursor.tile < band->tiles.size() && band->tiles[cursor.tile].first_slot < next) {
        const float* tile = packed + band->tiles[cursor.tile].first_slot * kLineFloats;
        add(*band, cursor, tile, sums.at(stripe.place(band), 0), sums.items * kLineFloats, lookahead);
      }
    }
  }
}

// Adds the band's scattered entries to its sums, and writes the result.
inline void finish_band(
    const MultiplyLayout& request, const Finisher& finisher, const Band& band, const Terms& scattered,
    const Panel panel, const Planes sums) {
  const std::int32_t* result_rows = request.layout->row_order.data() + band.first_row;
  multiply_csr(request.operands, finisher, {scattered, 0, band.rows, panel.column, result_rows, sums}, panel.width);
}

inline void multiply_tiled(const MultiplyLayout& request, const Finisher& finisher, Pool& pool, int threads) {
  const Index width = request.operands.out.width, slots = request.layout->slot_columns.size();
  const Index panel_floats = round_up(ceil_div(width, ceil_div(width, kMostPanelFloats)), kLineFloats);
  const std::vector<Stripe> stripes = cut_stripes(*request.layout, threads);
  Index places = 0;
  for (const Stripe& stripe : stripes) places = std::max(places, stripe.places());
  const Scratch<float> packing(pool, slots * panel_floats), summing(pool, threads * places * panel_floats);
  const Planes packed{packing.data, slots};
  const bool one_plane = panel_floats == kLineFloats;
  const Activations first_plane{reinterpret_cast<char*>(packing.data), slots, kLineFloats, kLineFloats, 4};
  const Scratch<Origin> listing(pool, one_plane ? 0 : slots);

  in_team(threads, [&](Worker& worker) {
    const Planes sums{summing.data + worker.number * places * panel_floats, places};
    Unpacker unpacker(listing.data);
    for (Index column = 0; column < width; column += panel_floats) {
      const Panel panel{column, std::min(panel_floats, width - column), request.operands.x.is_narrow()};
      Origin* origins = one_plane || column > 0 ? nullptr : listing.data;
      worker.share_ranges(
          slots, 2048, [&](Index first, Index last) { pack_slots(request, panel, packed, origins, first, last); });
      worker.share(stripes.size(), [&](Index index) {
        const Stripe stripe = stripes[index];
        const std::vector<Index> firsts = large_tiles_of(stripe);
        for (Index offset = 0; offset < panel.width; offset += panel.planes_at(offset) * kLineFloats) {
          sum_plane(stripe, firsts, packed.at(0, offset), slots, {sums.at(0, offset), places}, panel.planes_at(offset));
        }
        for (const Band* band = stripe.first; band < stripe.last; ++band) {
          const Block block = scattered_block(*band);
          const Terms terms = one_plane
                                  ? Terms{block, first_plane, nullptr}
                                  : Terms{unpacker.unpack(block), from_column(request.operands.x, column), nullptr};
          finish_band(request, finisher, *band, terms, panel, {sums.at(stripe.place(band), 0), places});
        }
      });
    }
  });
}

void multiply(const MultiplyLayout& request, Pool& pool, int threads) {
  const Layout& layout = *request.layout;
  const Activations& out = request.operands.out;
  if (out.width == 0 || out.rows == 0) return;
  threads = threads_for((2 * layout.entries + 8 * out.rows) * ceil_div(out.width, kLineFloats), threads);
  const Finisher finisher(request.operands.epilogue, out, !request.operands.accumulate);
  if (layout.tiled()) return multiply_tiled(request, finisher, pool, threads);
  // Neighbouring bands use the same rows of the operand, so they all take one panel before the next.
  const Index bands = layout.bands.size();
  for_tasks(threads, bands * ceil_div(out.width, kMostPanelFloats), [&](Index task) {
    const Index column = task / bands * kMostPanelFloats;
    const Band& band = layout.bands[task % bands];
    const Terms terms{scattered_block(band), from_column(request.operands.x, column), request.operands.column_scale};
    finish_band(request, finisher, band, terms, {column, std::min(kMostPanelFloats, out.width - column)}, {});
  });
}

}  // namespace
}  // namespace dgcn

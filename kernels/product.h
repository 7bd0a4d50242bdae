// The sparse product on a layout. The operand is taken a panel of columns at a time, and packed in slot order.
//
// Without tiles, a slot's cache lines lie together and one pass sums them all. With tiles, each line of the panel is a
// plane of its own with its own pass, so that the caches hold as many slots as they can.
#pragma once

#include "epilogue.h"
#include "runs.h"

namespace dgcn {
namespace {

constexpr int kMostPanelLines = 4;
constexpr Index kRowsAhead = 12;

struct Panel {
  Index column, width;
};

// A panel's floats for a list of slots or rows.
struct Planes {
  float* data;
  Index item_stride, line_stride;

  Planes(float* data, Index items, Index lines, bool apart)
      : data(data), item_stride(apart ? kLineFloats : lines * kLineFloats),
        line_stride(apart ? items * kLineFloats : kLineFloats) {}

  DGCN_INLINE float* at(Index item, Index offset) const {
    return data + item * item_stride + offset / kLineFloats * line_stride + offset % kLineFloats;
  }
};

template <int kLines>
void pack_slots(const MultiplyLayout& request, const Panel panel, const Planes packed, Index first, Index last, bool streams) {
  const std::int32_t* columns = request.layout->slot_columns.data();
  const Matrix x = request.operands.x;
  const float* scales = request.operands.column_scale;
  for (Index slot = first; slot < last; ++slot) {
    if (const Index ahead = slot + 2 * kRowsAhead; ahead < last && columns[ahead] >= 0) {
      prefetch_floats(x.row(columns[ahead]) + panel.column, panel.width);
      if (scales) prefetch(scales + columns[ahead]);
    }
    const Index column = columns[slot], width = column < 0 ? 0 : panel.width;
    const float* source = x.row(std::max<Index>(column, 0)) + panel.column;
    const float scale = scales && column >= 0 ? scales[column] : 1.0f;
    DGCN_UNROLL
    for (int offset = 0; offset < kLines * kLineFloats; offset += kLanes) {
      const Floats value = offset < width ? load_first(source + offset, lanes_within(width - offset)) * scale : Floats{};
      streams ? stream(packed.at(slot, offset), value) : store(packed.at(slot, offset), value);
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

// With tiles, a stripe is as tall as the threads allow, since it reads the whole operand once.
inline std::vector<Stripe> cut_stripes(const Layout& layout, int threads) {
  const Index kMostRows = knob("K_STRIPE", 32768);
  std::vector<Stripe> stripes;
  Index entries_left = layout.entries;
  for (const Band *band = layout.bands.data(), *end = band + layout.bands.size(); band < end;) {
    const Band* first = band;
    // They shrink towards the end, so that the threads finish together.
    const Index share = layout.tiled() ? std::max(entries_left, layout.entries / 4) / (2 * threads - 1) : 0;
    Index entries = 0;
    do {
      entries += band->entries;
    } while (++band < end && entries < share && band->first_row - first->first_row < kMostRows);
    entries_left -= entries;
    stripes.push_back({first, band});
  }
  return stripes;
}

// Every band takes its entries in one large tile, while the next is fetched, before any band goes on.
inline void sum_plane(const Layout& layout, const Stripe stripe, const float* packed, float* sums) {
  std::vector<Cursor> cursors(stripe.last - stripe.first);
  std::fill_n(sums, stripe.places() * kLineFloats, 0.0f);
  const Index slots = layout.slot_columns.size(), tile_slots = layout.large_tile_slots;
  const Index groups = std::max<Index>(stripe.places() / (2 * kGroupRuns), tile_slots / 16);
  for (Index first_slot = 0; first_slot < slots; first_slot += tile_slots) {
    const Index end_slot = std::min(slots, first_slot + tile_slots);
    Lookahead lookahead(packed + end_slot * kLineFloats, std::min(tile_slots, slots - end_slot) * kLineFloats, groups);
    for (const Band* band = stripe.first; band < stripe.last; ++band) {
      Cursor& cursor = cursors[band - stripe.first];
      float* band_sums = sums + stripe.place(band) * kLineFloats;
      while (cursor.tile < band->tiles.size() && band->tiles[cursor.tile].first_slot < end_slot) {
        add_tile<1, 0>(*band, band->short_indices, cursor, packed, band_sums, lookahead);
      }
    }
  }
}

template <int kLines>
void sum_stripe(const Layout& layout, const Stripe stripe, const Planes& packed, const Planes& sums) {
  if (layout.tiled()) {
    for (int offset = 0; offset < kLines * kLineFloats; offset += kLineFloats) {
      sum_plane(layout, stripe, packed.at(0, offset), sums.at(0, offset));
    }
    return;
  }
  const Band& band = *stripe.first;
  std::fill_n(sums.data, stripe.places() * kLines * kLineFloats, 0.0f);
  if (band.tiles.empty()) return;
  Cursor cursor;
  Lookahead nothing;
  constexpr Index kCachedLines = 16384;
  if (static_cast<Index>(layout.slot_columns.size()) * kLines <= kCachedLines) {
    add_tile<kLines, 0>(band, band.long_indices, cursor, packed.data, sums.data, nothing);
  } else {
    add_tile<kLines, 64>(band, band.long_indices, cursor, packed.data, sums.data, nothing);
  }
}

template <int kVectors>
void finish_rows(
    const Multiply operands, const Finisher finisher, const std::int32_t* rows, Index count, const Panel panel,
    const Planes sums, Index first_place) {
  for (Index position = -2 * kRowsAhead; position < count; ++position) {
    if (position + 2 * kRowsAhead < count) {
      const Index row = rows[position + 2 * kRowsAhead];
      if (operands.row_scale) prefetch(operands.row_scale + row);
      if (operands.diagonal) prefetch(operands.diagonal + row);
      if (operands.diagonal_rows) prefetch(operands.diagonal_rows + row);
    }
    if (position + kRowsAhead >= 0 && position + kRowsAhead < count) {
      const Index row = rows[position + kRowsAhead], own = own_row(operands, row);
      if (own >= 0) prefetch_floats(operands.x.row(own) + panel.column, panel.width);
      finisher.anticipate(row, panel.column, panel.width);
    }
    if (position < 0) continue;
    Floats values[kVectors];
    DGCN_UNROLL
    for (int v = 0; v < kVectors; ++v) values[v] = load(sums.at(first_place + position, v * kLanes));
    finish_sums(operands, finisher, values, rows[position], panel.column);
  }
}

inline void finish_stripe(
    const MultiplyLayout& request, const Finisher& finisher, const Stripe stripe, const Panel panel, Planes sums) {
  constexpr int kMostVectors = 4;
  for (const Band* band = stripe.first; band < stripe.last; ++band) {
    const std::int32_t* rows = request.layout->row_order.data() + band->first_row;
    for (Index offset = 0; offset < panel.width; offset += kMostVectors * kLanes) {
      const Panel part{panel.column + offset, std::min<Index>(panel.width - offset, kMostVectors * kLanes)};
      Planes part_sums = sums;
      part_sums.data = sums.at(0, offset);
      with_constant<kMostVectors>(ceil_div(part.width, kLanes), [&](auto vectors) {
        finish_rows<decltype(vectors)::value>(
            request.operands, finisher, rows, band->rows, part, part_sums, stripe.place(band));
      });
    }
  }
  finisher.flush();
}

// Panels are narrowed where that keeps a neighbourhood of slots in the last-level cache.
inline Index panel_lines(const Layout& layout, Index lines) {
  const bool narrow = !layout.tiled() && lines > 3 && layout.neighbourhood > 16384 && layout.neighbourhood < 262144;
  return ceil_div(lines, ceil_div(lines, knob("K_LINES", narrow ? 2 : kMostPanelLines)));
}

void multiply(const MultiplyLayout& request, Pool& pool, int threads) {
  const Layout& layout = *request.layout;
  const Matrix& out = request.operands.out;
  if (out.width == 0 || out.rows == 0) return;
  const Index slots = layout.slot_columns.size(), lines = panel_lines(layout, ceil_div(out.width, kLineFloats));
  const Index panel_floats = lines * kLineFloats;
  threads = threads_for((2 * layout.entries + 8 * (slots + out.rows)) * lines, threads);
  const std::vector<Stripe> stripes = cut_stripes(layout, threads);
  Index places = 0;
  for (const Stripe& stripe : stripes) places = std::max(places, stripe.places());
  const Scratch<float> packing(pool, slots * panel_floats), summing(pool, threads * places * panel_floats);
  const Finisher finisher(request.operands.epilogue, out, !request.operands.accumulate);
  const bool streams = slots * panel_floats > knob("K_PSTREAM", 4 << 20);
  const Index skip = knob("K_SKIP", 0);

  in_team(threads, [&](Worker& worker) {
    for (Index column = 0; column < out.width; column += panel_floats) {
      const Panel panel{column, std::min(panel_floats, out.width - column)};
      with_constant<kMostPanelLines>(ceil_div(panel.width, kLineFloats), [&](auto constant) {
        constexpr int kLines = decltype(constant)::value;
        const Planes packed(packing.data, slots, kLines, layout.tiled());
        const Planes sums(summing.data + worker.number * places * panel_floats, places, kLines, layout.tiled());
        worker.share_ranges(slots, 2 * kSmallTileSlots, [&](Index first, Index last) {
          if (!(skip & 1)) pack_slots<kLines>(request, panel, packed, first, last, streams);
        });
        worker.share(stripes.size(), [&](Index stripe) {
          if (!(skip & 2)) sum_stripe<kLines>(layout, stripes[stripe], packed, sums);
          if (!(skip & 4)) finish_stripe(request, finisher, stripes[stripe], panel, sums);
        });
      });
    }
  });
}

}  // namespace
}  // namespace dgcn

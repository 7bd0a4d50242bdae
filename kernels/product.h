// The sparse product. The operand is taken a panel of columns at a time, and packed in slot order with its scale.
#pragma once

#include "epilogue.h"
#include "layout.h"
#include "vector.h"

namespace dgcn {
namespace {

constexpr int kMostPanelLines = 4;
constexpr Index kRowsAhead = 12;

struct Panel {
  Index column, width;
  float* packed;  // whole cache lines per slot

  Index lines() const { return ceil_div(width, kLineFloats); }
};

template <int kLines>
void pack_slots(const Multiply& request, const Panel panel, Index first, Index last, bool streams) {
  const std::int32_t* columns = request.layout->slot_columns.data();
  const Matrix x = request.x;
  const float* scales = request.column_scale;
  for (Index slot = first; slot < last; ++slot) {
    if (const Index ahead = slot + 2 * kRowsAhead; ahead < last && columns[ahead] >= 0) {
      prefetch_floats(x.row(columns[ahead]) + panel.column, panel.width);
      if (scales) prefetch(scales + columns[ahead]);
    }
    const Index column = columns[slot];
    float* target = panel.packed + slot * kLines * kLineFloats;
    if (column < 0) {
      std::fill_n(target, kLines * kLineFloats, 0.0f);
      continue;
    }
    const float* source = x.row(column) + panel.column;
    const float scale = scales ? scales[column] : 1.0f;
    DGCN_UNROLL
    for (int offset = 0; offset < kLines * kLineFloats; offset += kLanes) {
      const Floats value = load_first(source + offset, lanes_within(std::max<Index>(panel.width - offset, 0))) * scale;
      streams ? stream(target + offset, value) : store(target + offset, value);
    }
  }
  if (streams) end_streams();
}

// How many of a group's runs are summed at once, within the registers.
constexpr int runs_per_pass(int vectors) {
  int runs = kGroupRuns;
  while (runs > 1 && runs * vectors > kSumRegisters) runs /= 2;
  return runs;
}

// Where a band's streams stand.
struct Cursor {
  const Group* group;
  const float* values;
};

// Adds a tile's runs to the band's sums, and returns the end of its indices.
template <int kLines, bool kWeighted, int kAhead, class Slot>
__attribute__((noinline)) const Slot* add_tile(
    const float* packed, const Slot* indices, Index groups, Cursor& cursor, float* sums) {
  constexpr int kVectors = kLines * kLineVectors, kRuns = runs_per_pass(kVectors), kFloats = kLines * kLineFloats;
  constexpr bool kShort = sizeof(Slot) == 2;
  constexpr Index kFloatsPerIndex = kShort ? kFloats / kShortIndexFactor : kFloats;
  const Group* group = cursor.group;
  const float* values = cursor.values;
  for (const Group* end = group + groups; group < end; ++group) {
    const Index count = Index{group->length} * kGroupRuns;
    for (int first_run = 0; first_run < kGroupRuns; first_run += kRuns) {
      Floats totals[kRuns][kVectors] = {};
      Index entry = first_run;
      do {
        prefetch(indices + entry + 1024 / sizeof(Slot));
        if constexpr (kWeighted) prefetch(values + entry + 512);
        DGCN_UNROLL
        for (int run = 0; run < kRuns; ++run) {
          if constexpr (kAhead > 0) {
            const float* later = packed + indices[entry + run + kAhead] * kFloatsPerIndex;
            DGCN_UNROLL
            for (int line = 0; line < kLines; ++line) prefetch(later + line * kLineFloats);
          }
          const float* source = packed + indices[entry + run] * kFloatsPerIndex;
          DGCN_UNROLL
          for (int v = 0; v < kVectors; ++v) {
            if constexpr (kWeighted) {
              totals[run][v] = multiply_add(splat(values[entry + run]), load(source + v * kLanes), totals[run][v]);
            } else {
              totals[run][v] += load(source + v * kLanes);
            }
          }
        }
      } while ((entry += kGroupRuns) < count);
      DGCN_UNROLL
      for (int run = 0; run < kRuns; ++run) {
        float* target = sums + Index{group->rows[first_run + run]} * kFloats;
        DGCN_UNROLL
        for (int v = 0; v < kVectors; ++v) store(target + v * kLanes, load(target + v * kLanes) + totals[run][v]);
      }
    }
    indices += count;
    if constexpr (kWeighted) values += count;
  }
  cursor = {group, values};
  return indices;
}

template <int kLines, bool kWeighted>
void sum_band(const Band& band, const float* packed, float* sums, Index ahead) {
  std::fill_n(sums, (band.rows + 1) * kLines * kLineFloats, 0.0f);
  Cursor cursor{band.groups.data(), band.values.data()};
  const std::uint16_t* short_indices = band.short_indices.data();
  for (const Tile& tile : band.tiles) {
    if (!tile.is_short) {
      const std::uint32_t* indices = band.long_indices.data();
      if (ahead == 0) add_tile<kLines, kWeighted, 0>(packed, indices, tile.groups, cursor, sums);
      if (ahead == 32) add_tile<kLines, kWeighted, 32>(packed, indices, tile.groups, cursor, sums);
      if (ahead == 64) add_tile<kLines, kWeighted, 64>(packed, indices, tile.groups, cursor, sums);
      if (ahead == 128) add_tile<kLines, kWeighted, 128>(packed, indices, tile.groups, cursor, sums);
    } else {
      const float* first = packed + tile.first_slot * kLines * kLineFloats;
      short_indices = add_tile<kLines, kWeighted, 0>(first, short_indices, tile.groups, cursor, sums);
    }
  }
}

// The operand's row for a result row's diagonal term, or −1.
DGCN_INLINE Index own_row(const Multiply& request, Index row) {
  if (!request.diagonal) return -1;
  return request.diagonal_rows ? request.diagonal_rows[row] : row;
}

template <int kLines>
void finish_band(const Multiply request, const Finisher finisher, const Band& band, Panel panel, const float* sums) {
  const std::int32_t* rows = request.layout->row_order.data() + band.first_row;
  for (Index position = -2 * kRowsAhead; position < band.rows; ++position) {
    if (position + 2 * kRowsAhead < band.rows) {
      const Index row = rows[position + 2 * kRowsAhead];
      if (request.row_scale) prefetch(request.row_scale + row);
      if (request.diagonal) prefetch(request.diagonal + row);
      if (request.diagonal_rows) prefetch(request.diagonal_rows + row);
    }
    if (position + kRowsAhead >= 0 && position + kRowsAhead < band.rows) {
      const Index row = rows[position + kRowsAhead], own = own_row(request, row);
      if (own >= request.x.rows) throw kBadIndex;
      if (own >= 0) prefetch_floats(request.x.row(own) + panel.column, panel.width);
      finisher.anticipate(row, panel.column, panel.width);
    }
    if (position < 0) continue;

    const Index row = rows[position], own = own_row(request, row);
    const float scale = request.row_scale ? request.row_scale[row] : 1.0f;
    for (Index offset = 0; offset < panel.width; offset += kLanes) {
      const Index column = panel.column + offset;
      const int lanes = lanes_within(panel.width - offset);
      Floats value[1] = {load(sums + position * kLines * kLineFloats + offset) * scale};
      if (request.accumulate) value[0] += load_first(request.out.row(row) + column, lanes);
      if (own >= 0) {
        value[0] = multiply_add(splat(request.diagonal[row]), load_first(request.x.row(own) + column, lanes), value[0]);
      }
      finisher.write(value, row, column);
    }
  }
  finisher.flush();
}

void multiply(const Multiply& request, Pool& pool, int threads) {
  const Layout& layout = *request.layout;
  const Index width = request.out.width, slots = layout.slot_columns.size();
  if (width == 0 || layout.bands.empty()) return;
  const Index lines = ceil_div(width, kLineFloats);
  const Index panels = ceil_div(lines, knob("K_LINES", layout.tiled ? 1 : kMostPanelLines));
  const Index panel_floats = ceil_div(lines, panels) * kLineFloats;
  const Index band_floats = (layout.tallest_band + 1) * panel_floats;
  threads = threads_for((2 * layout.entries + 8 * (slots + request.out.rows)) * lines / panels, threads);
  const Scratch<float> packed(pool, slots * panel_floats), sums(pool, threads * band_floats);
  const Finisher finisher(request.epilogue, request.out, !request.accumulate);
  const bool streams = slots * panel_floats > knob("K_PSTREAM", 8 << 20);
  const Index ahead = knob("K_AHEAD", 0), skip = knob("K_SKIP", 0);

  in_team(threads, [&](Worker& worker) {
    float* own_sums = sums.data + worker.number * band_floats;
    for (Index column = 0; column < width; column += panel_floats) {
      const Panel panel{column, std::min(panel_floats, width - column), packed.data};
      with_constant<kMostPanelLines>(panel.lines(), [&](auto constant) {
        constexpr int kLines = decltype(constant)::value;
        worker.share_ranges(slots, 2 * kSmallTileSlots, [&](Index first, Index last) {
          if (!(skip & 1)) pack_slots<kLines>(request, panel, first, last, streams);
        });
        worker.share(layout.bands.size(), [&](Index index) {
          const Band& band = layout.bands[index];
          if (!(skip & 2)) (layout.weighted ? sum_band<kLines, true> : sum_band<kLines, false>)(band, panel.packed, own_sums, ahead);
          if (!(skip & 4)) finish_band<kLines>(request, finisher, band, panel, own_sums);
        });
      });
    }
  });
}

}  // namespace
}  // namespace dgcn

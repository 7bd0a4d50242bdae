#include "blocks.h"

#include <numeric>

#include "pool.h"
#include "team.h"

namespace dgcn {
namespace {

struct Span {
  Index first, last;
};

Span entries_of(const Block& block, const Index* rows, Index position) {
  const Index row = rows ? rows[position] : position;
  if (row < 0 || row >= block.rows) throw kBadIndex;
  const Span span{block.offsets[row], block.offsets[row + 1]};
  if (span.first < 0 || span.first > span.last || span.last > block.entries) throw kBadBlock;
  return span;
}

Index column_at(const Block& block, Index entry) {
  const Index column = block.columns[entry];
  if (column < 0 || column >= block.num_columns) throw kBadBlock;
  return column;
}

Index cycles_per_row(const Block& block) { return 10 + 3 * block.entries / std::max<Index>(block.rows, 1); }

// Ranges of rows with about equally many entries, and how often each range uses each column.
struct Census {
  std::vector<Index> cuts;
  std::vector<std::vector<Index>> counts;

  Census(const Block& block, int threads) {
    const Index* offsets = block.offsets;
    const bool spans_entries = offsets[0] == 0 && offsets[block.rows] == block.entries;
    if (!spans_entries || !std::is_sorted(offsets, offsets + block.rows + 1)) throw kBadBlock;
    // The counters must stay small beside the block.
    const Index affordable = block.entries / (8 * block.num_columns + 1);
    const Index parts = std::clamp<Index>(affordable, 1, threads_for(block.entries, threads));
    for (Index part = 0; part < parts; ++part) {
      cuts.push_back(std::lower_bound(offsets, offsets + block.rows, block.entries / parts * part) - offsets);
    }
    cuts.push_back(block.rows);
    counts.resize(parts);
    for_tasks(threads, parts, [&](Index part) {
      const Block local = block;
      counts[part].reserve(local.num_columns);
      advise_huge_pages(counts[part].data(), local.num_columns * sizeof(Index));
      counts[part].resize(local.num_columns);
      Index* count = counts[part].data();
      const Index last = offsets[cuts[part + 1]];
      for (Index entry = offsets[cuts[part]]; entry < last; ++entry) ++count[column_at(local, entry)];
    });
  }
};

void count_selected(const Select& request, Index first, Index last) {
  const Block block = request.block;
  const std::int32_t* map = request.column_map;
  for (Index row = first; row < last; ++row) {
    const Span span = entries_of(block, request.rows, row);
    Index kept = map ? 0 : span.last - span.first;
    if (map) {
      for (Index entry = span.first; entry < span.last; ++entry) kept += map[column_at(block, entry)] >= 0;
    }
    request.offsets[row + 1] = kept;
  }
}

void copy_selected(const Select& request, Index first, Index last) {
  const Block block = request.block;
  const std::int32_t* map = request.column_map;
  std::int32_t* columns = request.columns;
  float* values = request.values;
  for (Index row = first; row < last; ++row) {
    Index entry = entries_of(block, request.rows, row).first;
    // A dropped entry is written too, and then overwritten: a branch here would be mispredicted half the time.
    for (Index place = request.offsets[row], end = request.offsets[row + 1]; place < end; ++entry) {
      const std::int32_t column = map ? map[block.columns[entry]] : block.columns[entry];
      columns[place] = column;
      if (values) values[place] = block.values[entry];
      place += !map || column >= 0;
    }
  }
}

void advise_entries(std::int32_t* columns, float* values, Index entries) {
  advise_huge_pages(columns, entries * sizeof(*columns));
  if (values) advise_huge_pages(values, entries * sizeof(*values));
}

}  // namespace

void select(const Select& request, int threads) {
  const Index cycles = cycles_per_row(request.block);
  if (request.columns) {
    advise_entries(request.columns, request.values, request.offsets[request.num_rows]);
    for_rows(threads, request.num_rows, cycles, [&](Index first, Index last) { copy_selected(request, first, last); });
    return;
  }
  const std::int32_t* map = request.column_map;
  const auto too_large = [&](std::int32_t column) { return column >= request.num_columns; };
  if (map && std::any_of(map, map + request.block.num_columns, too_large)) throw kBadIndex;
  request.offsets[0] = 0;
  for_rows(threads, request.num_rows, cycles, [&](Index first, Index last) { count_selected(request, first, last); });
  std::partial_sum(request.offsets, request.offsets + request.num_rows + 1, request.offsets);
}

void transpose(const Transpose& request, int threads) {
  Census census(request.block, threads);
  Index place = 0;
  for (Index column = 0; column < request.block.num_columns; ++column) {
    request.offsets[column] = place;
    for (std::vector<Index>& count : census.counts) {
      const Index length = count[column];
      count[column] = place;
      place += length;
    }
  }
  request.offsets[request.block.num_columns] = place;
  advise_entries(request.columns, request.values, place);

  for_tasks(threads, census.counts.size(), [&](Index part) {
    constexpr Index kAhead = 24;
    const Block block = request.block;
    Index* places = census.counts[part].data();
    for (Index row = census.cuts[part]; row < census.cuts[part + 1]; ++row) {
      for (Index entry = block.offsets[row], last = block.offsets[row + 1]; entry < last; ++entry) {
        if (entry + 2 * kAhead < block.entries) {
          __builtin_prefetch(places + block.columns[entry + 2 * kAhead]);
          __builtin_prefetch(request.columns + places[block.columns[entry + kAhead]], 1);
        }
        const Index target = places[block.columns[entry]]++;
        request.columns[target] = static_cast<std::int32_t>(row);
        if (request.values) request.values[target] = block.values[entry];
      }
    }
  });
}

void used_columns(const UsedColumns& request, int threads) {
  std::fill_n(request.used, request.block.num_columns, 0);
  for_rows(threads, request.num_rows, cycles_per_row(request.block), [&](Index first, Index last) {
    const Block block = request.block;
    std::uint8_t* used = request.used;
    for (Index row = first; row < last; ++row) {
      const Span span = entries_of(block, request.rows, row);
      for (Index entry = span.first; entry < span.last; ++entry) {
        std::uint8_t* flag = used + column_at(block, entry);
        if (!__atomic_load_n(flag, __ATOMIC_RELAXED)) __atomic_store_n(flag, 1, __ATOMIC_RELAXED);
      }
    }
  });
}

std::vector<Index> column_lengths(const Block& block, int threads) {
  Census census(block, threads);
  std::vector<Index> lengths = std::move(census.counts[0]);
  for (std::size_t part = 1; part < census.counts.size(); ++part) {
    for (Index column = 0; column < block.num_columns; ++column) lengths[column] += census.counts[part][column];
  }
  return lengths;
}

}  // namespace dgcn

// A layout as bytes, which only the same build reads back. Each vector is its length and then its elements.
#include <cstring>

#include "layout.h"
#include "team.h"

namespace dgcn {
namespace {

// Says where a band's vectors start, so that threads can copy bands side by side.
struct BandHead {
  Index first_row, rows, entries, offset;
};

// Without data it only counts.
struct Writer {
  char* data;
  Index offset;

  template <class Element>
  void operator()(const std::vector<Element>& values) {
    const Index count = values.size(), bytes = count * sizeof(Element);
    const Index padded = round_up(bytes, sizeof(count));
    if (data) {
      char* elements = data + offset + sizeof(count);
      std::memcpy(data + offset, &count, sizeof(count));
      std::fill(std::copy_n(reinterpret_cast<const char*>(values.data()), bytes, elements), elements + padded, 0);
    }
    offset += sizeof(count) + padded;
  }
};

struct Reader {
  const char* data;
  Index size, offset;

  template <class Element>
  void operator()(std::vector<Element>& values) {
    constexpr Index kElementBytes = sizeof(Element), kCountBytes = sizeof(Index);
    if (offset < 0 || offset > size - kCountBytes) throw kBadRequest;
    Index count;
    std::memcpy(&count, data + offset, kCountBytes);
    offset += kCountBytes;
    if (count < 0 || count > (size - offset) / kElementBytes) throw kBadRequest;
    const auto* first = reinterpret_cast<const Element*>(data + offset);
    values.assign(first, first + count);
    offset += round_up(count * kElementBytes, kCountBytes);
  }
};

template <class AnyBand, class Copy>
void each_vector(AnyBand& band, Copy&& copy) {
  copy(band.tiles), copy(band.groups), copy(band.indices), copy(band.values);
  copy(band.scattered_offsets), copy(band.scattered_columns), copy(band.scattered_values);
}

}  // namespace

void save_layout(const LayoutBytes& request, int threads) {
  const Layout& layout = **request.layout;
  std::vector<BandHead> heads(layout.bands.size());
  const auto write_front = [&](Writer writer) {
    writer(heads), writer(layout.row_order), writer(layout.slot_columns);
    return writer.offset;
  };
  Writer counter{nullptr, write_front({nullptr, 0})};
  for (std::size_t index = 0; index < heads.size(); ++index) {
    const Band& band = layout.bands[index];
    heads[index] = {band.first_row, band.rows, band.entries, counter.offset};
    each_vector(band, counter);
  }
  *request.size = counter.offset;
  if (!request.data) return;
  write_front({request.data, 0});
  for_tasks(threads_for(layout.entries, threads), heads.size(), [&](Index band) {
    each_vector(layout.bands[band], Writer{request.data, heads[band].offset});
  });
}

void load_layout(const LayoutBytes& request, int threads) {
  auto layout = std::make_unique<Layout>();
  std::vector<BandHead> heads;
  Reader front{request.data, *request.size, 0};
  front(heads), front(layout->row_order), front(layout->slot_columns);
  layout->bands.resize(heads.size());
  for (const BandHead& head : heads) layout->entries += head.entries;
  for_tasks(threads_for(layout->entries, threads), heads.size(), [&](Index index) {
    Band& band = layout->bands[index];
    band.first_row = heads[index].first_row, band.rows = heads[index].rows, band.entries = heads[index].entries;
    each_vector(band, Reader{request.data, *request.size, heads[index].offset});
  });
  *request.layout = layout.release();
}

}  // namespace dgcn

// Where a band's scattered entries find their rows. Each costs a trip to memory, and none should cost two.
#pragma once

#include "csr_product.h"
#include "layout.h"

namespace dgcn {
namespace {

// What was packed into a slot. Much-used slots lie together, so they stay in the cache where their scales would not.
struct Origin {
  std::int32_t column;
  float scale;
};

inline Block scattered_block(const Band& band) {
  const float* values = band.scattered_values.empty() ? nullptr : band.scattered_values.data();
  const Index entries = band.scattered_columns.size();
  return {band.scattered_offsets.data(), band.scattered_columns.data(), values, band.rows, 0, entries};
}

// Turns slots back into the operand's rows, which are in one piece where the packed ones are spread over planes.
class Unpacker {
 public:
  explicit Unpacker(const Origin* origins) : origins_(origins) {}

  // The result has the scales in its values, and lasts until the next call.
  Block unpack(Block block) {
    constexpr Index kAhead = 48;
    columns_.resize(block.entries);
    values_.resize(block.entries);
    for (Index entry = 0; entry < block.entries; ++entry) {
      if (entry + kAhead < block.entries) prefetch_far(origins_ + block.columns[entry + kAhead]);
      const Origin origin = origins_[block.columns[entry]];
      columns_[entry] = origin.column;
      values_[entry] = block.values ? block.values[entry] * origin.scale : origin.scale;
    }
    block.columns = columns_.data();
    block.values = values_.data();
    return block;
  }

 private:
  const Origin* origins_;
  std::vector<std::int32_t> columns_;
  std::vector<float> values_;
};

}  // namespace
}  // namespace dgcn

// Chooses the method of a tall product by how many of x's elements are zeros. Skipping them changes no finite sum.
#pragma once

#include "by_lists.h"
#include "by_tables.h"
#include "by_tiles.h"

namespace dgcn {
namespace {

// The share of non-zeros in a sample of the rows.
inline double sampled_density(const Activations& x) {
  Index nonzeros = 0, seen = 0;
  for (Index row = 0; row < x.rows; row += x.rows / 32 + 1, seen += x.width) {
    for (Index column = 0; column < x.width; column += kLanes) {
      nonzeros += __builtin_popcount(nonzero_lanes(read(x, row, column, lanes_within(x.width - column))));
    }
  }
  return seen ? static_cast<double>(nonzeros) / seen : 1.0;
}

// Calls body(method), for an x whose elements each meet `outputs` others. `Dense` is the method that skips nothing.
template <class Dense, class Body>
void with_method(const Activations& x, Index outputs, const Body& body) {
  if (x.width < ByTables::kSpan) return body(Dense());
  const double vectors = static_cast<double>(ceil_div(outputs, kLanes)), density = sampled_density(x);
  const double by_tables = ByTables::cycles(vectors, density), by_lists = ByLists::cycles(vectors, density);
  if (Dense::cycles(vectors, density) <= std::min(by_tables, by_lists)) return body(Dense());
  by_tables < by_lists ? body(ByTables()) : body(ByLists());
}

}  // namespace
}  // namespace dgcn

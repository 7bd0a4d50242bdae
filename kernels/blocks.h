// Set-up operations on CSR blocks. Each checks the indices that it follows, and throws a Status.
#pragma once

#include <vector>

#include "api.h"

namespace dgcn {

void select(const Select& request, int threads);
void transpose(const Transpose& request, int threads);
void used_columns(const UsedColumns& request, int threads);

// The entries in each column. Checks the whole block on the way.
std::vector<Index> column_lengths(const Block& block, int threads);

}  // namespace dgcn

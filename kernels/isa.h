// One instruction set's copy of every routine, for DGCN_LANES floats per vector, listed in DGCN_ROUTINES.
#pragma once

#include "attention.h"
#include "columns.h"
#include "gradients.h"
#include "linear.h"
#include "loss.h"
#include "maximum.h"
#include "norm.h"
#include "pairs.h"
#include "product.h"
#include "quantise.h"
#include "rows.h"
#include "thin.h"

namespace dgcn {

const Routines DGCN_ROUTINES = {
    multiply, multiply_block, thin, attend, maximum, sum_ties, sample, contains, keep_best, linear<>,
    gradients<>, column_sum, take_rows, add_rows, activate, column_moments, normalise, norm_gradients,
    cross_entropy, quantise, dequantise,
};

}  // namespace dgcn

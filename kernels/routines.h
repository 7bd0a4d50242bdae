// The routines that are compiled once per instruction set. Each isa_*.cpp includes this file, and with it every
// standard header, before it changes the target: code that the linker may merge must run on any processor.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <numeric>
#include <type_traits>
#include <utility>
#include <vector>

#include "api.h"
#include "layout.h"
#include "pool.h"
#include "team.h"

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace dgcn {

template <class Request>
using Routine = void (*)(const Request&, Pool&, int threads);

struct Routines {
  Routine<MultiplyLayout> multiply;
  Routine<MultiplyBlock> multiply_block;
  Routine<Thin> thin;
  Routine<Attend> attend;
  Routine<Maximum> maximum;
  Routine<SumTies> sum_ties;
  Routine<Sample> sample;
  Routine<Contains> contains;
  Routine<KeepBest> keep_best;
  Routine<Linear> linear;
  Routine<Gradients> gradients;
  Routine<ColumnSum> column_sum;
  Routine<MoveRows> take_rows, add_rows;
  Routine<Activate> activate;
  Routine<ColumnMoments> column_moments;
  Routine<Normalise> normalise;
  Routine<NormGradients> norm_gradients;
  Routine<CrossEntropy> cross_entropy;
  Routine<Quantise> quantise, dequantise;
};

extern const Routines kPortableRoutines, kAvx2Routines, kAvx512Routines;

// They stand in for AVX-512's where its BF16 instructions pay.
void linear_on_pairs(const Linear& request, Pool& pool, int threads);
void gradients_on_pairs(const Gradients& request, Pool& pool, int threads);

}  // namespace dgcn

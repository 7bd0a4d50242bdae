// AVX-512's dense products on bfloat16 pairs. setup.py defines DGCN_BF16 where compiler and assembler know them.
#ifdef DGCN_BF16

#include "routines.h"

#ifdef __clang__
#pragma clang attribute push( \
    __attribute__((target("avx512bf16,avx512f,avx512bw,avx512dq,avx512vl,avx2,fma,bmi,bmi2,popcnt"))), \
    apply_to = function)
#else
#pragma GCC target("avx512bf16,avx512f,avx512bw,avx512dq,avx512vl,avx2,fma,bmi,bmi2,popcnt")
#endif

#define DGCN_LANES 16
#include "gradients.h"
#include "linear.h"

namespace dgcn {
namespace {

struct DotProduct {
  static DGCN_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
    return _mm512_dpbf16_ps(c, (__m512bh)a, (__m512bh)b);
  }
};

}  // namespace

void linear_on_pairs(const Linear& request, Pool& pool, int threads) {
  (request.x.is_narrow() ? linear<DotProduct> : kAvx512Routines.linear)(request, pool, threads);
}

void gradients_on_pairs(const Gradients& request, Pool& pool, int threads) {
  const bool are_narrow = request.x.is_narrow() && request.gradient.is_narrow();
  (are_narrow ? gradients<DotProduct> : kAvx512Routines.gradients)(request, pool, threads);
}

}  // namespace dgcn

#ifdef __clang__
#pragma clang attribute pop
#endif

#endif

#ifdef __x86_64__

#include "routines.h"

#ifdef __clang__
#pragma clang attribute push( \
    __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,avx2,fma,bmi,bmi2,popcnt"))), apply_to = function)
#else
#pragma GCC target("avx512f,avx512bw,avx512dq,avx512vl,avx2,fma,bmi,bmi2,popcnt")
#endif

#define DGCN_LANES 16
#define DGCN_ROUTINES kAvx512Routines
#include "isa.h"

#ifdef __clang__
#pragma clang attribute pop
#endif

#endif

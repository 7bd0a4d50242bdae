// The dense products of kernels/isa_avx512_bf16.cpp, with their one instruction spelled out for any processor.
#include "pool.cpp"
#include "team.cpp"

#define DGCN_LANES 4
#include "gradients.h"
#include "linear.h"

using namespace dgcn;

namespace {

struct DotProduct {
  static Floats multiply_add(Floats a, Floats b, Floats c) {
    c += (Floats)((Words)a & 0xFFFF0000) * (Floats)((Words)b & 0xFFFF0000);
    return c + (Floats)((Words)a << 16) * (Floats)((Words)b << 16);
  }
};

template <class Request>
int serve(Routine<Request> routine, const char* bytes, int threads) {
  Request request;
  std::memcpy(&request, bytes, sizeof(request));
  Pool pool;
  routine(request, pool, threads);
  return kDone;
}

}  // namespace

extern "C" int dgcn_linear(void*, const char* bytes, int, int threads) {
  return serve(linear<DotProduct>, bytes, threads);
}

extern "C" int dgcn_gradients(void*, const char* bytes, int, int threads) {
  return serve(gradients<DotProduct>, bytes, threads);
}

// The C functions that dgcn/kernels/native_library.py loads. No exception passes them.
#include <cstring>
#include <optional>

#include "blocks.h"
#include "routines.h"

#define DGCN_EXPORT extern "C" __attribute__((visibility("default")))

using namespace dgcn;

namespace {

struct Context {
  const Routines routines;
  Pool pool;
};

// None unless this processor and its operating system can run the instruction set.
std::optional<Routines> routines_for(const char* name) {
#ifdef __x86_64__
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("bmi2");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
#ifdef DGCN_BF16
  // AMD's processors do twice the work with these instructions, and Intel's less than with float32.
  if (avx512 && __builtin_cpu_supports("avx512bf16") && __builtin_cpu_is("amd") && !std::strcmp(name, "avx512-bf16")) {
    Routines routines = kAvx512Routines;
    routines.linear = linear_on_pairs;
    routines.gradients = gradients_on_pairs;
    return routines;
  }
#endif
  if (avx512 && !std::strcmp(name, "avx512")) return kAvx512Routines;
  if (avx2 && !std::strcmp(name, "avx2")) return kAvx2Routines;
#endif
  if (!std::strcmp(name, "portable")) return kPortableRoutines;
  return std::nullopt;
}

template <class Request, class Body>
int serve(const char* bytes, int size, const Body& body) {
  if (size != sizeof(Request)) return kBadRequest;
  Request request;
  std::memcpy(&request, bytes, sizeof(request));
  try {
    body(request);
  } catch (Status status) {
    return status;
  } catch (const std::exception&) {  // only containers throw these, for want of memory
    return kOutOfMemory;
  }
  return kDone;
}

}  // namespace

DGCN_EXPORT Index dgcn_interface_version() { return kInterfaceVersion; }

DGCN_EXPORT int dgcn_uses_openmp() {
#ifdef _OPENMP
  return 1;
#else
  return 0;
#endif
}

DGCN_EXPORT int dgcn_supports(const char* instruction_set) { return routines_for(instruction_set).has_value(); }

DGCN_EXPORT Context* dgcn_open(const char* instruction_set) {
  const std::optional<Routines> routines = routines_for(instruction_set);
  return routines ? new (std::nothrow) Context{*routines, {}} : nullptr;
}

DGCN_EXPORT void dgcn_close(Context* context) { delete context; }

DGCN_EXPORT void* dgcn_take(Context* context, Index bytes) {
  try {
    return context->pool.take(bytes);
  } catch (const std::bad_alloc&) {
    return nullptr;
  }
}

DGCN_EXPORT void dgcn_give(Context* context, void* data) { context->pool.give(data); }
DGCN_EXPORT Index dgcn_held_bytes(Context* context) { return context->pool.held_bytes(); }
DGCN_EXPORT void dgcn_free_layout(Layout* layout) { delete layout; }

#define DGCN_OPERATION(name, Request, statement)                                                             \
  DGCN_EXPORT int dgcn_##name([[maybe_unused]] Context* context, const char* bytes, int size, int threads) { \
    return serve<Request>(bytes, size, [&](const Request& request) { statement; });                          \
  }
// Memory peaks while blocks are copied, so idle buffers make way for the copy.
#define DGCN_SET_UP(name, Request) \
  DGCN_OPERATION(name, Request, context->pool.make_room(4 * request.block.entries); dgcn::name(request, threads))
#define DGCN_ROUTINE(name, Request) \
  DGCN_OPERATION(name, Request, context->routines.name(request, context->pool, threads))

DGCN_SET_UP(select, Select)
DGCN_SET_UP(transpose, Transpose)
DGCN_OPERATION(prepare, Prepare, *request.layout = make_layout(request, threads).release())
DGCN_OPERATION(save_layout, LayoutBytes, save_layout(request, threads))
DGCN_OPERATION(load_layout, LayoutBytes, load_layout(request, threads))
DGCN_OPERATION(used_columns, UsedColumns, used_columns(request, threads))
DGCN_ROUTINE(multiply, MultiplyLayout)
DGCN_ROUTINE(multiply_block, MultiplyBlock)
DGCN_ROUTINE(thin, Thin)
DGCN_ROUTINE(attend, Attend)
DGCN_ROUTINE(maximum, Maximum)
DGCN_ROUTINE(sum_ties, SumTies)
DGCN_ROUTINE(sample, Sample)
DGCN_ROUTINE(contains, Contains)
DGCN_ROUTINE(keep_best, KeepBest)
DGCN_ROUTINE(linear, Linear)
DGCN_ROUTINE(gradients, Gradients)
DGCN_ROUTINE(column_sum, ColumnSum)
DGCN_ROUTINE(take_rows, MoveRows)
DGCN_ROUTINE(add_rows, MoveRows)
DGCN_ROUTINE(activate, Activate)
DGCN_ROUTINE(column_moments, ColumnMoments)
DGCN_ROUTINE(normalise, Normalise)
DGCN_ROUTINE(norm_gradients, NormGradients)
DGCN_ROUTINE(cross_entropy, CrossEntropy)
DGCN_ROUTINE(quantise, Quantise)
DGCN_ROUTINE(dequantise, Quantise)

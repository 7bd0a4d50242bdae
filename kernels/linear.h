// out = x·weightᵀ for a tall x. The weight is packed once into strips; x is read where it lies.
#pragma once

#include "methods.h"

namespace dgcn {
namespace {

// A strip has a row for each word of inputs, and starts at their number × its first column.
template <Index kInputsPerWord>
void pack_weight(const Linear& request, const Strips& strips, Index first, Index last, float* packed) {
  const Index words = ceil_div(request.x.width, kInputsPerWord);
  for (Index strip = 0; strip < strips.count; ++strip) {
    const Index column = strips.first_column(strip), floats = strips.floats(strip);
    const auto copy = [&](Index input, float* target) {
      const float* source = request.weight + column * request.output_stride + input * request.input_stride;
      const Index count = input < request.x.width ? std::min(floats, request.out.width - column) : 0;
      for (Index output = 0; output < count; ++output) target[output] = source[output * request.output_stride];
      std::fill(target + count, target + floats, 0.0f);
    };
    for (Index word = first; word < last; ++word) {
      float* target = packed + column * words + word * floats;
      copy(word * kInputsPerWord, target);
      if constexpr (kInputsPerWord == 2) {
        float second[kSumRegisters * kLanes];
        copy(2 * word + 1, second);
        for (Index place = 0; place < floats; place += kLanes) {
          store(target + place, paired(load(target + place), load(second + place)));
        }
      }
    }
  }
}

template <class Method>
void linear_by(Method, const Linear& request, Pool& pool, int threads) {
  constexpr Index kRows = Method::kLinearRows;
  const Activations& x = request.x;
  const Strips strips = Method::strips(request.out.width);
  threads = threads_for(x.rows * (x.width + 8) * strips.vectors / 2, threads);
  const Index words = ceil_div(x.width, Method::kInputsPerWord), room = round_up(Method::linear_room(x), kLineFloats);
  const Scratch<float> packed(pool, words * strips.vectors * kLanes), rooms(pool, threads * room);
  // Streaming a part of a cache line is slow.
  const bool has_whole_lines = strips.floats(0) * request.out.element_bytes % kLineBytes == 0;
  const Finisher finisher(request.epilogue, request.out, has_whole_lines || !request.out.is_narrow());
  const Index task_rows = round_up(std::min<Index>(ceil_div(x.rows, 8 * threads), 1536), kRows);

  in_team(threads, [&](Worker& worker) {
    worker.share_ranges(words, 128, [&](Index first, Index last) {
      pack_weight<Method::kInputsPerWord>(request, strips, first, last, packed.data);
    });
    worker.share_ranges(x.rows, task_rows, [&](Index first, Index last) {
      for (Index top = first; top < last; top += kRows) {
        const LinearRows job{x, top, std::min(kRows, last - top), strips, packed.data, finisher};
        Method::multiply(job, rooms.data + worker.number * room);
      }
      finisher.flush();
    });
  });
}

template <class Pairs = void>
void linear(const Linear& request, Pool& pool, int threads) {
  if (request.x.rows == 0 || request.out.width == 0) return;
  with_method<ByTiles<Pairs>>(
      request.x, request.out.width, [&](auto method) { linear_by(method, request, pool, threads); });
}

}  // namespace
}  // namespace dgcn

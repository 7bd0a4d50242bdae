// Attention, forward and backward, without a stored value for any entry.
//
// Heads go one by one, each with its columns of the operands packed into planes, so that the caches hold as many
// vertices as they can. A row's scores are made a chunk at a time, with the entries across a vector's lanes. Forward,
// the softmax follows the peak so far. Backward, it is computed again from the final peak, bit for bit.
#pragma once

#include "chunks.h"
#include "factored.h"
#include "noise.h"

namespace dgcn {
namespace {

struct DotTerm {
  DGCN_INLINE Floats operator()(Floats a, Floats b, Index, Floats sum) const { return multiply_add(a, b, sum); }
};

// leaky(z) = slope·z + (1 − slope)·max(z, 0). The two factors are in the two vectors.
struct RectifiedTerm {
  const float *linear, *positive;

  DGCN_INLINE Floats operator()(Floats a, Floats b, Index offset, Floats sum) const {
    const Floats z = a + b;
    return multiply_add(load(positive + offset), Greatest()(z, Floats{}), multiply_add(load(linear + offset), z, sum));
  }
};

// "Own" is the end of an edge that is the block's row, and "other" the end that is its column.
template <Score kScore, Pass kPass>
class Attender {
 public:
  Attender(const Attend& request, Pool& pool, int threads)
      : request_(request),
        block_(request.neighbours.block),
        own_operands_(kPass == kBySource ? request.keys : request.queries),
        other_operands_(kPass == kBySource ? request.queries : request.keys),
        other_rows_(kPass == kBySource ? request.gradient : request.values),
        heads_(request.heads),
        width_(request.values.width / heads_),
        stride_(round_up(width_, kLanes)),
        slope_(static_cast<float>(request.slope)),
        scale_(kScore == kDot ? static_cast<float>(1 / std::sqrt(width_)) : 1.0f),
        survivor_scale_(static_cast<float>(request.survivor_scale)),
        has_operands_(kScore != kAdditive && (kPass == kBySource || !keys_are_values(request))),
        largest_keys_(may_factor(request) ? largest_keys(request) : std::vector<float>()),
        packed_(pool, block_.num_columns * (stride_ * (1 + has_operands_) + 4 + 4 * !largest_keys_.empty()) + 1),
        workspaces_(pool, threads * kWorkspaceRows * round_up(stride_, kLineFloats)),
        rows_{packed_.data, stride_},
        operands_{packed_.data + has_operands_ * block_.num_columns * stride_, stride_},
        scalars_(operands_.row(block_.num_columns)),
        words_(scalars_ + block_.num_columns),
        factors_(reinterpret_cast<Factors*>(scalars_ + 4 * block_.num_columns)) {
    for_planes(
        block_, heads_, threads, [&](Index head, Index first, Index last) { pack(head, first, last); },
        [&](Index head, int worker, Index first, Index last) { run(head, worker, first, last); });
  }

 private:
  static constexpr Index kWorkspaceRows = 6, kLeastFactoredEntries = 16;
  static constexpr float kNoPeak = std::numeric_limits<float>::lowest();

  struct Workspace {
    Entries chunk;
    alignas(64) float first[2 * kChunkEntries];  // two numbers for each entry, which end up as its weights
    float *operand, *row, *sums, *vectors;

    float* second() { return first + kChunkEntries; }
  };

  // One row, in one head.
  struct Own {
    float score, peak, delta;
    std::uint32_t word;
    Floats total, tilt;
  };

  static bool keys_are_values(const Attend& request) {
    return request.keys.data == request.values.data && request.keys.stride == request.values.stride;
  }

  static bool may_factor(const Attend& request) {
    const Block& block = request.neighbours.block;
    const bool is_plain = !request.dropout.row_words && !block.values && request.slope >= 0 && request.slope <= 1;
    return kScore == kAdditive && is_plain && block.entries >= kLeastFactoredEntries * block.rows;
  }

  DGCN_INLINE bool is_factored(Index head) const {
    return kScore == kAdditive && !largest_keys_.empty() && !std::isnan(largest_keys_[head]);
  }

  // By source, the gradient and its delta take the softmax's denominator with them.
  void pack(Index head, Index first, Index last) const {
    constexpr Index kAhead = 8;
    const Index column = head * width_, *order = request_.neighbours.columns;
    const std::uint32_t* words = request_.dropout.column_words;
    for (Index slot = first; slot < last; ++slot) {
      if (slot + kAhead < last) {
        prefetch_floats(other_rows_.row(order[slot + kAhead]) + column, width_);
        prefetch(other_operands_.row(order[slot + kAhead]) + (kScore == kAdditive ? head : column));
        if (kPass == kBySource) prefetch_floats(request_.statistics.row(order[slot + kAhead]), 3 * heads_);
      }
      const Index other = order[slot];
      const float score = kScore == kAdditive ? other_operands_.row(other)[head] : 0;
      float share = 1;
      if constexpr (kPass == kBySource) {
        const float* statistics = request_.statistics.row(other) + head;
        float* record = scalars_ + 4 * slot;
        share = statistics[heads_];
        record[0] = score, record[1] = statistics[0], record[2] = statistics[2 * heads_] * share, record[3] = 0;
        if (words) std::memcpy(record + 3, words + other, 4);
      } else {
        scalars_[slot] = score;
        if (words) std::memcpy(words_ + slot, words + other, 4);
      }
      copy_padded(rows_.row(slot), other_rows_.row(other) + column, width_, share);
      if (has_operands_) copy_padded(operands_.row(slot), other_operands_.row(other) + column, width_);
      if (is_factored(head)) pack_factors(head, slot, score);
    }
  }

  DGCN_INLINE void pack_factors(Index head, Index slot, float score) const {
    const double largest = largest_keys_[head], z = kPass == kForward ? score - largest : score + largest;
    const double peak = kPass == kForward ? 0 : scalars_[4 * slot + 1];
    const double shift = kPass == kForward ? kForwardShift : kBackwardShift;
    const float term = kPass == kForward ? 1 : scalars_[4 * slot + 2];
    factors_[slot] = {score, factor_of(z - peak, shift), factor_of(slope_ * z - peak, shift), term};
    if (width_ < stride_) rows_.row(slot)[width_] = term;
  }

  // False if the row must be done exactly, and then its sums are zeros again.
  DGCN_INLINE bool add_factored(Index head, Index first, Index last, float* sums, Own& own) const {
    constexpr Index kAhead = 24, kPiece = 4 * kChunkEntries;  // sums of sums lose less to rounding
    const Index ahead = last + kAhead <= block_.entries ? kAhead : 0;
    float terms[2] = {};
    for (Index entry = first; entry < last; entry += kPiece) {
      const Index count = std::min(kPiece, last - entry);
      add_by_sign({block_.columns + entry, count, ahead, factors_, -own.score, terms}, rows_, width_, sums);
    }
    const double largest = largest_keys_[head], z = kPass == kForward ? own.score + largest : own.score - largest;
    double positive, negative, log_total = 0;
    bool served = true;
    if constexpr (kPass == kForward) {
      const double bound = std::max(z, slope_ * z), lesser = std::exp(-std::fabs(z - slope_ * z));
      positive = z > 0 ? 1 : lesser, negative = z > 0 ? lesser : 1;
      const double total = positive * terms[0] + negative * terms[1];
      positive /= total, negative /= total, log_total = std::log(total) - kForwardShift;
      served = log_total > -kFactoredRange, log_total += bound;
    } else {
      positive = std::exp(z - kBackwardShift), negative = std::exp(slope_ * z - kBackwardShift);
    }
    // The total's logarithm serves as the peak, and what its rounding leaves is the total.
    const double total = 1 + (log_total - static_cast<float>(log_total));
    positive *= total, negative *= total;
    const auto tilt = static_cast<float>(positive * terms[0] + slope_ * negative * terms[1]);
    if (served && std::isfinite(tilt) && join_signs(sums, stride_, positive, negative, slope_)) {
      own.peak = static_cast<float>(log_total), own.total[0] = static_cast<float>(total), own.tilt[0] = tilt;
      return true;
    }
    std::fill_n(sums, 2 * stride_, 0.0f);
    return false;
  }

  void run(Index head, int worker, Index first, Index last) const {
    Workspace space;
    space.operand = workspaces_.data + worker * kWorkspaceRows * round_up(stride_, kLineFloats);
    space.row = space.operand + stride_, space.sums = space.row + stride_, space.vectors = space.sums + 2 * stride_;
    if constexpr (kScore == kRectified) {
      copy_padded(space.vectors, request_.vector + head * width_, width_, slope_);
      copy_padded(space.vectors + stride_, request_.vector + head * width_, width_, 1 - slope_);
    }
    // Where a chunk's rows are read twice, they must stay in the first-level cache.
    const Index step = kScore == kAdditive ? kChunkEntries : std::clamp<Index>(128 / stride_ * 16, 32, kChunkEntries);
    for (Index position = first; position < last; ++position) {
      anticipate(head, position);
      const Index row = request_.neighbours.rows[position], end = block_.offsets[position + 1];
      Own own = begin(head, row, space);
      Index entry = block_.offsets[position];
      const bool is_long = end - entry >= kLeastFactoredEntries;
      if (is_factored(head) && is_long && add_factored(head, entry, end, space.sums, own)) entry = end;
      for (; entry < end; entry += step) {
        space.chunk.take(block_, entry, std::min(end, entry + step));
        score(space, own);
        weigh(head, space, own);
        add(space);
      }
      finish(head, row, space, own);
    }
  }

  DGCN_INLINE void anticipate(Index head, Index position) const {
    constexpr Index kAhead = 4;
    if (position + kAhead >= block_.rows) return;
    const Index row = request_.neighbours.rows[position + kAhead], column = head * width_;
    prefetch(own_operands_.row(row) + (kScore == kAdditive ? head : column));
    if (kPass != kBySource) prefetch(request_.statistics.row(row));
    if (kPass != kForward) prefetch((kPass == kBySource ? request_.values : request_.gradient).row(row) + column);
    if (kPass != kByDestination) prefetch(request_.sums.row(row) + column);
  }

  DGCN_INLINE Own begin(Index head, Index row, const Workspace& space) const {
    Own own{0, kNoPeak, 0, request_.dropout.row_words ? request_.dropout.row_words[row] : 0, {}, {}};
    if constexpr (kScore == kAdditive) {
      own.score = own_operands_.row(row)[head];
    } else {
      copy_padded(space.operand, own_operands_.row(row) + head * width_, width_);
    }
    if constexpr (kPass == kByDestination) {
      const float* statistics = request_.statistics.row(row) + head;
      own.peak = statistics[0], own.delta = statistics[2 * heads_] * statistics[heads_];
      copy_padded(space.row, request_.gradient.row(row) + head * width_, width_, statistics[heads_]);
    } else if constexpr (kPass == kBySource) {
      copy_padded(space.row, request_.values.row(row) + head * width_, width_);
    }
    for (Index offset = 0; offset < 2 * stride_; offset += kLanes) store(space.sums + offset, Floats{});
    return own;
  }

  DGCN_INLINE Floats slopes_of(Floats x) const { return x > 0 ? splat(1) : splat(slope_); }

  // Leaves the scores in `first`, an additive one before its rectifier, and backward gradient·value in `second`.
  DGCN_INLINE void score(Workspace& space, Own& own) const {
    const Entries& chunk = space.chunk;
    const DotTerm dot;
    const RectifiedTerm rectified{space.vectors, space.vectors + stride_};
    if constexpr (kScore == kDot) fold_entries(chunk, space.operand, operands_, space.first, dot);
    if constexpr (kScore == kRectified) fold_entries(chunk, space.operand, operands_, space.first, rectified);
    if constexpr (kScore != kAdditive && kPass != kForward) fold_entries(chunk, space.row, rows_, space.second(), dot);
    if constexpr (kPass != kForward) return;

    Floats peaks = splat(kNoPeak);
    for (Index entry = 0; entry < chunk.size; entry += kLanes) {
      if constexpr (kScore == kAdditive) {
        const Floats z = gather(scalars_, chunk.columns + entry) + own.score;
        store(space.first + entry, z);
        peaks = Greatest()(z * slopes_of(z), peaks);
      } else {
        peaks = Greatest()(load(space.first + entry) * scale_, peaks);
      }
    }
    const float peak = fold<Greatest>(peaks);
    if (own.peak != kNoPeak && peak > own.peak) {
      const Floats factor = exponential(splat(own.peak - peak));
      own.total *= factor, own.tilt *= factor;
      for (float* sums = space.sums; sums < space.vectors; sums += kLanes) store(sums, load(sums) * factor);
    }
    own.peak = std::max(own.peak, peak);
  }

  // Leaves in `first` the weights of the other end's rows, and in `second` those that make the score's gradient.
  DGCN_INLINE void weigh(Index head, Workspace& space, Own& own) const {
    constexpr int kTogether = 4;
    Index entry = 0;
    for (; entry + (kTogether - 1) * kLanes < space.chunk.size; entry += kTogether * kLanes) {
      weigh<kTogether>(head, entry, space, own);
    }
    for (; entry < space.chunk.size; entry += kLanes) weigh<1>(head, entry, space, own);
  }

  template <int kCount>
  DGCN_INLINE void weigh(Index head, Index first, Workspace& space, Own& own) const {
    const Entries& chunk = space.chunk;
    Floats powers[kCount], slopes[kCount], deltas[kCount], words[kCount];
    DGCN_UNROLL
    for (int k = 0; k < kCount; ++k) {
      const Index entry = first + k * kLanes;
      Floats fields[4] = {{}, splat(own.peak), splat(own.delta), {}};
      if constexpr (kPass == kBySource) gather_fields(scalars_, chunk.columns + entry, fields);
      if constexpr (kScore == kAdditive || kPass == kForward) rows_.anticipate(chunk.columns + entry);
      const Floats z = kScore == kAdditive && kPass == kBySource ? fields[0] + own.score : load(space.first + entry);
      slopes[k] = kScore == kAdditive ? slopes_of(z) : splat(scale_);
      powers[k] = z * slopes[k] - fields[1], deltas[k] = fields[2], words[k] = fields[3];
    }
    exponentiate(powers);
    DGCN_UNROLL
    for (int k = 0; k < kCount; ++k) {
      const Index entry = first + k * kLanes;
      const Floats power = powers[k] * load(chunk.counts + entry);
      Floats weights = power;
      if (request_.dropout.row_words) {
        if constexpr (kPass != kBySource) words[k] = gather(words_, chunk.columns + entry);
        weights *= survives(request_.dropout, own.word, (Words)words[k], head) ? splat(survivor_scale_) : Floats{};
      }
      store(space.first + entry, weights);
      if constexpr (kPass == kForward) own.total += power;
      if constexpr (kScore == kAdditive) {
        store(space.second() + entry, weights * slopes[k]);
        own.tilt = multiply_add(kPass == kForward ? power : power * deltas[k], slopes[k], own.tilt);
      } else if constexpr (kPass != kForward) {
        const Floats of_scores = weights * load(space.second() + entry) - power * deltas[k];
        store(space.second() + entry, of_scores);
        own.total += of_scores;
      }
    }
  }

  DGCN_INLINE void add(Workspace& space) const {
    if (kScore == kAdditive && request_.second.data) return add_entries<2>(space.chunk, space.first, rows_, space.sums);
    if constexpr (kPass != kByDestination) add_entries<1>(space.chunk, space.first, rows_, space.sums);
    if constexpr (kScore != kAdditive && kPass != kForward) {
      add_entries<1, kScore == kRectified>(space.chunk, space.second(), operands_, space.sums + stride_, space.operand);
    }
  }

  DGCN_INLINE void finish(Index head, Index row, const Workspace& space, const Own& own) const {
    const Index column = head * width_;
    const float total = fold<Sum>(own.total), tilt = fold<Sum>(own.tilt), *second = space.sums + stride_;
    const float share = kPass != kForward ? 1 : total == 0 ? 0 : 1 / total;
    if constexpr (kPass != kByDestination) copy_unpadded(request_.sums.row(row) + column, space.sums, width_, share);
    if constexpr (kPass == kForward) {
      float* statistics = request_.statistics.row(row) + head;
      statistics[0] = own.peak, statistics[heads_] = total, statistics[2 * heads_] = tilt * share;
      if (request_.second.data) copy_unpadded(request_.second.row(row) + column, second, width_, share);
    } else if constexpr (kScore == kAdditive) {
      Floats dot{};
      for (Index at = 0; at < stride_; at += kLanes) dot = multiply_add(load(space.row + at), load(second + at), dot);
      request_.second.row(row)[head] = fold<Sum>(dot) - tilt;
    } else if constexpr (kScore == kRectified) {
      copy_unpadded(request_.second.row(row) + column, second, width_, 1 - slope_, slope_ * total);
    } else {
      copy_unpadded(request_.second.row(row) + column, second, width_, scale_);
    }
  }

  const Attend request_;
  const Block block_;
  const Matrix own_operands_, other_operands_, other_rows_;
  const Index heads_, width_, stride_;
  const float slope_, scale_, survivor_scale_;
  const bool has_operands_;                // apart from the rows, which in GATv2 are their own keys
  const std::vector<float> largest_keys_;  // empty if no head is factored
  const Scratch<float> packed_, workspaces_;
  const Plane rows_, operands_;
  float* const scalars_;  // additive scores; by source, records of the score, the peak, the delta and the word
  float* const words_;
  Factors* const factors_;
};

template <Score kScore>
void attend_with(const Attend& request, Pool& pool, int threads) {
  if (request.pass == kForward) return void(Attender<kScore, kForward>(request, pool, threads));
  if (request.pass == kBySource) return void(Attender<kScore, kBySource>(request, pool, threads));
  if constexpr (kScore == kAdditive) {
    throw kBadRequest;
  } else {
    Attender<kScore, kByDestination>(request, pool, threads);
  }
}

void attend(const Attend& request, Pool& pool, int threads) {
  threads = threads_for_entries(request.neighbours.block, request.values.width, threads);
  if (request.score == kAdditive) return attend_with<kAdditive>(request, pool, threads);
  if (request.score == kRectified) return attend_with<kRectified>(request, pool, threads);
  attend_with<kDot>(request, pool, threads);
}

}  // namespace
}  // namespace dgcn

// Masked attention over bfloat16 keys and values, in float32.
//
// Only the slots that some query sees are read, so the cost follows the live length and not the
// buffer's. Every sum runs in order, and a masked key adds an exact zero to it, so a query's result
// depends neither on the other queries in the pass nor on the slots that its keys lie in.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "simd.h"
#include "thread_pool.h"

namespace specjax {

struct AttentionInputs {
  const float* queries;       // [batch][count][heads][size], already scaled
  const Bf16 *keys, *values;  // [batch][kv_heads][slots][size]
  const bool* mask;           // [batch][count][slots]
  const float* bias;          // [bias_rows][heads][count][slots], or null
  int64_t batch, count, heads, kv_heads, slots, size;
  int64_t bias_rows;  // 1 when the batch shares one bias
  float cap = 0;      // The soft cap on the scores, or 0 for none.
};

constexpr int kQueryTile = 4;                      // Queries that share one read of keys or values.
constexpr int kValueSpans = kLanes == 16 ? 2 : 1;  // As many as the registers hold sums for.
constexpr int kQueriesPerTask = 256;

constexpr int64_t kPastAllSlots = int64_t{1} << 40;

struct Slots {
  int64_t begin, end;
  void Cover(const Slots& other) {
    begin = std::min(begin, other.begin);
    end = std::max(end, other.end);
  }
};

constexpr Slots kNoSlots = {kPastAllSlots, 0};

struct Query {
  const float *vector, *bias;
  const bool* mask;
  float* out;
  Slots seen;
  float cap;
};

// cap * tanh(x / cap), from an exponential that cannot overflow.
inline Floats SoftCap(Floats x, float cap) {
  const Floats small = Exp((x < 0 ? x : -x) * (2 / cap)), size = cap * (1 - small) / (1 + small);
  return x < 0 ? -size : size;
}

// From the first slot that is seen, rounded down to a whole vector, to the last.
inline Slots SeenSlots(const bool* mask, int64_t slots) {
  const bool* first = static_cast<const bool*>(std::memchr(mask, true, slots));
  if (!first) return kNoSlots;
  while (slots >= 8 && Load<uint64_t>(mask + slots - 8) == 0) slots -= 8;
  while (!mask[slots - 1]) --slots;
  return {(first - mask) / kLanes * kLanes, slots};
}

// One row's keys and values for one head, and the scratch memory to attend to them.
class Head {
 public:
  void Read(const Bf16* keys, const Bf16* values, int64_t size, Slots seen) {
    values_ = values;
    size_ = size;
    pairs_ = (size + kSpan - 1) / kSpan * kLanes;
    blocks_ = (seen.end + kLanes - 1) / kLanes;
    keys_.resize(std::max<size_t>(keys_.size(), blocks_ * pairs_));
    weights_.resize(std::max<size_t>(weights_.size(), blocks_ * kQueryTile));
    for (int64_t slot = seen.begin; slot < seen.end; slot += kLanes) {
      // The model's weights have swept keys and values out of the cache since the last step.
      const int64_t bytes = kLanes * size * sizeof(Bf16);
      Prefetch(keys + slot * size, bytes, bytes);
      Prefetch(values + slot * size, bytes);
      for (int64_t i = 0; i < size; i += kSpan) {
        Pairs block[kLanes];
#pragma GCC unroll 16
        for (int j = 0; j < kLanes; ++j) {
          block[j] = LoadSome<Pairs>(keys + std::min(slot + j, seen.end - 1) * size + i, size - i);
        }
        Transpose(block);
        std::copy_n(block, kLanes, &keys_[slot / kLanes * pairs_ + i / 2]);
      }
    }
  }

  template <int kQueries = kQueryTile>
  void Attend(const Query* queries, int64_t count) {
    if constexpr (kQueries > 1) {
      if (count < kQueries) return Attend<kQueries - 1>(queries, count);
    }
    Slots seen = kNoSlots;
    for (int q = 0; q < kQueries; ++q) seen.Cover(queries[q].seen);
    Score<kQueries>(queries, seen);
    for (int q = 0; q < kQueries; ++q) Exponentiate(queries[q], seen, &weights_[q * blocks_]);
    for (int64_t i = 0; i < size_; i += kValueSpans * kSpan) {
      i + kValueSpans * kSpan <= size_ ? Mix<kQueries, true>(queries, seen, i)
                                       : Mix<kQueries, false>(queries, seen, i);
    }
  }

 private:
  template <int kQueries>
  void Score(const Query* queries, Slots seen) {
    for (int64_t block = seen.begin / kLanes; block * kLanes < seen.end; ++block) {
      const Pairs* keys = &keys_[block * pairs_];
      Floats evens[kQueries] = {}, odds[kQueries] = {};
      for (int64_t i = 0; i < size_ / 2; ++i) {
#pragma GCC unroll 4
        for (int q = 0; q < kQueries; ++q) {
          evens[q] += Evens(keys[i]) * queries[q].vector[2 * i];
          odds[q] += Odds(keys[i]) * queries[q].vector[2 * i + 1];
        }
      }
#pragma GCC unroll 4
      for (int q = 0; q < kQueries; ++q) {
        if (size_ % 2) evens[q] += Evens(keys[size_ / 2]) * queries[q].vector[size_ - 1];
        weights_[q * blocks_ + block] = evens[q] + odds[q];
      }
    }
  }

  // Scores become softmax weights that are not yet divided by their sum.
  static void Exponentiate(const Query& query, Slots seen, Floats* scores) {
    typedef uint8_t Flags __attribute__((vector_size(kLanes)));
    const Floats masked = Floats{} - INFINITY;
    Floats tops = masked;
    for (int64_t slot = seen.begin; slot < seen.end; slot += kLanes) {
      Floats& score = scores[slot / kLanes];
      if (query.cap) score = SoftCap(score, query.cap);
      if (query.bias) score += LoadSome<Floats>(query.bias + slot, seen.end - slot);
      const Flags flags = LoadSome<Flags>(query.mask + slot, seen.end - slot);
      score = __builtin_convertvector(flags, Pairs) != 0 ? score : masked;
      tops = score > tops ? score : tops;
    }
    float top = tops[0];
    for (int lane = 1; lane < kLanes; ++lane) top = std::max(top, float{tops[lane]});
    for (int64_t block = seen.begin / kLanes; block * kLanes < seen.end; ++block) {
      scores[block] = Exp(scores[block] - top);
    }
  }

  // The outputs' elements from `first` on; kWhole says that they fill the registers.
  template <int kQueries, bool kWhole>
  void Mix(const Query* queries, Slots seen, int64_t first) {
    Floats sums[kQueries][kValueSpans][2] = {};
    float totals[kQueries] = {};
    const float* weights = reinterpret_cast<const float*>(weights_.data());
    for (int64_t slot = seen.begin; slot < seen.end; ++slot) {
#pragma GCC unroll 2
      for (int span = 0; span < kValueSpans; ++span) {
        const int64_t at = first + span * kSpan;
        const Pairs value = LoadSome<Pairs>(values_ + slot * size_ + at, kWhole ? kSpan : size_ - at);
#pragma GCC unroll 4
        for (int q = 0; q < kQueries; ++q) {
          const float weight = weights[q * blocks_ * kLanes + slot];
          sums[q][span][0] += Evens(value) * weight;
          sums[q][span][1] += Odds(value) * weight;
          if (span == 0) totals[q] += weight;
        }
      }
    }
    constexpr auto lanes = std::make_index_sequence<kLanes>();
#pragma GCC unroll 4
    for (int q = 0; q < kQueries; ++q) {
      Pairs ordered[kValueSpans][2];
#pragma GCC unroll 2
      for (int span = 0; span < kValueSpans; ++span) {
        const Pairs evens = (Pairs)(sums[q][span][0] / totals[q]);
        const Pairs odds = (Pairs)(sums[q][span][1] / totals[q]);
        ordered[span][0] = Interleave<0>(evens, odds, lanes);
        ordered[span][1] = Interleave<kLanes / 2>(evens, odds, lanes);
      }
      const size_t bytes = kWhole ? sizeof ordered : (size_ - first) * sizeof(float);
      std::memcpy(queries[q].out + first, ordered, bytes);
    }
  }

  const Bf16* values_;
  int64_t size_, pairs_, blocks_;
  std::vector<Pairs> keys_;      // [block of slots][pair of elements], a slot in each lane
  std::vector<Floats> weights_;  // [query][block of slots]
};

// `out` has the queries' shape. A query that sees nothing gives zeros.
inline void Attend(ThreadPool& pool, const AttentionInputs& in, float* out) {
  const int64_t sharing = in.heads / in.kv_heads, per_head = in.count * sharing;
  const int64_t pieces = (per_head + kQueriesPerTask - 1) / kQueriesPerTask;
  pool.Run(in.batch * in.kv_heads * pieces, 1, [&](int64_t begin, int64_t end) {
    static thread_local Head head;
    for (int64_t task = begin; task < end; ++task) {
      const int64_t row = task / pieces / in.kv_heads, kv_head = task / pieces % in.kv_heads;
      const int64_t first = task % pieces * kQueriesPerTask;
      Query queries[kQueriesPerTask];
      int64_t count = 0;
      Slots seen = kNoSlots;
      for (int64_t i = first; i < std::min(first + kQueriesPerTask, per_head); ++i) {
        const int64_t n = i / sharing, h = kv_head * sharing + i % sharing;
        const int64_t at = ((row * in.count + n) * in.heads + h) * in.size;
        const int64_t bias_at = ((row % in.bias_rows * in.heads + h) * in.count + n) * in.slots;
        const bool* mask = in.mask + (row * in.count + n) * in.slots;
        const Slots own = SeenSlots(mask, in.slots);
        if (own.end == 0) {
          std::fill_n(out + at, in.size, 0.0f);
        } else {
          queries[count++] = {in.queries + at, in.bias ? in.bias + bias_at : nullptr, mask, out + at,
                              own, in.cap};
          seen.Cover(own);
        }
      }
      const int64_t kv_at = task / pieces * in.slots * in.size;
      head.Read(in.keys + kv_at, in.values + kv_at, in.size, seen);
      for (int64_t i = 0; i < count; i += kQueryTile) head.Attend(queries + i, count - i);
    }
  });
}

}  // namespace specjax

// Masked attention over bfloat16 keys and values, in float32.
//
// A query reads only the keys that it may see, in order. Its cost therefore follows the live
// length, not the buffer's, and its result does not depend on the other queries in the pass.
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
};

constexpr int kSpan = 2 * kLanes;  // Elements of a key or value in one load.

// The query of each whole span has its even elements first, to match Evens and Odds.
inline float Dot(const float* query, const Bf16* key, int64_t size) {
  Floats evens = {}, odds = {};
  int64_t i = 0;
  for (; i + kSpan <= size; i += kSpan) {
    const Pairs pairs = Load<Pairs>(key + i);
    evens += Evens(pairs) * Load<Floats>(query + i);
    odds += Odds(pairs) * Load<Floats>(query + i + kLanes);
  }
  float sum = SumLanes(evens + odds);
  for (; i < size; ++i) sum += query[i] * Widen(key[i]);
  return sum;
}

// out = scale * sum over j of weights[j] * values[slots[j]]
inline void Mix(const float* weights, const int32_t* slots, int64_t seen, const Bf16* values,
                int64_t size, float scale, float* out) {
  int64_t i = 0;
  for (; i + kSpan <= size; i += kSpan) {
    Floats evens = {}, odds = {};
    for (int64_t j = 0; j < seen; ++j) {
      const Pairs pairs = Load<Pairs>(values + slots[j] * size + i);
      evens += Evens(pairs) * weights[j];
      odds += Odds(pairs) * weights[j];
    }
    for (int lane = 0; lane < kLanes; ++lane) {
      out[i + 2 * lane] = evens[lane] * scale;
      out[i + 2 * lane + 1] = odds[lane] * scale;
    }
  }
  for (; i < size; ++i) {
    float sum = 0;
    for (int64_t j = 0; j < seen; ++j) sum += weights[j] * Widen(values[slots[j] * size + i]);
    out[i] = sum * scale;
  }
}

// One head of one query; `out` has the queries' shape. A query that sees nothing gives zeros.
inline void AttendOne(const AttentionInputs& in, int64_t row, int64_t head, int64_t n, float* out,
                      float* query, float* scores, int32_t* slots) {
  const int64_t at = ((row * in.count + n) * in.heads + head) * in.size;
  const int64_t kv_at =
      (row * in.kv_heads + head / (in.heads / in.kv_heads)) * in.slots * in.size;
  const bool* mask = in.mask + (row * in.count + n) * in.slots;
  int64_t seen = 0;
  for (int64_t t = 0; t < in.slots; ++t) {
    if (t % 8 == 0 && t + 8 <= in.slots && Load<uint64_t>(mask + t) == 0) {
      t += 7;
    } else if (mask[t]) {
      slots[seen++] = t;
    }
  }
  if (seen == 0) return void(std::fill_n(out + at, in.size, 0.0f));

  // The weights have swept keys and values out of the cache since the last step.
  for (int64_t j = 0; j < std::min<int64_t>(seen, 8); ++j) {
    Prefetch(in.keys + kv_at + slots[j] * in.size, in.size * sizeof(Bf16));
  }
  std::copy_n(in.queries + at, in.size, query);
  for (int64_t i = 0; i + kSpan <= in.size; i += kSpan) {
    for (int lane = 0; lane < kLanes; ++lane) {
      query[i + lane] = in.queries[at + i + 2 * lane];
      query[i + kLanes + lane] = in.queries[at + i + 2 * lane + 1];
    }
  }
  const int64_t bias_at = ((row % in.bias_rows * in.heads + head) * in.count + n) * in.slots;
  float top = -INFINITY;
  for (int64_t j = 0; j < seen; ++j) {
    const int64_t slot_at = kv_at + slots[j] * in.size;
    if (n == 0) {
      Prefetch(in.keys + kv_at + slots[std::min(j + 8, seen - 1)] * in.size, in.size * sizeof(Bf16));
      Prefetch(in.values + slot_at, in.size * sizeof(Bf16));
    }
    scores[j] = Dot(query, in.keys + slot_at, in.size);
    if (in.bias) scores[j] += in.bias[bias_at + slots[j]];
    top = std::max(top, scores[j]);
  }
  float total = 0;
  for (int64_t j = 0; j < seen; ++j) total += scores[j] = std::exp(scores[j] - top);
  Mix(scores, slots, seen, in.values + kv_at, in.size, 1 / total, out + at);
}

inline void Attend(ThreadPool& pool, const AttentionInputs& in, float* out) {
  // Queries of one head are neighbours, so that they find its keys in cache.
  pool.Run(in.batch * in.heads * in.count, in.count, [&](int64_t begin, int64_t end) {
    std::vector<float> query(in.size), scores(in.slots);
    std::vector<int32_t> slots(in.slots);
    for (int64_t task = begin; task < end; ++task) {
      AttendOne(in, task / in.count / in.heads, task / in.count % in.heads, task % in.count, out,
                query.data(), scores.data(), slots.data());
    }
  });
}

}  // namespace specjax

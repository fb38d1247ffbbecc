// Writes and moves keys and values in a bfloat16 cache, in place. The rules are in store.py.
#pragma once

#include <cmath>

#include "simd.h"

namespace specjax {

struct CacheShape {
  int64_t batch, heads, slots, size;
};

// New keys and values are [batch][count][heads][size]; `first` is each row's first slot.
inline void StoreEntries(const CacheShape& cache, int64_t count, const int32_t* first,
                         const float* new_keys, const float* new_values, Bf16* keys, Bf16* values) {
  for (int64_t entry = 0; entry < cache.batch * count * cache.heads; ++entry) {
    const int64_t row = entry / cache.heads / count, head = entry % cache.heads;
    const int64_t slot = first[row] + entry / cache.heads % count;
    if (slot < 0 || slot >= cache.slots) continue;
    const int64_t from = entry * cache.size;
    const int64_t to = ((row * cache.heads + head) * cache.slots + slot) * cache.size;
    for (int64_t i = 0; i < cache.size; ++i) {
      const float key = new_keys[from + i], value = new_values[from + i];
      const bool finite = std::fabs(value) < INFINITY;
      keys[to + i] = Narrow(finite ? key : NAN);
      values[to + i] = Narrow(finite ? value : 0.0f);
    }
  }
}

// `path` is [batch][width]. It rises, so no entry is overwritten before it has been moved.
inline void MoveEntries(const CacheShape& cache, const int32_t* first, const int32_t* path,
                        int64_t width, const int32_t* count, Bf16* buffer) {
  for (int64_t head = 0; head < cache.batch * cache.heads; ++head) {
    const int64_t row = head / cache.heads;
    Bf16* const slots = buffer + head * cache.slots * cache.size;
    for (int64_t i = 0; i < width && i < count[row]; ++i) {
      const int64_t to = first[row] + i, from = int64_t{first[row]} + path[row * width + i];
      if (to < 0 || from <= to || from >= cache.slots) continue;
      std::memcpy(slots + to * cache.size, slots + from * cache.size, cache.size * sizeof(Bf16));
    }
  }
}

}  // namespace specjax

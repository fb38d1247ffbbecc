// Vector types as wide as the processor's registers, and bfloat16 conversions.
#pragma once

#include <cstdint>
#include <cstring>

namespace specjax {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

using Bf16 = uint16_t;
typedef float Floats __attribute__((vector_size(4 * kLanes)));
// Two bfloat16 values a lane: the even-numbered one in the low half, the odd one in the high.
typedef uint32_t Pairs __attribute__((vector_size(4 * kLanes)));

template <typename T>
inline T Load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

inline Floats Evens(Pairs pairs) { return (Floats)(pairs << 16); }
inline Floats Odds(Pairs pairs) { return (Floats)(pairs & 0xffff0000u); }

inline float SumLanes(Floats value) {
  typedef float Quad __attribute__((vector_size(16)));
  Quad sum = Load<Quad>(&value);
  for (int lane = 4; lane < kLanes; lane += 4) {
    sum += Load<Quad>(reinterpret_cast<const float*>(&value) + lane);
  }
  return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

// Asks for `bytes` bytes, `ahead` bytes past `from`. They need not exist.
inline void Prefetch(const void* from, int64_t bytes, int64_t ahead = 0) {
  for (int64_t line = 0; line < bytes; line += 64) {
    const uintptr_t address = reinterpret_cast<uintptr_t>(from) + ahead + line;
    __builtin_prefetch(reinterpret_cast<const void*>(address));
  }
}

inline float Widen(Bf16 value) {
  const uint32_t bits = uint32_t{value} << 16;
  return Load<float>(&bits);
}

// To nearest, ties to even. A NaN is kept apart, as the carry could turn it into a number.
inline Bf16 Narrow(float value) {
  const uint32_t bits = Load<uint32_t>(&value);
  return value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

}  // namespace specjax

// Vector types as wide as the processor's registers, and bfloat16 conversions.
#pragma once

#include <cstdint>
#include <cstring>
#include <initializer_list>
#include <utility>

namespace specjax {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int kRegisters = 32;
#else
constexpr int kRegisters = 16;
#endif

constexpr int kSpan = 2 * kLanes;  // bfloat16 values in one register.

using Bf16 = uint16_t;
typedef float Floats __attribute__((vector_size(4 * kLanes)));
// Two bfloat16 values a lane: the even-numbered one in the low half, the odd one in the high.
typedef uint32_t Pairs __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef int8_t Bytes __attribute__((vector_size(kLanes)));

constexpr float kRounder = 12582912.0f;  // Adding 1.5 * 2^23 leaves the nearest whole number.

constexpr int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }

template <typename T>
inline T Load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

inline Floats Evens(Pairs pairs) { return (Floats)(pairs << 16); }
inline Floats Odds(Pairs pairs) { return (Floats)(pairs & 0xffff0000u); }

// The first `count` values, then zeros.
template <typename T, typename Element>
inline T LoadSome(const Element* from, int64_t count) {
  if (count >= int64_t{sizeof(T) / sizeof(Element)}) return Load<T>(from);
  T value = {};
  if (count > 0) std::memcpy(&value, from, count * sizeof(Element));
  return value;
}

inline void StoreSome(float* to, int64_t count, Floats values) {
  if (count >= kLanes) return static_cast<void>(std::memcpy(to, &values, sizeof values));
  if (count > 0) std::memcpy(to, &values, count * sizeof(float));
}

// As bits, which order like the values do, with a NaN above them all.
inline Ints Magnitude(Floats values) { return (Ints)values & 0x7fffffff; }
inline Ints Larger(Ints a, Ints b) { return a > b ? a : b; }

// Each lane gets the value of the one whose number differs from its own in the bit kBit.
template <int kBit, size_t... kLane>
inline Ints Swapped(Ints a, std::index_sequence<kLane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, a, (kLane ^ kBit)...);
#else
  return __builtin_shuffle(a, Ints{(kLane ^ kBit)...});
#endif
}

// Combines all lanes, in as many steps as their number has bits.
template <int kBit = kLanes / 2, typename Combine>
inline int32_t Reduce(Ints a, Combine combine) {
  a = combine(a, Swapped<kBit>(a, std::make_index_sequence<kLanes>()));
  if constexpr (kBit > 1) return Reduce<kBit / 2>(a, combine);
  return a[0];
}

inline float Largest(Ints magnitudes) {
  const int32_t bits = Reduce(magnitudes, [](Ints a, Ints b) { return Larger(a, b); });
  return Load<float>(&bits);
}

inline int32_t Total(Ints values) {
  return Reduce(values, [](Ints a, Ints b) { return a + b; });
}

inline float Total(Floats values) {
  float total = values[0];
  for (int lane = 1; lane < kLanes; ++lane) total += values[lane];
  return total;
}

// The nearest whole numbers to values / scale, where none is above 127 scales.
inline Ints Steps(Floats values, float scale) {
  const Floats shifted = values * (scale > 1e-30f ? 1 / scale : 0) + kRounder;
  return (Ints)((Pairs)shifted - (Pairs)(Floats{} + kRounder));
}

// For whole numbers that fit in a byte. GCC narrows to a quarter one lane at a time, but not to half.
template <typename To>
inline To Converted(Ints values) {
  typedef int16_t Shorts __attribute__((vector_size(2 * kLanes)));
  if constexpr (sizeof(To) == sizeof(Ints)) return __builtin_convertvector(values, To);
  return __builtin_convertvector(__builtin_convertvector(values, Shorts), To);
}

// a0 b0 a1 b1 ..., from lane kFrom on.
template <int kFrom, size_t... kLane>
inline Pairs Interleave(Pairs a, Pairs b, std::index_sequence<kLane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, (kFrom + kLane / 2 + kLane % 2 * kLanes)...);
#else
  return __builtin_shuffle(a, b, Pairs{(kFrom + kLane / 2 + kLane % 2 * kLanes)...});
#endif
}

inline void Transpose(Pairs (&rows)[kLanes]) {
  constexpr auto lanes = std::make_index_sequence<kLanes>();
#pragma GCC unroll 4
  for (int pass = 0; pass < __builtin_ctz(kLanes); ++pass) {
    Pairs mixed[kLanes];
#pragma GCC unroll 8
    for (int i = 0; i < kLanes / 2; ++i) {
      mixed[2 * i] = Interleave<0>(rows[i], rows[i + kLanes / 2], lanes);
      mixed[2 * i + 1] = Interleave<kLanes / 2>(rows[i], rows[i + kLanes / 2], lanes);
    }
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) rows[i] = mixed[i];
  }
}

// e^x for x <= 0, to about float32's precision: 2^n times a Taylor series. Keeps a NaN.
inline Floats Exp(Floats x) {
  const Floats shifted = x * 1.44269504f + kRounder, n = shifted - kRounder;
  const Floats r = x - n * 0.693359375f + n * 2.12194440e-4f;  // ln 2, in two parts.
  Floats series = r * (1.0f / 720) + 1.0f / 120;
  for (float term : {1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) series = series * r + term;
  return x < -87.0f ? Floats{} : series * (Floats)(((Pairs)shifted + 127) << 23);
}

// Asks for `bytes` bytes, `ahead` bytes past `from`. They need not exist. Unless it is inlined at
// once, GCC takes it for a function with no effect, and drops it.
template <int kLocality = 3>
__attribute__((always_inline)) inline void Prefetch(const void* from, int64_t bytes,
                                                    int64_t ahead = 0) {
  for (int64_t line = 0; line < bytes; line += 64) {
    const uintptr_t address = reinterpret_cast<uintptr_t>(from) + ahead + line;
    __builtin_prefetch(reinterpret_cast<const void*>(address), 0, kLocality);
  }
}

// Makes the compiler load from a pointer again. Keeping what it loaded would push sums out of registers.
template <typename T>
__attribute__((always_inline)) inline T* Hidden(T* pointer) {
  asm volatile("" : "+r"(pointer));
  return pointer;
}

// Brings weights from memory ahead of their reader. If several tiles read each panel, each fetches
// its share of the next one, so that memory and arithmetic are busy at the same time.
struct Stream {
  uintptr_t at;
  uintptr_t stride;  // For each step of the reader.

  // Zen 5 does best with one plain stream. Older cores fetch faster from several pages at once, so
  // the next few are asked for by turns.
  template <int kBytes>
  __attribute__((always_inline)) void Fetch(const void* reading, uintptr_t apart = 0) const {
    constexpr uintptr_t kPage = 4096;
    const void* const from = reinterpret_cast<const void*>(at + apart);
#if defined(__SSE4A__) && defined(__AVX512F__)  // AMD, from Zen 4 on.
    Prefetch(from, kBytes, kPage);
#else
    constexpr uintptr_t kPages = 4, kWindow = kPages * kPage;
    const uintptr_t within = (at + apart) % kWindow, step = within / kBytes;
    Prefetch<2>(from, kBytes, kWindow - within + step % kPages * kPage + step / kPages * kBytes);
    Prefetch(reading, kBytes, 512);
#endif
  }

  template <int kBytes>
  __attribute__((always_inline)) void Step(const void* reading) {
    Fetch<kBytes>(reading);
    at += stride;
  }
};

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

// bfloat16 weights, times inputs rounded to bfloat16, summed in float32.
//
// A panel is [pair of inputs][column][2], and a tile of inputs is [span of inputs][row][kSpan].
#pragma once

#include "simd.h"

#if defined(__AVX512BF16__)
#include <immintrin.h>
#endif

namespace specjax {

constexpr int kPanelWidth = 2 * kLanes;
constexpr int kStepBytes = 4 * kPanelWidth;  // One word of every column.

struct Bf16Format {
#if defined(__AVX512BF16__)
  static constexpr const char* kInstructions = "avx512-bf16";
  static constexpr int kTileRows = 14;  // Two sums a row, in 32 registers.
  static constexpr int kTwoPanelRows = 0;
  using Input = Bf16;
  static Input ToInput(float value) { return Narrow(value); }
  static void StoreSpan(Pairs span, Input* to) { std::memcpy(to, &span, sizeof span); }
  static constexpr int kProducts = 2 * kLanes;  // In a MultiplyAdd, which only measures the peak.
  static Floats MultiplyAdd(Floats sum, Floats x) { return _mm512_dpbf16_ps(sum, (__m512bh)x, (__m512bh)x); }

  template <int kRows>
  static void Accumulate(Floats (&sums)[kRows][2], const char* weights, const Input* x) {
    const Pairs left = Load<Pairs>(weights), right = Load<Pairs>(weights + sizeof(Pairs));
#pragma GCC unroll 16
    for (int row = 0; row < kRows; ++row) {
      const Pairs pair = Pairs{} + Load<uint32_t>(x + kSpan * row);
      sums[row][0] = _mm512_dpbf16_ps(sums[row][0], (__m512bh)left, (__m512bh)pair);
      sums[row][1] = _mm512_dpbf16_ps(sums[row][1], (__m512bh)right, (__m512bh)pair);
    }
  }
#else
  static constexpr const char* kInstructions = "portable";
  static constexpr int kTileRows = kRegisters == 32 ? 12 : 6;  // Two sums a row.
  // Narrow sums for so few rows cannot hide the adder's latency, unless two panels run side by side.
  static constexpr int kTwoPanelRows = kLanes == 16 ? 0 : 2;
  using Input = float;
  static Input ToInput(float value) { return Widen(Narrow(value)); }
  static void StoreSpan(Pairs span, Input* to) {
    constexpr auto lanes = std::make_index_sequence<kLanes>();
    const Pairs evens = (Pairs)Evens(span), odds = (Pairs)Odds(span);
    const Pairs both[] = {Interleave<0>(evens, odds, lanes), Interleave<kLanes / 2>(evens, odds, lanes)};
    std::memcpy(to, both, sizeof both);
  }
  static constexpr int kProducts = kLanes;
  static Floats MultiplyAdd(Floats sum, Floats x) { return sum * x + x; }

  template <int kRows>
  static void Accumulate(Floats (&sums)[kRows][2], const char* weights, const Input* x) {
#pragma GCC unroll 2
    for (int odd = 0; odd < 2; ++odd) {
      // Hides that both halves load the same words: keeping them would push sums out of registers.
      asm("" : "+r"(weights));
      const Pairs left = Load<Pairs>(weights), right = Load<Pairs>(weights + sizeof(Pairs));
      const Floats a = odd ? Odds(left) : Evens(left), b = odd ? Odds(right) : Evens(right);
#pragma GCC unroll 16
      for (int row = 0; row < kRows; ++row) {
        sums[row][0] += a * x[kSpan * row + odd];
        sums[row][1] += b * x[kSpan * row + odd];
      }
    }
  }
#endif

  static int64_t Words(int64_t inputs) { return CeilDiv(inputs, 2); }  // In a column.
  static int64_t RowBytes(int64_t inputs) { return CeilDiv(inputs, kSpan) * kSpan * sizeof(Input); }

  static float Weight(const char* word, int64_t input) {
    return Widen(Load<Bf16>(word + input / 2 * kStepBytes + input % 2 * sizeof(Bf16)));
  }

  // Rounds one row into its place in a tile of `rows`, and pads it with zeros to whole spans.
  static void PackRow(const float* __restrict from, int64_t inputs, int row, int rows, char* tile) {
    Input* __restrict to = reinterpret_cast<Input*>(tile) + row * kSpan;
    for (; inputs >= kSpan; inputs -= kSpan, from += kSpan, to += rows * kSpan) {
#pragma GCC unroll 1  // Or it is unrolled before it can be vectorised.
      for (int i = 0; i < kSpan; ++i) to[i] = ToInput(from[i]);
    }
    for (int i = 0; inputs > 0 && i < kSpan; ++i) to[i] = ToInput(i < inputs ? from[i] : 0);
  }

  template <int kPanels, int kRows>
  __attribute__((always_inline)) static void Sum(Floats (&sums)[kPanels][kRows][2], const char* tile,
                                                 const char* panel, int64_t apart, int64_t words,
                                                 Stream ahead) {
    for (int64_t pair = 0; pair < words; ++pair, panel += kStepBytes, ahead.at += ahead.stride) {
      const Input* x = reinterpret_cast<const Input*>(tile) + (pair & -kLanes) * 2 * kRows +
                       (pair & (kLanes - 1)) * 2;
#pragma GCC unroll 4
      for (int p = 0; p < kPanels; ++p) {
        ahead.Fetch<kStepBytes>(panel + p * apart, p * apart);
        Accumulate<kRows>(sums[p], panel + p * apart, x);
      }
    }
  }
};

}  // namespace specjax

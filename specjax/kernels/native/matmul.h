// out = x @ weights.T: inputs rounded to bfloat16, sums in float32.
//
// Weights come packed as [panel][pair of inputs][column of the panel][2], so a panel is one stream
// of memory, read once for a whole tile of rows. Every output is summed in input order, so a row's
// result does not depend on the rows beside it or on the number of threads.
#pragma once

#include <algorithm>
#include <vector>

#include "simd.h"
#include "thread_pool.h"

#if defined(__AVX512BF16__)
#include <immintrin.h>
#endif

namespace specjax {

constexpr int kPanelWidth = 2 * kLanes;
constexpr int kPrefetchBytes = 2048;
constexpr int kBlockRows = 96;          // Rows whose inputs stay in cache while weights stream by.
constexpr int kGrainBytes = 16 * 1024;  // Fewer weights than this are not worth another thread.

#if defined(__AVX512BF16__)

constexpr const char* kInstructionSet = "avx512-bf16";
constexpr int kTileRows = 14;  // Two sums a row, in 32 registers.
constexpr int kTwoPanelRows = 0;
using Input = Bf16;
inline Input ToInput(float value) { return Narrow(value); }

template <int kRows>
inline void Accumulate(Floats (&sums)[kRows][2], const Bf16* weights, const Input* x) {
  const Pairs left = Load<Pairs>(weights), right = Load<Pairs>(weights + kPanelWidth);
#pragma GCC unroll 16
  for (int row = 0; row < kRows; ++row) {
    const Pairs pair = Pairs{} + Load<uint32_t>(x + kSpan * row);
    sums[row][0] = _mm512_dpbf16_ps(sums[row][0], (__m512bh)left, (__m512bh)pair);
    sums[row][1] = _mm512_dpbf16_ps(sums[row][1], (__m512bh)right, (__m512bh)pair);
  }
}

#else

constexpr const char* kInstructionSet = "portable";
#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int kTileRows = 12;  // Two sums a row, in 32 registers.
#else
constexpr int kTileRows = 6;  // In 16.
#endif
// So few rows have too few sums to hide the adder's latency, unless two panels run side by side.
constexpr int kTwoPanelRows = 2;
using Input = float;
inline Input ToInput(float value) { return Widen(Narrow(value)); }

template <int kRows>
inline void Accumulate(Floats (&sums)[kRows][2], const Bf16* weights, const Input* x) {
#pragma GCC unroll 2
  for (int odd = 0; odd < 2; ++odd) {
    // Hides that both halves load the same words: keeping them would push sums out of registers.
    asm("" : "+r"(weights));
    const Pairs left = Load<Pairs>(weights), right = Load<Pairs>(weights + kPanelWidth);
    const Floats a = odd ? Odds(left) : Evens(left), b = odd ? Odds(right) : Evens(right);
#pragma GCC unroll 16
    for (int row = 0; row < kRows; ++row) {
      sums[row][0] += a * x[kSpan * row + odd];
      sums[row][1] += b * x[kSpan * row + odd];
    }
  }
}

#endif

// A few rows that share one read of the weights.
struct Tile {
  int rows;
  const Input* x;     // [span of inputs][row][kSpan]
  float* const* out;  // [row] -> [column]
};

struct PackedWeights {
  const Bf16* data;
  int64_t pairs, columns;

  int64_t panels() const { return (columns + kPanelWidth - 1) / kPanelWidth; }
  int64_t panel_size() const { return pairs * kPanelWidth * 2; }

  // The weights of one output, clamped to those that exist: an embedding.
  void CopyColumn(int64_t column, int64_t inputs, float* out) const {
    column = std::clamp<int64_t>(column, 0, columns - 1);
    const Bf16* from = data + column / kPanelWidth * panel_size() + column % kPanelWidth * 2;
    for (int64_t i = 0; i < inputs; ++i) out[i] = Widen(from[i / 2 * kPanelWidth * 2 + i % 2]);
  }
};

// Out of line, or the compiler keeps the sums in memory for the whole loop.
__attribute__((noinline)) inline void Store(float* out, int64_t room, Floats left, Floats right) {
  const Floats both[2] = {left, right};
  if (room >= kPanelWidth) {
    std::memcpy(out, both, sizeof both);
  } else {
    std::memcpy(out, both, room * sizeof(float));
  }
}

template <int kRows, int kPanels>
void MultiplyPanels(const Tile& tile, const PackedWeights& weights, int64_t panel, int64_t apart) {
  Floats sums[kPanels][kRows][2] = {};
  const Bf16* stream = weights.data + panel * weights.panel_size();
  const int64_t stride = apart * weights.panel_size();
  for (int64_t pair = 0; pair < weights.pairs; ++pair, stream += 2 * kPanelWidth) {
    const Input* x = tile.x + (pair & -kLanes) * 2 * kRows + (pair & (kLanes - 1)) * 2;
#pragma GCC unroll 2
    for (int p = 0; p < kPanels; ++p) {
      Prefetch(stream + p * stride, 2 * kPanelWidth * sizeof(Bf16), kPrefetchBytes);
      Accumulate<kRows>(sums[p], stream + p * stride, x);
    }
  }
#pragma GCC unroll 2
  for (int p = 0; p < kPanels; ++p) {
    const int64_t column = (panel + p * apart) * kPanelWidth;
#pragma GCC unroll 16
    for (int row = 0; row < kRows; ++row) {
      Store(tile.out[row] + column, weights.columns - column, sums[p][row][0], sums[p][row][1]);
    }
  }
}

template <int kRows = kTileRows>
void MultiplyTile(const Tile& tile, const PackedWeights& weights, int64_t begin, int64_t end) {
  if constexpr (kRows > 1) {
    if (tile.rows < kRows) return MultiplyTile<kRows - 1>(tile, weights, begin, end);
  }
  if constexpr (kRows <= kTwoPanelRows) {
    const int64_t half = (end - begin) / 2;
    for (int64_t i = 0; i < half; ++i) MultiplyPanels<kRows, 2>(tile, weights, begin + i, half);
    begin += 2 * half;
  }
  for (; begin < end; ++begin) MultiplyPanels<kRows, 1>(tile, weights, begin, 0);
}

// Rounds one row into its place in a tile of `rows`, and pads it with zeros to whole spans.
inline void PackRow(const float* __restrict from, int64_t inputs, int rows, Input* __restrict to) {
  for (; inputs >= kSpan; inputs -= kSpan, from += kSpan, to += rows * kSpan) {
#pragma GCC unroll 1  // Or it is unrolled before it can be vectorised.
    for (int i = 0; i < kSpan; ++i) to[i] = ToInput(from[i]);
  }
  for (int i = 0; inputs > 0 && i < kSpan; ++i) to[i] = ToInput(i < inputs ? from[i] : 0);
}

// Multiplies up to kBlockRows rows, split into tiles of nearly equal size.
inline void MultiplyBlock(ThreadPool& pool, const float* const* x, float* const* out, int rows,
                          int64_t inputs, const PackedWeights& weights) {
  static thread_local std::vector<Input> scratch;
  const int64_t padded = (inputs + kSpan - 1) / kSpan * kSpan;
  scratch.resize(std::max<size_t>(scratch.size(), rows * padded));
  Input* const packed = scratch.data();  // The caller's, also on the other threads.
  const int count = (rows + kTileRows - 1) / kTileRows;
  Tile tiles[kBlockRows];
  pool.Run(count, 1, [&](int64_t begin, int64_t end) {
    for (int t = begin; t < end; ++t) {
      const int first = t * rows / count, size = (t + 1) * rows / count - first;
      tiles[t] = {size, packed + first * padded, out + first};
      for (int row = 0; row < size; ++row) {
        PackRow(x[first + row], inputs, size, packed + first * padded + row * kSpan);
      }
    }
  });
  const int64_t grain = std::max<int64_t>(2, kGrainBytes / (weights.panel_size() * sizeof(Bf16)));
  pool.Run(weights.panels(), grain, [&](int64_t begin, int64_t end) {
    const int64_t step = count == 1 ? end - begin : 1;  // Later tiles find the panel in cache.
    for (int64_t panel = begin; panel < end; panel += step) {
      for (int t = 0; t < count; ++t) MultiplyTile(tiles[t], weights, panel, panel + step);
    }
  });
}

inline bool IsZero(const float* row, int64_t size) {
  return std::all_of(row, row + size, [](float value) { return value == 0; });
}

// x is [rows][inputs] and out is [rows][columns]. Rows of zeros cost nothing: the models zero
// their padding, so a bucket's unused positions and a batch's finished rows are free.
inline void Matmul(ThreadPool& pool, const float* x, const Bf16* packed, float* out, int64_t rows,
                   int64_t inputs, int64_t columns) {
  const PackedWeights weights{packed, (inputs + 1) / 2, columns};
  const float* block_x[kBlockRows];
  float* block_out[kBlockRows];
  int size = 0;
  for (int64_t row = 0; row < rows; ++row, x += inputs, out += columns) {
    if (IsZero(x, inputs)) {
      std::fill_n(out, columns, 0.0f);
    } else {
      block_x[size] = x;
      block_out[size++] = out;
    }
    if (size == kBlockRows || (size > 0 && row + 1 == rows)) {
      MultiplyBlock(pool, block_x, block_out, size, inputs, weights);
      size = 0;
    }
  }
}

}  // namespace specjax

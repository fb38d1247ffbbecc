// A matmul and its two gradients, for float32 weights that change at every step.
//
// Each packs one side as `Matmul` wants it, so inputs are rounded to bfloat16 and sums are float32,
// as in an accelerator's mixed precision; and rows of zeros, which is what padding is, cost nothing.
#pragma once

#include <vector>

#include "matmul.h"
#include "pack.h"

namespace specjax {

struct Matrix {
  const float* data;
  int64_t rows, columns;

  const float* row(int64_t index) const { return data + index * columns; }
};

inline uint32_t Paired(float even, float odd) { return Narrow(even) | uint32_t{Narrow(odd)} << 16; }

// Packed weights, valid until this thread packs again. `fill(panel, its first column, its width)`.
template <typename Fill>
const Bf16* Packed(ThreadPool& pool, int64_t inputs, int64_t columns, Fill fill) {
  static thread_local std::vector<Pairs> scratch;
  const int64_t panels = CeilDiv(columns, kPanelWidth), pairs = Bf16Format::Words(inputs);
  scratch.resize(std::max<size_t>(scratch.size(), panels * pairs * 2));
  uint32_t* const words = reinterpret_cast<uint32_t*>(scratch.data());
  pool.Run(panels, 1, [&](int64_t begin, int64_t end) {
    for (int64_t first = begin * kPanelWidth; first < end * kPanelWidth; first += kPanelWidth) {
      fill(words + first * pairs, first, std::min<int64_t>(kPanelWidth, columns - first));
    }
  });
  return reinterpret_cast<const Bf16*>(words);
}

// For a sum over `rows`, each of `columns` values.
inline const Bf16* PackRows(ThreadPool& pool, const std::vector<const float*>& rows,
                            int64_t columns) {
  const int64_t count = rows.size();
  return Packed(pool, count, columns, [&](uint32_t* panel, int64_t first, int64_t width) {
    const float nothing[kPanelWidth] = {};
    for (int64_t i = 0; i < count; i += 2, panel += kPanelWidth) {
      const float *even = rows[i] + first, *odd = i + 1 < count ? rows[i + 1] + first : nothing;
      for (int64_t c = 0; c < width; ++c) panel[c] = Paired(even[c], odd[c]);
    }
  });
}

// out = x @ weights.T
inline void Forward(ThreadPool& pool, Matrix x, Matrix weights, float* out) {
  const int64_t inputs = x.columns;
  const auto fill = [&](uint32_t* panel, int64_t first, int64_t width) {
    PackBf16Panel(weights.row(first), width, inputs, panel);
  };
  Matmul(pool, x.data, Packed(pool, inputs, weights.rows, fill), out, x.rows, inputs, weights.rows);
}

// out = gradient @ weights
inline void InputGradient(ThreadPool& pool, Matrix gradient, Matrix weights, float* out) {
  std::vector<const float*> rows(weights.rows);
  for (int64_t i = 0; i < weights.rows; ++i) rows[i] = weights.row(i);
  Matmul(pool, gradient.data, PackRows(pool, rows, weights.columns), out, gradient.rows,
         weights.rows, weights.columns);
}

// out = gradient.T @ x
inline void WeightGradient(ThreadPool& pool, Matrix gradient, Matrix x, float* out) {
  std::vector<const float*> gradients, inputs;
  for (int64_t i = 0; i < x.rows; ++i) {
    if (IsZero(gradient.row(i), gradient.columns)) continue;
    gradients.push_back(gradient.row(i));
    inputs.push_back(x.row(i));
  }
  const int64_t live = inputs.size();
  const Bf16* packed = PackRows(pool, inputs, x.columns);
  std::vector<float> turned(kBlockRows * live);
  for (int64_t first = 0; first < gradient.columns; first += kBlockRows) {
    const int64_t count = std::min<int64_t>(kBlockRows, gradient.columns - first);
    pool.Run(live, 64, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        for (int64_t c = 0; c < count; ++c) turned[c * live + i] = gradients[i][first + c];
      }
    });
    Matmul(pool, turned.data(), packed, out + first * x.columns, count, live, x.columns);
  }
}

}  // namespace specjax

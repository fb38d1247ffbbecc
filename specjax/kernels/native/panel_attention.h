// Attention to all of an encoder's keys, as two of the bfloat16 matmuls. See panel_attention.py.
//
// Every sum runs in order, so a query's result does not depend on the other queries in the pass.
#pragma once

#include <cmath>
#include <vector>

#include "pack.h"
#include "thread_pool.h"

namespace specjax {

// A head's keys are panels of slots: the even slots in the left half, and the odd ones in the right.
// Its values are panels of elements. `slots` and `padded` are whole numbers of panels.
struct PanelShape {
  int64_t batch, heads, slots, padded;
  int64_t count, size;  // Of the new keys, or of the queries; and a head's size without padding.

  int64_t Words() const { return slots * padded / 2; }  // In one head.
  // Where a head's vector starts, in an array [batch][count][heads][size].
  int64_t At(int64_t head, int64_t n) const {
    return ((head / heads * count + n) * heads + head % heads) * size;
  }
};

// To nearest, for numbers that are finite or whose result is not used.
inline Pairs Paired(Floats evens, Floats odds) {
  const auto rounded = [](Floats x) { return (Pairs)x + 0x7fff + ((Pairs)x >> 16 & 1); };
  return rounded(evens) >> 16 | (rounded(odds) & 0xffff0000u);
}

inline void PackPanels(ThreadPool& pool, const PanelShape& shape, const float* new_keys,
                       const float* new_values, uint32_t* keys, uint32_t* values) {
  const int64_t panels = shape.slots / kPanelWidth;
  pool.Run(shape.batch * panels, 1, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin * shape.heads; task < end * shape.heads; ++task) {
      const int64_t head = task / shape.heads / panels * shape.heads + task % shape.heads;
      const int64_t first = task / shape.heads % panels * kPanelWidth;
      const auto room = [&](int64_t slot, int64_t i) { return slot < shape.count ? shape.size - i : 0; };
      uint32_t* const panel = keys + head * shape.Words() + first * shape.padded / 2;
      FillPanel(panel, shape.padded / 2, kPanelWidth, [&](int64_t column, int64_t word) {
        const int64_t slot = first + column % kLanes * 2 + column / kLanes;
        return Rounded(new_keys + shape.At(head, slot) + 2 * word, room(slot, 2 * word));
      });
      for (int64_t slot = first; slot < first + kPanelWidth; slot += 2) {
        for (int64_t i = 0; i < shape.padded; i += kLanes) {
          const auto load = [&](int64_t n) {
            const Floats x = LoadSome<Floats>(new_values + shape.At(head, n) + i, room(n, i));
            return x == x ? x : Floats{} + NAN;  // Rounding could carry out of another NaN.
          };
          const Pairs both = Paired(load(slot), load(slot + 1));
          const int64_t word = (i / kPanelWidth * shape.slots + slot) / 2 * kPanelWidth + i % kPanelWidth;
          std::memcpy(values + head * shape.Words() + word, &both, sizeof both);
        }
      }
    }
  });
}

// A few queries that share one read of a head's keys and values.
struct QueryTile {
  const char *keys, *values;
  int64_t slots, padded, size;
  int64_t length;  // The slots that they attend to.
  int count;
  const float* queries[Bf16Format::kTileRows];
  float* outs[Bf16Format::kTileRows];

  template <int kRows = Bf16Format::kTileRows>
  void Attend() const {
    if constexpr (kRows > 1) {
      if (count < kRows) return Attend<kRows - 1>();
    }
    using Input = Bf16Format::Input;
    static thread_local std::vector<Floats> scratch;
    const int64_t panels = CeilDiv(length, kPanelWidth), vectors = 2 * kRows * panels;
    scratch.resize(std::max<size_t>(scratch.size(), 2 * vectors + kRows * padded / kLanes));
    Floats* const scores = scratch.data();  // [panel][row][2]
    Input* const weights = reinterpret_cast<Input*>(scores + vectors);  // As a tile of inputs.
    char* const tile = reinterpret_cast<char*>(scores + 2 * vectors);

    for (int row = 0; row < kRows; ++row) Bf16Format::PackRow(queries[row], size, row, kRows, tile);
    for (int64_t panel = 0; panel < panels; ++panel) {
      Multiply<kRows>(tile, keys + panel * padded / 2 * kStepBytes, padded / 2, scores + 2 * kRows * panel);
    }
    float totals[kRows];
    for (int row = 0; row < kRows; ++row) {
      totals[row] = Exponentiate(scores + 2 * row, panels, kRows, weights + row * kSpan);
    }
    for (int64_t i = 0; i < size; i += kPanelWidth) {
      Floats sums[2 * kRows];
      Multiply<kRows>(reinterpret_cast<char*>(weights), values + i * slots * sizeof(Bf16), panels * kLanes, sums);
      for (int half = 0; half < 2 * kRows; ++half) {
        const int64_t at = i + half % 2 * kLanes;
        StoreSome(outs[half / 2] + at, size - at, sums[half] / totals[half / 2]);
      }
    }
  }

  template <int kRows>
  __attribute__((noinline)) static void Multiply(const char* tile, const char* panel, int64_t words,
                                                 Floats* out) {
    Floats sums[1][kRows][2] = {};
    Bf16Format::Sum(sums, tile, panel, 0, words, {uintptr_t(panel), kStepBytes});
#pragma GCC unroll 32
    for (int i = 0; i < 2 * kRows; ++i) out[i] = sums[0][i / 2][i % 2];
  }

  // One row's scores become softmax weights that are not yet divided by their sum, which it returns.
  float Exponentiate(Floats* scores, int64_t panels, int rows, Bf16Format::Input* weights) const {
    for (int64_t slot = length; slot < panels * kPanelWidth; ++slot) {
      scores[2 * rows * (panels - 1) + slot % 2][slot % kPanelWidth / 2] = -INFINITY;
    }
    Floats tops = Floats{} - INFINITY, total = {};
    for (int64_t at = 0; at < 2 * rows * panels; at += 2 * rows) {
      const Floats larger = scores[at] > scores[at + 1] ? scores[at] : scores[at + 1];
      tops = larger > tops ? larger : tops;
    }
    float top = tops[0];
    for (int lane = 1; lane < kLanes; ++lane) top = std::max(top, float{tops[lane]});
    for (int64_t at = 0; at < 2 * rows * panels; at += 2 * rows) {
      const Floats evens = Exp(scores[at] - top), odds = Exp(scores[at + 1] - top);
      total += evens + odds;
      Bf16Format::StoreSpan(Paired(evens, odds), weights + at * kLanes);
    }
    return Total(total);
  }
};

// `out` has the queries' shape. A query that is not `real`, or that has no keys, gives zeros.
inline void AttendToPanels(ThreadPool& pool, const PanelShape& shape, const float* queries,
                           const uint32_t* keys, const uint32_t* values, const bool* real,
                           const int32_t* lengths, float* out) {
  const int64_t pieces = CeilDiv(shape.count, Bf16Format::kTileRows);
  pool.Run(shape.batch * shape.heads * pieces, 1, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t head = task / pieces, piece = task % pieces, row = head / shape.heads;
      QueryTile tile = {reinterpret_cast<const char*>(keys + head * shape.Words()),
                        reinterpret_cast<const char*>(values + head * shape.Words()),
                        shape.slots, shape.padded, shape.size,
                        std::clamp<int64_t>(lengths[row], 0, shape.slots), 0};
      for (int64_t n = piece * shape.count / pieces; n < (piece + 1) * shape.count / pieces; ++n) {
        if (tile.length > 0 && real[row * shape.count + n]) {
          tile.queries[tile.count] = queries + shape.At(head, n);
          tile.outs[tile.count++] = out + shape.At(head, n);
        } else {
          std::fill_n(out + shape.At(head, n), shape.size, 0.0f);
        }
      }
      if (tile.count > 0) tile.Attend();
    }
  });
}

}  // namespace specjax

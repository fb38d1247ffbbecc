// Lays out [column][input] weights, in float32 or bfloat16, as the formats' panels.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "int8_format.h"

namespace specjax {

// `words(column, first)` gives a vector of a column's words, from its word `first` on.
template <typename Words>
void FillPanel(uint32_t* panel, int64_t count, int64_t width, Words words) {
  for (int64_t half = 0; half < kPanelWidth; half += kLanes) {
    for (int64_t first = 0; first < count; first += kLanes) {
      Pairs block[kLanes] = {};
      for (int64_t c = 0; c < std::min<int64_t>(kLanes, width - half); ++c) {
        block[c] = words(half + c, first);
      }
      Transpose(block);
      for (int64_t word = 0; word < kLanes && first + word < count; ++word) {
        std::memcpy(panel + (first + word) * kPanelWidth + half, &block[word], sizeof(Pairs));
      }
    }
  }
}

// A span of values, of which `count` exist.
inline Pairs Rounded(const Bf16* from, int64_t count) { return LoadSome<Pairs>(from, count); }
inline Pairs Rounded(const float* from, int64_t count) {
  struct Span {
    float values[kSpan];
  };
  const Span span = LoadSome<Span>(from, count);
  Bf16 rounded[kSpan];
#pragma GCC unroll 1  // Or it is unrolled before it can be vectorised.
  for (int i = 0; i < kSpan; ++i) rounded[i] = Narrow(span.values[i]);
  return Load<Pairs>(rounded);
}

inline Floats Widened(const float* from, int64_t count) { return LoadSome<Floats>(from, count); }
inline Floats Widened(const Bf16* from, int64_t count) {
  typedef Bf16 Halves __attribute__((vector_size(2 * kLanes)));
  return Evens(__builtin_convertvector(LoadSome<Halves>(from, count), Pairs));
}

// `from` holds the panel's `width` columns.
template <typename Element>
void PackBf16Panel(const Element* from, int64_t width, int64_t inputs, uint32_t* panel) {
  FillPanel(panel, Bf16Format::Words(inputs), width, [=](int64_t column, int64_t word) {
    return Rounded(from + column * inputs + 2 * word, inputs - 2 * word);
  });
}

// A column's largest weight becomes 127 steps of 255. Each group gets the least step that holds it.
template <typename Element>
void PackInt8Panel(const Element* from, int64_t width, int64_t inputs, uint32_t* panel,
                   float* scales) {
  constexpr int kGroup = Int8Format::kGroup, kBlockBytes = 4 + 4 * kGroup;
  const int64_t groups = CeilDiv(inputs, kGroup), words = Int8Format::Words(inputs);
  std::vector<uint32_t> columns(width * words);
  std::vector<float> tops(groups);
  for (int64_t column = 0; column < width; ++column) {
    const auto load = [&](int64_t i) { return Widened(from + column * inputs + i, inputs - i); };
    Ints overall = {};
    for (int64_t group = 0; group < groups; ++group) {
      Ints largest = {};
      for (int i = 0; i < kGroup; i += kLanes) largest = Larger(largest, Magnitude(load(group * kGroup + i)));
      tops[group] = Largest(largest);
      overall = Larger(overall, largest);
    }
    const float top = Largest(overall), scale = scales[column] = top / (127 * 255);
    for (int64_t group = 0; group < groups; ++group) {
      const float share = 255 * (tops[group] / top), step = share > 1 ? std::ceil(share) : 1;
      uint8_t* block = reinterpret_cast<uint8_t*>(&columns[column * words]) + group / 4 * kBlockBytes;
      block[group % 4] = step;
      for (int i = 0; i < kGroup; i += kLanes) {
        const Bytes bytes = Converted<Bytes>(Steps(load(group * kGroup + i), step * scale));
        std::memcpy(block + 4 + group % 4 * kGroup + i, &bytes, sizeof bytes);
      }
    }
  }
  FillPanel(panel, words, width, [&](int64_t column, int64_t word) {
    return LoadSome<Pairs>(&columns[column * words + word], words - word);
  });
}

}  // namespace specjax

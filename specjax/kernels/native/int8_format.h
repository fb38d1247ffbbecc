// int8 weights, times inputs rounded to int8 in groups, each group with a scale of its own.
//
// One scale for a whole row would not do: a few of a model's activations are a thousand times the
// rest. A group's sum is a whole number, exact in every version. A panel is [four inputs][column][4],
// padded to whole groups, and a tile of inputs is [group][row].
#pragma once

#include "bf16_format.h"

#if defined(__AVX2__) && !defined(__AVX512F__)
#define SPECJAX_BYTE_PAIRS
#endif

#if defined(__AVX512VNNI__) || defined(SPECJAX_BYTE_PAIRS)
#include <immintrin.h>
#endif

namespace specjax {

struct Int8Format {
  static constexpr int kGroup = 32, kGroupWords = kGroup / 4;
  static constexpr int kTileRows = kRegisters == 32 ? 6 : 3;  // Four sums a row.
  static constexpr int kTwoPanelRows = 0;

#if defined(__AVX512VNNI__)
  static constexpr const char* kInstructions = ", vnni";
  using Input = int8_t;
  using Inputs = Bytes;
  using Sums = Ints;
  static constexpr int kShift = 128;  // The instruction takes one side unsigned.
#elif defined(SPECJAX_BYTE_PAIRS)
  static constexpr const char* kInstructions = ", avx2";
  using Input = int8_t;
  using Inputs = Bytes;
  using Sums = Ints;
  static constexpr int kShift = 0;
#else
  static constexpr const char* kInstructions = "";
  using Input = float;
  using Inputs = Floats;
  using Sums = Floats;
  static constexpr int kShift = 0;
#endif

  struct Group {
    Input steps[kGroup];
    float scale;
    int32_t start;  // Takes kShift out of the sum again.
  };

  template <int kRows>
  static void Accumulate(Sums (&sums)[kRows][2], const char* weights, const Group* x, int word) {
#pragma GCC unroll 2
    for (int half = 0; half < 2; ++half) {
      const Pairs four = Load<Pairs>(weights + half * sizeof(Pairs));
#if defined(__AVX512VNNI__)
      const __m512i shifted = (__m512i)(four ^ 0x80808080u);
#pragma GCC unroll 8
      for (int row = 0; row < kRows; ++row) {
        const Ints steps = Ints{} + Load<int32_t>(x[row].steps + 4 * word);
        sums[row][half] = (Ints)_mm512_dpbusd_epi32((__m512i)sums[row][half], shifted, (__m512i)steps);
      }
#elif defined(SPECJAX_BYTE_PAIRS)
      // One side must be unsigned, so the weights' signs move to the inputs. Two products of at
      // most 127 * 127 fit the instruction's 16 bits.
      const __m256i sizes = _mm256_abs_epi8((__m256i)four);
#pragma GCC unroll 8
      for (int row = 0; row < kRows; ++row) {
        const Ints steps = Ints{} + Load<int32_t>(x[row].steps + 4 * word);
        const __m256i pairs = _mm256_maddubs_epi16(sizes, _mm256_sign_epi8((__m256i)steps, (__m256i)four));
        sums[row][half] += (Ints)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
      }
#else
#pragma GCC unroll 4
      for (int byte = 0; byte < 4; ++byte) {
        const Floats one = __builtin_convertvector((Ints)(four << (24 - 8 * byte)) >> 24, Floats);
#pragma GCC unroll 8
        for (int row = 0; row < kRows; ++row) sums[row][half] += one * x[row].steps[4 * word + byte];
      }
#endif
    }
  }

  static int64_t Words(int64_t inputs) { return CeilDiv(inputs, kGroup) * kGroupWords; }
  static int64_t RowBytes(int64_t inputs) { return CeilDiv(inputs, kGroup) * sizeof(Group); }

  static float Weight(const char* word, int64_t input) {
    return Load<int8_t>(word + input / 4 * kStepBytes + input % 4);
  }

  static void PackRow(const float* from, int64_t inputs, int row, int rows, char* tile) {
    Group* group = reinterpret_cast<Group*>(tile) + row;
    for (int64_t first = 0; first < inputs; first += kGroup, group += rows) {
      Floats values[kGroup / kLanes];
      Ints largest = {}, total = {};
      for (int i = 0; i < kGroup; i += kLanes) {
        values[i / kLanes] = LoadSome<Floats>(from + first + i, inputs - first - i);
        largest = Larger(largest, Magnitude(values[i / kLanes]));
      }
      group->scale = Largest(largest) / 127;
      for (int i = 0; i < kGroup; i += kLanes) {
        const Ints steps = Steps(values[i / kLanes], group->scale);
        const Inputs inputs = __builtin_convertvector(steps, Inputs);
        std::memcpy(group->steps + i, &inputs, sizeof inputs);
        total += (Ints)((Pairs)steps << 24) >> 24;  // A NaN's steps could overflow it.
      }
      group->start = -kShift * Total(total);
    }
  }

  template <int kPanels, int kRows>
  __attribute__((always_inline)) static void Sum(Floats (&sums)[kPanels][kRows][2], const char* tile,
                                                 const char* panel, int64_t apart, int64_t words) {
    const Group* x = reinterpret_cast<const Group*>(tile);
    for (; words > 0; words -= kGroupWords, x += kRows, panel += kGroupWords * kStepBytes) {
#pragma GCC unroll 4
      for (int p = 0; p < kPanels; ++p) {
        Sums whole[kRows][2] = {};
#pragma GCC unroll 8
        for (int row = 0; kShift && row < kRows; ++row) {
          whole[row][0] = whole[row][1] = __builtin_convertvector(Ints{} + x[row].start, Sums);
        }
#pragma GCC unroll 8
        for (int word = 0; word < kGroupWords; ++word) {
          StreamAhead<kStepBytes>(panel + p * apart + word * kStepBytes);
          Accumulate<kRows>(whole, panel + p * apart + word * kStepBytes, x, word);
        }
#pragma GCC unroll 8
        for (int row = 0; row < kRows; ++row) {
          sums[p][row][0] += __builtin_convertvector(whole[row][0], Floats) * x[row].scale;
          sums[p][row][1] += __builtin_convertvector(whole[row][1], Floats) * x[row].scale;
        }
      }
    }
  }
};

}  // namespace specjax

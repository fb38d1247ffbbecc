// int8 weights, times inputs rounded to int8. Both have a scale for each group of inputs.
//
// One scale for a whole row would not do: a few of a model's activations are a thousand times the
// rest. A weight is its column's scale * its group's step * its own byte. For each column, a word
// with the steps of four groups, a byte apiece, comes before those groups' words of four weights.
// A tile of inputs is [group][row].
#pragma once

#include "bf16_format.h"
#include "dots.h"

namespace specjax {

struct Int8Format {
  static constexpr int kGroup = 32, kGroupWords = kGroup / 4;
  static constexpr int kBlock = 2 * kGroup;  // Inputs are padded to these, for Int4Format.
  static constexpr int kTileRows = 6;
  static constexpr int kTwoPanelRows = 0;

  struct Group {
    dots::Input steps[kGroup];
    float scale;
    int32_t start;  // Takes dots::kShift out of a sum again.
    float total;    // Of the steps, over 16: what one unit of an int4 zero point takes from a sum.
  };

  static int64_t Words(int64_t inputs) {
    return CeilDiv(inputs, kGroup) * kGroupWords + CeilDiv(inputs, 4 * kGroup);
  }
  static int64_t RowBytes(int64_t inputs) { return CeilDiv(inputs, kBlock) * 2 * sizeof(Group); }

  static float Weight(const char* word, int64_t input) {
    const char* header = word + input / (4 * kGroup) * (1 + 4 * kGroupWords) * kStepBytes;
    const int at = input % (4 * kGroup);
    return Load<uint8_t>(header + at / kGroup) * Load<int8_t>(header + (1 + at / 4) * kStepBytes + at % 4);
  }

  static void PackRow(const float* from, int64_t inputs, int row, int rows, char* tile) {
    Group* group = reinterpret_cast<Group*>(tile) + row;
    for (int64_t first = 0; first < inputs || first % kBlock; first += kGroup, group += rows) {
      Floats values[kGroup / kLanes];
      Ints largest = {}, total = {};
      for (int i = 0; i < kGroup; i += kLanes) {
        values[i / kLanes] = LoadSome<Floats>(from + first + i, inputs - first - i);
        largest = Larger(largest, Magnitude(values[i / kLanes]));
      }
      group->scale = Largest(largest) / 127;
      for (int i = 0; i < kGroup; i += kLanes) {
        const Ints steps = Steps(values[i / kLanes], group->scale);
        const dots::Inputs inputs = Converted<dots::Inputs>(steps);
        std::memcpy(group->steps + i, &inputs, sizeof inputs);
        total += (Ints)((Pairs)steps << 24) >> 24;  // A NaN's steps could overflow it.
      }
      group->start = -dots::kShift * Total(total);
      group->total = Total(total) / 16.0f;
    }
  }

  template <int kPanels, int kRows>
  __attribute__((always_inline)) static void Sum(Floats (&sums)[kPanels][kRows][2], const char* tile,
                                                 const char* panel, int64_t, int64_t words,
                                                 Stream ahead) {
    const Group* x = reinterpret_cast<const Group*>(tile);
    const char* header = nullptr;
    for (int shift = 0; words > 0; words -= kGroupWords, x += kRows, shift = (shift + 8) % 32) {
      if (shift == 0) {
        ahead.Step<kStepBytes>(header = panel);
        panel += kStepBytes;
        --words;
      }
      dots::Sums whole[kRows][2] = {};
#pragma GCC unroll 8
      for (int row = 0; dots::kShift && row < kRows; ++row) {
        whole[row][0] = whole[row][1] = __builtin_convertvector(Ints{} + x[row].start, dots::Sums);
      }
#pragma GCC unroll 8
      for (int word = 0; word < kGroupWords; ++word, panel += kStepBytes) {
        ahead.Step<kStepBytes>(panel);
#pragma GCC unroll 2
        for (int half = 0; half < 2; ++half) {
          if (kRegisters < 4 * kRows) x = Hidden(x);
          const Pairs four = Load<Pairs>(panel + half * sizeof(Pairs));
#pragma GCC unroll 8
          for (int row = 0; row < kRows; ++row) {
            whole[row][half] = dots::AddBytes(whole[row][half], four, x[row].steps + 4 * word);
          }
        }
      }
#pragma GCC unroll 2
      for (int half = 0; half < 2; ++half) {
        const Ints steps = (Ints)(Load<Pairs>(header + half * sizeof(Pairs)) >> shift);
        const Floats step = __builtin_convertvector(steps & 255, Floats);
#pragma GCC unroll 8
        for (int row = 0; row < kRows; ++row) {
          sums[0][row][half] += __builtin_convertvector(whole[row][half], Floats) * (step * x[row].scale);
        }
      }
    }
  }
};

}  // namespace specjax

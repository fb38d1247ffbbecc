// Runs every kernel on odd shapes, for the sanitizers. Each buffer is an allocation of its exact
// size, which XLA's are not. test_native.py checks the values, but JAX does not run under qemu, so
// the matmuls' are checked here too.
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <random>

#include "attention.h"
#include "learning.h"
#include "pack_int4.h"
#include "panel_attention.h"
#include "project.h"
#include "store.h"

using namespace specjax;

std::mt19937 generator(0);
ThreadPool& pool = *new ThreadPool(3);

int64_t Pick(int64_t low, int64_t high) { return low + generator() % (high - low + 1); }

template <typename T = float>
std::vector<T> Random(int64_t size, int64_t low = -3, int64_t high = 3) {
  std::vector<T> values(size);
  for (T& value : values) value = Pick(low, high);
  return values;
}

template <typename T>
const T* Sometimes(const std::vector<T>& values) {
  return Pick(0, 1) ? values.data() : nullptr;
}

template <typename Format, typename Element>
std::vector<uint32_t> PackAll(const std::vector<Element>& from, int64_t inputs, float* scales) {
  const int64_t columns = from.size() / inputs;
  const int64_t words = Format::Words(inputs);
  std::vector<uint32_t> to(CeilDiv(columns, kPanelWidth) * kPanelWidth * words);
  for (int64_t first = 0; first < columns; first += kPanelWidth) {
    const int64_t width = std::min<int64_t>(kPanelWidth, columns - first);
    if constexpr (std::is_same_v<Format, Int4Format>) {
      const auto importance = Random(CeilDiv(inputs, 64) * 64, 1, 3);
      PackInt4Panel(&from[first * inputs], width, inputs, importance.data(), &to[first * words],
                    scales + first);
    } else if constexpr (std::is_same_v<Format, Int8Format>) {
      PackInt8Panel(&from[first * inputs], width, inputs, &to[first * words], scales + first);
    } else {
      PackBf16Panel(&from[first * inputs], width, inputs, &to[first * words]);
    }
  }
  return to;
}

template <typename Format>
using InputFormat = std::conditional_t<std::is_same_v<Format, Int4Format>, Int8Format, Format>;

void Require(bool holds, const char* what) {
  if (!holds) std::exit(std::fprintf(stderr, "wrong: %s\n", what));
}

// Every group of inputs holds a 127, so none is rounded. `error` is the most that a weight may be.
template <typename Format>
void CheckProducts(int64_t rows, float error) {
  const int64_t inputs = Pick(1, 200), columns = Pick(1, 40), words = Format::Words(inputs);
  auto x = Random(rows * inputs, -127, 127), out = Random(rows * columns);
  for (int64_t i = 0; i < rows * inputs; ++i) x[i] = i % inputs % 32 ? x[i] : 127;
  const auto weights = Random(columns * inputs, -100, 100);
  std::vector<float> scales(columns, 1);
  const auto packed = PackAll<Format>(weights, inputs, scales.data());
  const Product product = {packed.data(), columns, out.data(), std::is_same_v<Format, Int4Format>};
  Project<InputFormat<Format>>(pool, {x.data(), rows, inputs, {}, {product}, {scales.data()}, {nullptr},
                                      nullptr, nullptr, 1, 1.0f});
  for (int64_t column = 0; column < columns; ++column) {
    const uint32_t* word = &packed[column / kPanelWidth * kPanelWidth * words + column % kPanelWidth];
    std::vector<double> sums(rows);
    for (int64_t i = 0; i < inputs; ++i) {
      const double weight = scales[column] * Format::Weight(reinterpret_cast<const char*>(word), i);
      Require(std::abs(weight - weights[column * inputs + i]) <= error, "a weight");
      for (int64_t row = 0; row < rows; ++row) sums[row] += weight * x[row * inputs + i];
    }
    for (int64_t row = 0; row < rows; ++row) {
      Require(std::abs(sums[row] - out[row * columns + column]) < 0.2, "a product");
    }
  }
}

template <typename Format>
void TryProject(int64_t rows) {
  const int64_t inputs = Pick(1, 4) == 1 ? Pick(1, 700) : Pick(1, 70), half = Pick(1, 19);
  const int64_t columns = 2 * half * Pick(1, 3), count = Pick(1, 3);
  auto x = Random(rows * inputs), scales = Random(columns);
  std::fill_n(&x[Pick(0, rows - 1) * inputs], inputs, Pick(0, 1) ? 0.0f : NAN);
  const auto norm = Random(inputs), bias = Random(columns), angles = Random(rows * half);
  const auto residual = Random(rows * columns);
  const auto packed = Pick(0, 1) ? PackAll<Format>(Random(columns * inputs), inputs, scales.data())
                                 : PackAll<Format>(Random<Bf16>(columns * inputs, 0, 3), inputs, scales.data());
  const float* rotation = Sometimes(angles);
  Projection job = {x.data(), rows, inputs, {Sometimes(norm), Sometimes(norm), 1e-6f}, {}, {}, {},
                    rotation, rotation, half, 0.5f, Activation(Pick(0, 4)), Sometimes(residual)};
  std::vector<std::vector<float>> outputs(count, std::vector<float>(rows * columns));
  for (auto& out : outputs) {
    job.products.push_back({packed.data(), columns, out.data(), std::is_same_v<Format, Int4Format>});
    job.scales.push_back(Sometimes(scales));
    job.biases.push_back(Sometimes(bias));
  }
  Project<InputFormat<Format>>(pool, job);
  const char* last = reinterpret_cast<const char*>(&packed.back());
  volatile float weight = Format::Weight(last - (Format::Words(inputs) - 1) * kStepBytes, inputs - 1);
}

void TryLearning(int64_t rows) {
  const int64_t inputs = Pick(1, 70), columns = Pick(1, 110);
  auto x = Random(rows * inputs), weights = Random(columns * inputs), y = Random(rows * columns);
  auto for_x = x, for_weights = weights;
  Forward(pool, {x.data(), rows, inputs}, {weights.data(), columns, inputs}, y.data());
  std::fill_n(y.data(), columns, 0.0f);
  InputGradient(pool, {y.data(), rows, columns}, {weights.data(), columns, inputs}, for_x.data());
  WeightGradient(pool, {y.data(), rows, columns}, {x.data(), rows, inputs}, for_weights.data());
}

void TryCacheAndAttention(int64_t count) {
  const int64_t batch = Pick(1, 2), groups = Pick(1, 2), heads = groups * Pick(1, 3);
  const int64_t slots = Pick(1, 50), size = Pick(1, 70), bias_rows = Pick(1, batch);
  const CacheShape shape = {batch, groups, slots, size};
  std::vector<Bf16> keys(batch * groups * slots * size), values = keys;
  const auto entries = Random(batch * count * groups * size);
  const auto first = Random<int32_t>(batch, -2, slots + 2), kept = Random<int32_t>(batch, -1, count + 1);
  const auto path = Random<int32_t>(batch * count, -1, count);
  StoreEntries(shape, count, first.data(), entries.data(), entries.data(), keys.data(), values.data());
  MoveEntries(shape, first.data(), path.data(), count, kept.data(), keys.data());

  const auto mask = std::make_unique<bool[]>(batch * count * slots);
  const int64_t rarity = Pick(0, 30);
  for (int64_t i = 0; i < batch * count * slots; ++i) mask[i] = Pick(0, rarity) == 0;
  const auto queries = Random(batch * count * heads * size);
  const auto bias = Random(bias_rows * heads * count * slots);
  auto out = queries;
  Attend(pool, {queries.data(), keys.data(), values.data(), mask.get(), Sometimes(bias), batch, count,
                heads, groups, slots, size, bias_rows}, out.data());
}

// With equal keys, each output is the mean of the values that its row sees.
void CheckPanels(int64_t count) {
  const int64_t batch = Pick(1, 2), heads = Pick(1, 3), length = Pick(1, 80), size = Pick(1, 70);
  const auto whole = [](int64_t n) { return CeilDiv(n, kPanelWidth) * kPanelWidth; };
  PanelShape shape = {batch, heads, whole(length), whole(size), length, size};
  const PanelShape stored = shape;
  const auto new_keys = Random(batch * length * heads * size, 1, 1);
  const auto new_values = Random(new_keys.size()), queries = Random(batch * count * heads * size);
  std::vector<uint32_t> keys(batch * heads * shape.Words()), values = keys;
  PackPanels(pool, shape, new_keys.data(), new_values.data(), keys.data(), values.data());
  const auto real = std::make_unique<bool[]>(batch * count);
  std::fill_n(real.get(), batch * count, true);
  const auto lengths = Random<int32_t>(batch, 1, length);
  auto out = queries;
  shape.count = count;
  AttendToPanels(pool, shape, queries.data(), keys.data(), values.data(), real.get(), lengths.data(),
                 out.data());
  for (int64_t at = 0; at < batch * heads * size; ++at) {
    const int64_t head = at / size, seen = lengths[head / heads];
    float sum = 0;
    for (int64_t slot = 0; slot < seen; ++slot) sum += new_values[stored.At(head, slot) + at % size];
    if (!(std::fabs(out[shape.At(head, count - 1) + at % size] - sum / seen) < 1e-4f)) std::abort();
  }
}

int main() {
  for (int turn = 0; turn < 160; ++turn) {
    const int64_t rows = turn % 16 == 15 ? Pick(90, 200) : 1 + turn % 16;
    TryProject<Bf16Format>(rows);
    TryProject<Int8Format>(rows);
    TryProject<Int4Format>(rows);
    CheckProducts<Bf16Format>(rows, 0);
    CheckProducts<Int8Format>(rows, 0.4f);
    CheckProducts<Int4Format>(rows, 16);
    TryLearning(rows);
    TryCacheAndAttention(rows);
    CheckPanels(rows);
  }
  std::printf("%s%s %d\n", Bf16Format::kInstructions, dots::kInstructions, kPanelWidth);
}

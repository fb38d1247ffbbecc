// A norm, matmuls that share its output, and the small steps after them, as one call. The steps
// and their order are in project.py.
//
// Each step sees one row at a time, so its rounding is the same in a pass of any size.
#pragma once

#include <cmath>

#include "matmul.h"

namespace specjax {

struct Norm {
  const float *weight, *bias;  // No weight: no norm. With a bias, it also takes out the mean.
  float epsilon;

  void Apply(const float* x, int64_t size, float* out) const {
    Floats sums = {}, squares = {};
    for (int64_t i = 0; bias && i < size; i += kLanes) sums += LoadSome<Floats>(x + i, size - i);
    const float mean = Total(sums) / size;
    for (int64_t i = 0; i < size; ++i) out[i] = x[i] - mean;
    for (int64_t i = 0; i < size; i += kLanes) {
      const Floats centred = LoadSome<Floats>(out + i, size - i);
      squares += centred * centred;
    }
    const float scale = 1 / std::sqrt(Total(squares) / size + epsilon);
    for (int64_t i = 0; i < size; i += kLanes) {
      const Floats scaled = LoadSome<Floats>(out + i, size - i) * scale;
      const Floats shift = bias ? LoadSome<Floats>(bias + i, size - i) : Floats{};
      StoreSome(out + i, size - i, scaled * LoadSome<Floats>(weight + i, size - i) + shift);
    }
  }
};

enum class Activation { kNone, kRelu, kSilu, kGelu, kGeluTanh };

inline Floats Sigmoid(Floats x) {
  const Floats small = Exp(x > 0 ? -x : x);
  return (x > 0 ? Floats{} + 1 : small) / (1 + small);
}

// The normal distribution function, to within 1e-7, by formula 26.2.17 of Abramowitz and Stegun.
inline Floats Phi(Floats x) {
  const Floats t = 1 / (1 + 0.2316419f * (x < 0 ? -x : x));
  Floats series = t * 1.330274429f - 1.821255978f;
  for (float term : {1.781477937f, -0.356563782f, 0.319381530f}) series = series * t + term;
  const Floats tail = series * t * 0.39894228f * Exp(-0.5f * x * x);
  return x < 0 ? tail : 1 - tail;
}

inline Floats Activate(Activation kind, Floats x) {
  switch (kind) {
    case Activation::kRelu:
      return x < 0 ? Floats{} : x;
    case Activation::kSilu:
      return x * Sigmoid(x);
    case Activation::kGeluTanh:  // (1 + tanh z) / 2 is the sigmoid of 2z.
      return x * Sigmoid(1.59576912f * (x + 0.044715f * x * x * x));
    case Activation::kGelu:
      return x * Phi(x);
    default:
      return x;
  }
}

struct Projection {
  const float* x;  // [row][input]
  int64_t rows, inputs;
  Norm norm;
  std::vector<Product> products;
  std::vector<const float*> scales, biases;  // For each product, [column] or null.
  const float *cos, *sin;                    // [row][half], or null
  int64_t half;
  float gain;
  Activation activation;
  const float* residual;  // As the first product's output, or null.
  // For each product, or for none: the norm of each of its heads, and a head's size.
  std::vector<std::pair<Norm, int64_t>> head_norms;
  int64_t unrotated = 0;  // The elements at the end of each head that are not rotated.
  const bool* real = nullptr;  // [row], or null. The other rows are padding, and give zeros.

  float* Out(size_t product, int64_t row) const {
    return products[product].out + row * products[product].columns;
  }

  const float* Input(int64_t row) const {
    if (!norm.weight) return x + row * inputs;
    static thread_local std::vector<float> normed;
    normed.resize(std::max<size_t>(normed.size(), inputs));
    norm.Apply(x + row * inputs, inputs, normed.data());
    return normed.data();
  }

  // All that follows the products, in one row.
  void Finish(int64_t row) const {
    for (size_t p = 0; p < products.size(); ++p) {
      float* const out = Out(p, row);
      const int64_t size = products[p].columns;
      for (int64_t i = 0; scales[p] && i < size; ++i) out[i] *= scales[p][i];
      for (int64_t i = 0; biases[p] && i < size; ++i) out[i] += biases[p][i];
      if (p < head_norms.size() && head_norms[p].first.weight) {
        const auto& [head_norm, head] = head_norms[p];
        for (int64_t i = 0; i < size; i += head) head_norm.Apply(out + i, head, out + i);
      }
      for (int64_t i = 0; cos && p + 1 < products.size() && i < size; i += 2 * half + unrotated) {
        Rotate(out + i, row);
      }
    }
    if (gain == 1 && activation == Activation::kNone && !residual) return;
    const bool gated = activation != Activation::kNone && products.size() == 2;
    for (int64_t i = 0, size = products[0].columns; i < size; i += kLanes) {
      Floats y = Activate(activation, LoadSome<Floats>(Out(0, row) + i, size - i) * gain);
      if (gated) y *= LoadSome<Floats>(Out(1, row) + i, size - i);
      if (residual) y += LoadSome<Floats>(residual + row * size + i, size - i);
      StoreSome(Out(0, row) + i, size - i, y);
    }
  }

  void Rotate(float* head, int64_t row) const {
    for (int64_t i = 0; i < half; i += kLanes) {
      const auto load = [&](const float* from) { return LoadSome<Floats>(from + i, half - i); };
      const Floats a = load(head), b = load(head + half);
      const Floats c = load(cos + row * half), s = load(sin + row * half);
      StoreSome(head + i, half - i, a * c - b * s);
      StoreSome(head + half + i, half - i, b * c + a * s);
    }
  }
};

// Rows of zeros cost almost nothing: the models zero their padding, so a bucket's unused positions
// and a batch's finished rows are free.
template <typename Format>
void Project(ThreadPool& pool, const Projection& job) {
  const bool adds = job.residual || std::any_of(job.biases.begin(), job.biases.end(),
                                                [](const float* bias) { return bias; });
  const auto idle = [&](int64_t row) {
    const bool padding = job.real && !job.real[row];
    if (!padding && (job.norm.bias || !IsZero(job.x + row * job.inputs, job.inputs))) return false;
    for (size_t p = 0; p < job.products.size(); ++p) {
      std::fill_n(job.Out(p, row), job.products[p].columns, 0.0f);
    }
    if (adds && !padding) job.Finish(row);
    return true;
  };
  InBlocks(job.rows, idle, [&](const int64_t* live, int size) {
    const auto input = [&](int64_t row) { return job.Input(row); };
    MultiplyBlock<Format>(pool, live, size, job.inputs, input, job.products);
    pool.Run(size, CeilDiv(kGrainBytes, job.products[0].columns), [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) job.Finish(live[i]);
    });
  });
}

}  // namespace specjax

// What the shared library exports: XLA FFI handlers, and a few plain functions for ctypes.
#include "attention.h"
#include "learning.h"
#include "pack_int4.h"
#include "panel_attention.h"
#include "project.h"
#include "store.h"
#include "xla/ffi/api/ffi.h"

namespace specjax {
namespace {

namespace ffi = xla::ffi;
using F32 = ffi::Buffer<ffi::F32>;
using BF16 = ffi::Buffer<ffi::BF16>;
using Flags = ffi::Buffer<ffi::PRED>;

ThreadPool* pool = nullptr;

ffi::Error NotPacked() {
  return ffi::Error::InvalidArgument("the weights were not packed for this input and kernel");
}

const float* OrNull(const F32& buffer) {
  return buffer.element_count() > 0 ? buffer.typed_data() : nullptr;
}

// The bits of a packed weight, which its element type tells; or 0.
int BitsOf(const ffi::AnyBuffer& packed) {
  const ffi::DataType type = packed.element_type();
  return type == ffi::BF16 ? 16 : type == ffi::S8 ? 8 : type == ffi::U8 ? 4 : 0;
}

int64_t Words(int bits, int64_t inputs) {
  return (bits == 16 ? Bf16Format::Words : bits == 8 ? Int8Format::Words : Int4Format::Words)(inputs);
}

bool IsPackedFor(const ffi::AnyBuffer& packed, int64_t inputs) {
  const auto shape = packed.dimensions();
  const int bits = BitsOf(packed);
  return bits && shape.size() == 4 && shape[1] == Words(bits, inputs) && shape[2] == kPanelWidth &&
         shape[3] == (bits == 16 ? 2 : 4);
}

// `matrices` has each product's weights, scales, bias and norm of a head. An empty array stands for
// none. Python has checked all shapes but the weights'.
ffi::Error ProjectImpl(F32 x, F32 norm_weight, F32 norm_bias, F32 cos, F32 sin, F32 residual,
                       Flags real, ffi::RemainingArgs matrices, ffi::RemainingRets outputs,
                       float epsilon, float head_epsilon, float gain, int32_t activation,
                       int32_t head_size) {
  const int64_t inputs = x.dimensions().back();
  Projection job = {x.typed_data(), int64_t(x.element_count()) / inputs, inputs,
                    {OrNull(norm_weight), OrNull(norm_bias), epsilon}, {}, {}, {},
                    OrNull(cos), OrNull(sin), cos.dimensions().back(), gain,
                    Activation{activation}, OrNull(residual)};
  job.unrotated = head_size - 2 * job.half;
  job.real = real.element_count() > 0 ? real.typed_data() : nullptr;
  const bool quantized = BitsOf(*matrices.get<ffi::AnyBuffer>(0)) < 16;
  for (size_t i = 0; i < outputs.size(); ++i) {
    const ffi::AnyBuffer packed = *matrices.get<ffi::AnyBuffer>(4 * i);
    ffi::Result<F32> out = *outputs.get<F32>(i);
    job.products.push_back({packed.untyped_data(), out->dimensions().back(), out->typed_data(),
                            BitsOf(packed) == 4});
    job.scales.push_back(OrNull(*matrices.get<F32>(4 * i + 1)));
    job.biases.push_back(OrNull(*matrices.get<F32>(4 * i + 2)));
    const F32 head_norm = *matrices.get<F32>(4 * i + 3);
    job.head_norms.push_back({{OrNull(head_norm), nullptr, head_epsilon}, head_norm.element_count()});
    if (!IsPackedFor(packed, inputs) || (BitsOf(packed) < 16) != quantized ||
        packed.dimensions()[0] != job.products[i].panels()) {
      return NotPacked();
    }
  }
  quantized ? Project<Int8Format>(*pool, job) : Project<Bf16Format>(*pool, job);
  return ffi::Error::Success();
}

ffi::Error NormaliseImpl(F32 x, F32 weight, F32 bias, ffi::Result<F32> out, float epsilon) {
  const Norm norm = {weight.typed_data(), OrNull(bias), epsilon};
  for (size_t at = 0; at < x.element_count(); at += weight.element_count()) {
    norm.Apply(x.typed_data() + at, weight.element_count(), out->typed_data() + at);
  }
  return ffi::Error::Success();
}

// The weights of each output in `rows`, clamped to those that exist: an embedding.
ffi::Error RowsImpl(ffi::AnyBuffer packed, ffi::Buffer<ffi::S32> rows, ffi::Result<F32> out) {
  const auto shape = packed.dimensions();
  const int64_t inputs = out->dimensions().back();
  if (!IsPackedFor(packed, inputs)) return NotPacked();
  const int bits = BitsOf(packed);
  const auto weight = bits == 16 ? Bf16Format::Weight : bits == 8 ? Int8Format::Weight : Int4Format::Weight;
  float* to = out->typed_data();
  for (size_t row = 0; row < rows.element_count(); ++row, to += inputs) {
    const int64_t column = std::clamp<int64_t>(rows.typed_data()[row], 0, shape[0] * kPanelWidth - 1);
    if (row > 0 && rows.typed_data()[row] == rows.typed_data()[row - 1]) {  // Padding, mostly.
      std::copy_n(to - inputs, inputs, to);
      continue;
    }
    const char* word = static_cast<const char*>(packed.untyped_data()) +
                       column / kPanelWidth * shape[1] * kStepBytes + column % kPanelWidth * 4;
    for (int64_t i = 0; i < inputs; ++i) to[i] = weight(word, i);
  }
  return ffi::Error::Success();
}

template <typename Element>
void Pack(const Element* from, int64_t columns, int64_t inputs, int bits, const float* importance,
          uint32_t* to, float* scales) {
  pool->Run(CeilDiv(columns, kPanelWidth), 1, [&](int64_t begin, int64_t end) {
    for (int64_t first = begin * kPanelWidth; first < end * kPanelWidth; first += kPanelWidth) {
      const int64_t width = std::min<int64_t>(kPanelWidth, columns - first);
      const Element* own = from + first * inputs;
      uint32_t* panel = to + first * Words(bits, inputs);
      if (bits == 16) PackBf16Panel(own, width, inputs, panel);
      if (bits == 8) PackInt8Panel(own, width, inputs, panel, scales + first);
      if (bits == 4) PackInt4Panel(own, width, inputs, importance, panel, scales + first);
    }
  });
}

// For this and the next four, Python has checked the shapes. An empty bias stands for none.
ffi::Error AttendImpl(F32 queries, BF16 keys, BF16 values, Flags mask, F32 bias, F32 cap,
                      ffi::Result<F32> out) {
  const auto q = queries.dimensions(), k = keys.dimensions();
  const bool biased = bias.element_count() > 0;
  Attend(*pool,
         {queries.typed_data(), keys.typed_data(), values.typed_data(), mask.typed_data(),
          biased ? bias.typed_data() : nullptr, q[0], q[1], q[2], k[1], k[2], q[3],
          biased ? bias.dimensions()[0] : 1, *cap.typed_data()},
         out->typed_data());
  return ffi::Error::Success();
}

uint32_t* WordsOf(const BF16& panels) { return static_cast<uint32_t*>(panels.untyped_data()); }

PanelShape ShapeOf(const BF16& panels, const F32& vectors) {
  const auto p = panels.dimensions(), v = vectors.dimensions();
  return {p[0], p[1], p[2], p[3], v[1], v[3]};
}

ffi::Error PackPanelsImpl(F32 new_keys, F32 new_values, ffi::Result<BF16> keys,
                          ffi::Result<BF16> values) {
  PackPanels(*pool, ShapeOf(*keys, new_keys), new_keys.typed_data(), new_values.typed_data(),
             WordsOf(*keys), WordsOf(*values));
  return ffi::Error::Success();
}

ffi::Error AttendToPanelsImpl(F32 queries, BF16 keys, BF16 values, Flags real,
                              ffi::Buffer<ffi::S32> lengths, ffi::Result<F32> out) {
  AttendToPanels(*pool, ShapeOf(keys, queries), queries.typed_data(), WordsOf(keys), WordsOf(values),
                 real.typed_data(), lengths.typed_data(), out->typed_data());
  return ffi::Error::Success();
}

// In these two, the results share their memory with the first two arguments.
ffi::Error StoreImpl(BF16, BF16, F32 new_keys, F32 new_values, ffi::Buffer<ffi::S32> first,
                     ffi::Result<BF16> keys, ffi::Result<BF16> values) {
  const auto k = keys->dimensions();
  StoreEntries({k[0], k[1], k[2], k[3]}, new_keys.dimensions()[1], first.typed_data(),
               new_keys.typed_data(), new_values.typed_data(), keys->typed_data(),
               values->typed_data());
  return ffi::Error::Success();
}

ffi::Error MoveImpl(BF16, BF16, ffi::Buffer<ffi::S32> first, ffi::Buffer<ffi::S32> path,
                    ffi::Buffer<ffi::S32> count, ffi::Result<BF16> keys, ffi::Result<BF16> values) {
  const auto k = keys->dimensions();
  for (Bf16* buffer : {keys->typed_data(), values->typed_data()}) {
    MoveEntries({k[0], k[1], k[2], k[3]}, first.typed_data(), path.typed_data(),
                path.dimensions()[1], count.typed_data(), buffer);
  }
  return ffi::Error::Success();
}

// Python has checked that the matrices fit together.
template <void kKernel(ThreadPool&, Matrix, Matrix, float*)>
ffi::Error ProductImpl(ffi::BufferR2<ffi::F32> a, ffi::BufferR2<ffi::F32> b, ffi::Result<F32> out) {
  kKernel(*pool, {a.typed_data(), a.dimensions()[0], a.dimensions()[1]},
          {b.typed_data(), b.dimensions()[0], b.dimensions()[1]}, out->typed_data());
  return ffi::Error::Success();
}

auto TwoMatrices() {
  return ffi::Ffi::Bind().Arg<ffi::BufferR2<ffi::F32>>().Arg<ffi::BufferR2<ffi::F32>>().Ret<F32>();
}

}  // namespace

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    SpecjaxProject, ProjectImpl,
    ffi::Ffi::Bind().Arg<F32>().Arg<F32>().Arg<F32>().Arg<F32>().Arg<F32>().Arg<F32>().Arg<Flags>()
        .RemainingArgs().RemainingRets().Attr<float>("epsilon").Attr<float>("head_epsilon")
        .Attr<float>("gain").Attr<int32_t>("activation").Attr<int32_t>("head_size"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    SpecjaxNormalise, NormaliseImpl,
    ffi::Ffi::Bind().Arg<F32>().Arg<F32>().Arg<F32>().Ret<F32>().Attr<float>("epsilon"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    SpecjaxRows, RowsImpl,
    ffi::Ffi::Bind().Arg<ffi::AnyBuffer>().Arg<ffi::Buffer<ffi::S32>>().Ret<F32>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    SpecjaxAttend, AttendImpl,
    ffi::Ffi::Bind().Arg<F32>().Arg<BF16>().Arg<BF16>().Arg<Flags>().Arg<F32>().Arg<F32>().Ret<F32>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    SpecjaxPackPanels, PackPanelsImpl, ffi::Ffi::Bind().Arg<F32>().Arg<F32>().Ret<BF16>().Ret<BF16>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    SpecjaxAttendToPanels, AttendToPanelsImpl,
    ffi::Ffi::Bind().Arg<F32>().Arg<BF16>().Arg<BF16>().Arg<Flags>().Arg<ffi::Buffer<ffi::S32>>()
        .Ret<F32>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    SpecjaxStore, StoreImpl,
    ffi::Ffi::Bind().Arg<BF16>().Arg<BF16>().Arg<F32>().Arg<F32>().Arg<ffi::Buffer<ffi::S32>>()
        .Ret<BF16>().Ret<BF16>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    SpecjaxMove, MoveImpl,
    ffi::Ffi::Bind().Arg<BF16>().Arg<BF16>().Arg<ffi::Buffer<ffi::S32>>()
        .Arg<ffi::Buffer<ffi::S32>>().Arg<ffi::Buffer<ffi::S32>>().Ret<BF16>().Ret<BF16>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(SpecjaxForward, ProductImpl<Forward>, TwoMatrices());
XLA_FFI_DEFINE_HANDLER_SYMBOL(SpecjaxInputGradient, ProductImpl<InputGradient>, TwoMatrices());
XLA_FFI_DEFINE_HANDLER_SYMBOL(SpecjaxWeightGradient, ProductImpl<WeightGradient>, TwoMatrices());

extern "C" {

void SpecjaxStart(int threads) {
  if (!pool) pool = new ThreadPool(threads);
}
int SpecjaxPanelWidth() { return kPanelWidth; }
int64_t SpecjaxColumnWords(int64_t inputs, int bits) { return Words(bits, inputs); }
const char* SpecjaxInstructionSet() {
  static const std::string name = std::string(Bf16Format::kInstructions) + dots::kInstructions;
  return name.c_str();
}

void SpecjaxPack(const void* from, bool float32, int64_t columns, int64_t inputs, int bits,
                 const float* importance, uint32_t* to, float* scales) {
  float32 ? Pack(static_cast<const float*>(from), columns, inputs, bits, importance, to, scales)
          : Pack(static_cast<const Bf16*>(from), columns, inputs, bits, importance, to, scales);
}

// Reads `bytes` bytes on every thread, as `streams` interleaved streams each, doing nothing with
// them: the ceiling for a kernel that streams weights. The result keeps the reads alive.
uint32_t SpecjaxReadMemory(const char* data, int64_t bytes, int streams) {
  constexpr int64_t kBlock = 1 << 20;
  std::atomic<uint32_t> digest{0};
  pool->Run(bytes / kBlock, 1, [&](int64_t begin, int64_t end) {
    const int64_t length = (end - begin) * kBlock / streams;
    Pairs mixed = {};
    for (int64_t offset = 0; offset < length; offset += 64) {
      for (int stream = 0; stream < streams; ++stream) {
        const char* line = data + begin * kBlock + stream * length + offset;
        Prefetch(line, 64, 2048);
        for (size_t i = 0; i < 64; i += sizeof(Pairs)) mixed ^= Load<Pairs>(line + i);
      }
    }
    for (int lane = 0; lane < kLanes; ++lane) digest ^= mixed[lane];
  });
  return digest;
}

// Multiplies and adds in registers on every thread: the ceiling for prefill in bfloat16. Returns
// how many products it has made.
int64_t SpecjaxMultiplyAdd(int64_t tasks) {
  constexpr int kSteps = 1 << 16, kSums = 2 * Bf16Format::kTileRows;
  pool->Run(tasks, 1, [&](int64_t begin, int64_t end) {
    volatile float unknown = 0.5f;
    const Floats factor = Floats{} + unknown;
    Floats sums[kSums];
    for (Floats& sum : sums) sum = Floats{} + unknown;
    for (int64_t step = begin * kSteps; step < end * kSteps; ++step) {
#pragma GCC unroll 32
      for (Floats& sum : sums) sum = Bf16Format::MultiplyAdd(sum, factor);
    }
#pragma GCC unroll 32
    for (const Floats& sum : sums) unknown = Total(sum);
  });
  return tasks * kSteps * kSums * Bf16Format::kProducts;
}

}  // extern "C"

#pragma GCC visibility pop

}  // namespace specjax

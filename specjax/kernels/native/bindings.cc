// What the shared library exports: XLA FFI handlers, and a few plain functions for ctypes.
#include "attention.h"
#include "learning.h"
#include "matmul.h"
#include "store.h"
#include "xla/ffi/api/ffi.h"

namespace specjax {
namespace {

namespace ffi = xla::ffi;
using F32 = ffi::Buffer<ffi::F32>;
using BF16 = ffi::Buffer<ffi::BF16>;

ThreadPool* pool = nullptr;

ffi::Error NotPacked() {
  return ffi::Error::InvalidArgument("the weights were not packed for this input and kernel");
}

ffi::Error MatmulImpl(F32 x, BF16 packed, ffi::Result<F32> out) {
  const auto shape = packed.dimensions();
  const int64_t inputs = x.dimensions().back(), columns = out->dimensions().back();
  const PackedWeights expected{nullptr, (inputs + 1) / 2, columns};
  if (shape.size() != 4 || shape[0] != expected.panels() || shape[1] != expected.pairs ||
      shape[2] != kPanelWidth) {
    return NotPacked();
  }
  Matmul(*pool, x.typed_data(), packed.typed_data(), out->typed_data(), x.element_count() / inputs,
         inputs, columns);
  return ffi::Error::Success();
}

ffi::Error RowsImpl(BF16 packed, ffi::Buffer<ffi::S32> rows, ffi::Result<F32> out) {
  const auto shape = packed.dimensions();
  const int64_t inputs = out->dimensions().back();
  if (shape.size() != 4 || shape[1] != (inputs + 1) / 2 || shape[2] != kPanelWidth) {
    return NotPacked();
  }
  const PackedWeights weights{packed.typed_data(), shape[1], shape[0] * kPanelWidth};
  for (size_t i = 0; i < rows.element_count(); ++i) {
    weights.CopyColumn(rows.typed_data()[i], inputs, out->typed_data() + i * inputs);
  }
  return ffi::Error::Success();
}

// For this and the next two, Python has checked the shapes. An empty bias stands for none.
ffi::Error AttendImpl(F32 queries, BF16 keys, BF16 values, ffi::Buffer<ffi::PRED> mask, F32 bias,
                      ffi::Result<F32> out) {
  const auto q = queries.dimensions(), k = keys.dimensions();
  const bool biased = bias.element_count() > 0;
  Attend(*pool,
         {queries.typed_data(), keys.typed_data(), values.typed_data(), mask.typed_data(),
          biased ? bias.typed_data() : nullptr, q[0], q[1], q[2], k[1], k[2], q[3],
          biased ? bias.dimensions()[0] : 1},
         out->typed_data());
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

XLA_FFI_DEFINE_HANDLER_SYMBOL(SpecjaxMatmul, MatmulImpl,
                              ffi::Ffi::Bind().Arg<F32>().Arg<BF16>().Ret<F32>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(SpecjaxRows, RowsImpl,
                              ffi::Ffi::Bind().Arg<BF16>().Arg<ffi::Buffer<ffi::S32>>().Ret<F32>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    SpecjaxAttend, AttendImpl,
    ffi::Ffi::Bind().Arg<F32>().Arg<BF16>().Arg<BF16>().Arg<ffi::Buffer<ffi::PRED>>().Arg<F32>()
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
const char* SpecjaxInstructionSet() { return kInstructionSet; }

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
        Prefetch(line, 64, kPrefetchBytes);
        for (size_t i = 0; i < 64; i += sizeof(Pairs)) mixed ^= Load<Pairs>(line + i);
      }
    }
    for (int lane = 0; lane < kLanes; ++lane) digest ^= mixed[lane];
  });
  return digest;
}

}  // extern "C"

#pragma GCC visibility pop

}  // namespace specjax

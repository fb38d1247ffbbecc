// Stands in for the compiler's header, so that the AVX-512 BF16 and VNNI kernels run on any processor.
// Their two instructions are written out from Intel's descriptions of VDPBF16PS and VPDPBUSD.
#pragma once

#include <cstdint>
#include <cstring>

typedef float __m512 __attribute__((vector_size(64)));
typedef uint16_t __m512bh __attribute__((vector_size(64)));

__attribute__((noinline)) inline __m512 _mm512_dpbf16_ps(__m512 sum, __m512bh a, __m512bh b) {
  const auto widen = [](uint16_t half) {
    const uint32_t bits = uint32_t{half} << 16;
    float value;
    std::memcpy(&value, &bits, sizeof value);
    return value;
  };
  for (int lane = 0; lane < 16; ++lane) {
    sum[lane] += widen(a[2 * lane + 1]) * widen(b[2 * lane + 1]);
    sum[lane] += widen(a[2 * lane]) * widen(b[2 * lane]);
  }
  return sum;
}

typedef int32_t __m512i __attribute__((vector_size(64)));

__attribute__((noinline)) inline __m512i _mm512_dpbusd_epi32(__m512i sum, __m512i a, __m512i b) {
  for (int lane = 0; lane < 16; ++lane) {
    for (int shift = 0; shift < 32; shift += 8) {
      sum[lane] += uint8_t(a[lane] >> shift) * int8_t(b[lane] >> shift);
    }
  }
  return sum;
}

// Conversions between float32 and the two 16-bit formats. Narrowing rounds to nearest, ties to even, as torch does.
//
// A 16-bit value sits in the low half of its 32-bit lane.
#pragma once

#include <array>
#include <bit>

#include "cpu/simd.h"

namespace ort_strategy {

inline Floats from_bfloat16(Bits half) { return from_bits(half << 16); }

inline Bits to_bfloat16(Floats x) {
  const Bits bits = to_bits(x);
  return x == x ? (bits + 0x7fffu + ((bits >> 16) & 1u)) >> 16 : Bits{} + 0x7fc0u;
}

using Halves = Vector<uint16_t>;

// The AVX-512 library has the CPU's own bfloat16 instructions in the next two, so only a CPU with them may get here.
// They are written as assembly so that the compiler uses none anywhere else. They take subnormal numbers as zero.
inline Halves narrow(Floats x) {
#if defined(__AVX512F__)
  Halves halves;
  asm("vcvtneps2bf16 %1, %0" : "=v"(halves) : "v"(x));
  return halves;
#else
  return __builtin_convertvector(to_bfloat16(x), Halves);
#endif
}

// Each lane of `a` and of `b` holds two bfloat16 numbers. Adds both their products to that lane of `sums`.
inline Floats dot_pairs(Floats a, Floats b, Floats sums) {
#if defined(__AVX512F__)
  asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  return sums;
#else
  const auto low = [](Floats x) { return from_bits(to_bits(x) << 16); };
  const auto high = [](Floats x) { return from_bits(to_bits(x) & 0xffff0000u); };
  return fma(low(a), low(b), fma(high(a), high(b), sums));
#endif
}

inline Floats concatenate(Halves first, Halves second) {
#if defined(__AVX512F__)
  const __m512i lower = _mm512_castsi256_si512(reinterpret_cast<__m256i>(first));
  return reinterpret_cast<Floats>(_mm512_maskz_inserti64x4(0xff, lower, reinterpret_cast<__m256i>(second), 1));
#else
  return std::bit_cast<Floats>(std::array{first, second});
#endif
}

#if defined(ORT_STRATEGY_NEON)

inline Floats from_float16(Bits half) { return vcvt_f32_f16(vreinterpret_f16_u16(vmovn_u32(half))); }

inline Bits to_float16(Floats x) { return vmovl_u16(vreinterpret_u16_f16(vcvt_f16_f32(x))); }

#else

// What the exponent biases of float32 and float16 differ by, in the place of float32's exponent.
inline constexpr uint32_t kFloat16Rebias = (127u - 15u) << 23;

inline Floats from_float16(Bits half) {
  const Bits magnitude = half & 0x7fffu;
  const Bits normal = (magnitude << 13) + kFloat16Rebias;
  const Bits subnormal = to_bits(__builtin_convertvector(reinterpret_cast<Ints>(magnitude), Floats) * 0x1p-24f);
  const Bits bits = magnitude < 0x400u ? subnormal : magnitude < 0x7c00u ? normal : normal + kFloat16Rebias;
  return from_bits(bits | ((half & 0x8000u) << 16));
}

inline Bits to_float16(Floats x) {
  const Floats magnitude = abs(x);
  const Bits bits = to_bits(magnitude);
  const Bits normal = (bits - kFloat16Rebias + 0xfffu + ((bits >> 13) & 1u)) >> 13;
  // Floats just above one half are 2^-24 apart, as float16's subnormals are, so the addition does the rounding.
  const Bits subnormal = to_bits(magnitude + 0.5f) - to_bits(splat(0.5f));
  const Bits beyond = x == x ? Bits{} + 0x7c00u : Bits{} + 0x7e00u;
  const Bits half = magnitude < 0x1p-14f ? subnormal : magnitude < 0x1p16f ? normal : beyond;
  return half | ((to_bits(x) & kSignBit) >> 16);
}

#endif

}  // namespace ort_strategy

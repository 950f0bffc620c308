// Elementary functions on `Floats`, within a few units in the last place, with IEEE results for NaN and infinities.
//
// The polynomials are minimax fits of the relative error on the stated intervals.
#pragma once

#include <cmath>
#include <limits>

#include "cpu/simd.h"
#include "platform/sine.h"

namespace ort_strategy {

inline constexpr float kInfinity = std::numeric_limits<float>::infinity();

namespace detail {

// ln 2 in two parts. The first has few enough bits that its product with an exponent is exact.
inline constexpr float kLn2High = 0.693359375f;
inline constexpr float kLn2Low = -2.12194440e-4f;

// Adding this rounds a float below 2^22 to an integer, which the low bits of the sum then hold.
inline constexpr float kRounder = 0x1.8p23f;

// The coefficients start with the constant term.
template <typename... Rest>
inline Floats polynomial(Floats x, float first, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return splat(first);
  } else {
    return fma(polynomial(x, rest...), x, splat(first));
  }
}

// Both let a NaN in `x` through, and are one instruction on x86 and Arm.
inline Floats at_least(Floats x, float bound) {
#if defined(__AVX512F__)
  return _mm512_maskz_max_ps(0xffff, splat(bound), x);
#elif defined(__AVX2__)
  return _mm256_max_ps(splat(bound), x);
#elif defined(ORT_STRATEGY_NEON)
  return maximum(x, splat(bound));
#else
  return x < bound ? splat(bound) : x;
#endif
}

inline Floats at_most(Floats x, float bound) {
#if defined(__AVX512F__)
  return _mm512_maskz_min_ps(0xffff, splat(bound), x);
#elif defined(__AVX2__)
  return _mm256_min_ps(splat(bound), x);
#elif defined(ORT_STRATEGY_NEON)
  return minimum(x, splat(bound));
#else
  return x > bound ? splat(bound) : x;
#endif
}

// 2^n for n from -126 to 127, and 0 for -127. Only the low nine bits of `n` count.
inline Floats power_of_two(Bits n) { return from_bits((n << 23) + (127u << 23)); }

// e^x = 2^exponent * (1 + fraction).
struct Exponential {
  Bits exponent;
  Floats fraction;
};

inline Exponential split_exponential(Floats x) {
  const Floats shifted = fma(x, splat(1.44269504f), splat(kRounder));
  const Floats n = shifted - kRounder;
  const Floats r = fma(n, splat(-kLn2Low), fma(n, splat(-kLn2High), x));
  // (e^r - 1 - r) / r^2 for |r| <= ln(2) / 2.
  const Floats tail = polynomial(r, 0.499999982f, 0.166665435f, 0.0416672004f, 0.00836654143f, 0.00138825262f);
  return {to_bits(shifted), fma(tail, r * r, r)};
}

// e^x - 1 for x from -88 to 88.
inline Floats expm1_in_range(Floats x) {
  const auto [exponent, fraction] = split_exponential(x);
  const Floats scale = power_of_two(exponent);
  return fma(fraction, scale, scale - 1.0f);
}

// sin(x + quarter_turns * pi / 2). The argument is reduced in float64, which is exact enough below a million.
inline Floats shifted_sine(Floats x, int quarter_turns) {
  using Doubles = Vector<double>;
  constexpr double kPiHigh = 0x1.921fb544p1, kPiLow = 0x1.0b4611a626331p-33, kDoubleRounder = 0x1.8p52;
  const Doubles wide = __builtin_convertvector(x, Doubles);
  const Doubles half_turns = (wide * (1 / (kPiHigh + kPiLow)) + 0.5 * quarter_turns + kDoubleRounder) - kDoubleRounder;
  const Doubles multiple = half_turns - 0.5 * quarter_turns;
  const Floats r = __builtin_convertvector(wide - multiple * kPiHigh - multiple * kPiLow, Floats);
  // (sin r - r) / r^3 for |r| <= pi / 2.
  const Floats tail = polynomial(r * r, -0.166666592f, 0.00833305567f, -0.000198087795f, 2.60386671e-06f);
  const Floats sine = copysign(at_most(abs(fma(tail, r * r * r, r)), 1.0f), r);
  const Bits odd = to_bits(__builtin_convertvector(half_turns, Floats) + kRounder) << 31;
  return from_bits(to_bits(sine) ^ odd);
}

template <typename Function>
inline Floats lane_by_lane(Floats x, Function function) {
  for (int lane = 0; lane < kLanes; ++lane) x[lane] = function(x[lane]);
  return x;
}

}  // namespace detail

// Underflows gradually, as torch does: exactly 0 from -104 down to -inf.
inline Floats exp(Floats x) {
  const Ints vanishes = x < -104.0f;  // Kept out of the arithmetic, because underflow is slow on some cores.
  const auto [biased, fraction] = detail::split_exponential(vanishes ? Floats{} : detail::at_most(x, 89.0f));
  // Two factors, since the whole power of two may lie outside float32's range.
  const Bits half = biased >> 1;
  const Floats value = (fraction + 1.0f) * detail::power_of_two(half) * detail::power_of_two(biased - half);
  return vanishes ? Floats{} : value;
}

// A quicker e^x for x <= 0 or NaN, as in a softmax: exactly 0 from -88 down to -inf.
inline Floats exp_nonpositive(Floats x) {
  const auto [exponent, fraction] = detail::split_exponential(detail::at_least(x, -88.0f));
  const Floats scale = detail::power_of_two(exponent);
  return fma(fraction, scale, scale);
}

inline Floats expm1(Floats x) {
  if (any(x > 88.0f)) return detail::lane_by_lane(x, [](float value) { return std::expm1(value); });
  return copysign(detail::expm1_in_range(detail::at_least(x, -88.0f)), x);
}

inline Floats log(Floats x) {
  const Ints subnormal = x < std::numeric_limits<float>::min();
  const Bits bits = to_bits(subnormal ? x * 0x1p23f : x);
  // x = 2^exponent * m, with m between sqrt(1/2) and sqrt(2).
  const Ints exponent = reinterpret_cast<Ints>(bits - to_bits(splat(0.70710678f))) >> 23;
  const Floats m = from_bits(bits - (reinterpret_cast<Bits>(exponent) << 23));
  const Floats n = __builtin_convertvector(exponent - (subnormal & 23), Floats);
  // log m = 2 atanh s, whose leading term 2s is written as f - sf so that the rounding of s hardly counts.
  const Floats f = m - 1.0f, s = f / (m + 1.0f);
  const Floats series = s * s * detail::polynomial(s * s, 2.0f / 3, 2.0f / 5, 2.0f / 7, 2.0f / 9);
  const Floats value = fma(n, splat(detail::kLn2High), fma(n, splat(detail::kLn2Low), fma(s, series - f, f)));
  const Floats special = x == 0.0f ? splat(-kInfinity) : x < 0.0f ? splat(NAN) : x;
  return ((x > 0.0f) & (x < kInfinity)) ? value : special;
}

inline Floats log1p(Floats x) {
  const Floats sum = x + 1.0f;
  const Floats lost_in_sum = (x - (sum - 1.0f)) / sum;
  return copysign(log(sum) + (lost_in_sum == lost_in_sum ? lost_in_sum : Floats{}), x);
}

// Never beyond 1 in magnitude.
inline Floats tanh(Floats x) {
  const Floats grown = detail::expm1_in_range(detail::at_most(2.0f * abs(x), 20.0f));
  return copysign(grown / (grown + 2.0f), x);
}

// Never above 1, and accurate in relative terms down to the smallest normal numbers.
inline Floats sigmoid(Floats x) {
  const Floats decayed = exp_nonpositive(-abs(x));
  return (x < 0.0f ? decayed : splat(1.0f)) / (decayed + 1.0f);
}

inline Floats erf(Floats x) {
  const Floats a = detail::at_most(abs(x), 4.0f);
  // log(erfc a) / a on [0, 4], weighted by its effect on erf.
  const Floats slope = detail::polynomial(a, -1.12837919f, -0.636618163f, -0.102792973f, 0.0192212999f, 1.62143209e-05f,
                                          -0.00150865941f, 0.000540419585f, -9.06779676e-05f, 6.18639114e-06f);
  return copysign(detail::expm1_in_range(a * slope), x);
}

inline Floats sin(Floats x) {
  if (any(abs(x) > 1e6f)) return detail::lane_by_lane(x, [](float value) { return sine(value); });
  return detail::shifted_sine(x, 0);
}

inline Floats cos(Floats x) {
  if (any(abs(x) > 1e6f)) return detail::lane_by_lane(x, [](float value) { return cosine(value); });
  return detail::shifted_sine(x, 1);
}

inline Floats floor(Floats x) {
#if defined(ORT_STRATEGY_NEON)
  return vrndmq_f32(x);
#else
  const Floats nearest = copysign((abs(x) + 0x1p23f) - 0x1p23f, x);
  return abs(x) < 0x1p23f ? (nearest > x ? nearest - 1.0f : nearest) : x;
#endif
}

inline Floats pow(Floats base, Floats exponent) {
  for (int lane = 0; lane < kLanes; ++lane) base[lane] = std::pow(base[lane], exponent[lane]);
  return base;
}

}  // namespace ort_strategy

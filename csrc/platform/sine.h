// The sine and cosine of any float. MinGW's use the x87 instructions, which know only 66 bits of pi.
#pragma once

#include <cmath>
#include <cstdint>
#include <numbers>

namespace ort_strategy {

#ifdef __MINGW32__

// sin(x + quarter_turns * pi / 2). The angle is counted in turns of 2^128, so that whole ones overflow and are gone.
inline float far_sine(float x, int quarter_turns) {
  using Turns = unsigned __int128;
  // The first 256 bits of 1 / (2 pi).
  constexpr Turns kHigh = Turns{0x28be60db9391054a} << 64 | 0x7f09d5f47d4d3770;
  constexpr Turns kLow = Turns{0x36d8a5664f10e410} << 64 | 0x7f9458eaf7aef158;
  int exponent;
  const auto digits = static_cast<int32_t>(std::frexp(x, &exponent) * 0x1p24f);
  const int shift = exponent - 24;
  const Turns unit = shift <= 0 ? kHigh >> -shift : kHigh << shift | kLow >> (128 - shift);
  const Turns turns = unit * digits + (static_cast<Turns>(quarter_turns) << 126);
  const double from_nearest_zero = static_cast<int64_t>(turns >> 63) * 0x1p-64 * std::numbers::pi;
  const bool is_falling = (turns + (Turns{1} << 126)) >> 127;
  return std::sin(is_falling ? -from_nearest_zero : from_nearest_zero);
}

inline bool is_far(float x) { return std::isfinite(x) && std::abs(x) > 1e6f; }

inline float sine(float x) { return is_far(x) ? far_sine(x, 0) : std::sin(x); }
inline float cosine(float x) { return is_far(x) ? far_sine(x, 1) : std::cos(x); }

#else

inline float sine(float x) { return std::sin(x); }
inline float cosine(float x) { return std::cos(x); }

#endif

}  // namespace ort_strategy

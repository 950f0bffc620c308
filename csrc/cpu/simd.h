// Vectors as wide as the instruction set that this translation unit is compiled for.
//
// The types are GCC and Clang vector extensions: arithmetic, comparisons, `mask ? a : b` and `v[lane]` work on them
// directly. A comparison gives `Ints` whose lanes are all ones or all zeros.
#pragma once

#include <cstdint>
#include <cstring>
#include <utility>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__SSE2__)
#include <emmintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace ort_strategy {

#if defined(__AVX512F__)
inline constexpr int kLanes = 16;
#elif defined(__AVX2__)
inline constexpr int kLanes = 8;
#else
inline constexpr int kLanes = 4;
#endif

template <typename T>
struct VectorOf {
  typedef T Type __attribute__((vector_size(kLanes * sizeof(T))));
};
template <typename T>
using Vector = typename VectorOf<T>::Type;

using Floats = Vector<float>;
using Ints = Vector<int32_t>;
using Bits = Vector<uint32_t>;

// Subtracting zero, unlike adding it, keeps the sign of -0.
inline Floats splat(float value) { return value - Floats{}; }

inline Bits to_bits(Floats v) { return reinterpret_cast<Bits>(v); }
inline Floats from_bits(Bits v) { return reinterpret_cast<Floats>(v); }

// 0, 1, 2, ...
inline Ints lane_indices() {
  Ints indices{};
  for (int lane = 0; lane < kLanes; ++lane) indices[lane] = lane;
  return indices;
}

// The mask of the first `count` lanes, for `count` from 0 to kLanes.
inline Ints first_lanes(int64_t count) { return lane_indices() < static_cast<int32_t>(count); }

inline Floats load(const float* source) {
  Floats v;
  std::memcpy(&v, source, sizeof v);
  return v;
}

inline void store(float* target, Floats v) { std::memcpy(target, &v, sizeof v); }

// Reads `count` floats, from 0 to kLanes, and no memory beyond them. The other lanes hold `fill`.
inline Floats load_partial(const float* source, int64_t count, float fill = 0.0f) {
#if defined(__AVX512F__)
  return _mm512_mask_loadu_ps(splat(fill), static_cast<__mmask16>((1u << count) - 1), source);
#elif defined(__AVX2__)
  const Ints mask = first_lanes(count);
  return mask ? Floats(_mm256_maskload_ps(source, reinterpret_cast<__m256i>(mask))) : splat(fill);
#elif defined(ORT_STRATEGY_NEON)
  if (count == kLanes) return load(source);
  const float32x2_t rest = vdup_n_f32(fill);
  const float32x2_t odd = count & 1 ? vld1_lane_f32(source + (count & 2), rest, 0) : rest;
  return count & 2 ? vcombine_f32(vld1_f32(source), odd) : vcombine_f32(odd, rest);
#else
  Floats v = splat(fill);
  for (int lane = 0; lane < kLanes; ++lane)
    if (lane < count) v[lane] = source[lane];
  return v;
#endif
}

// Writes the first `count` lanes, from 0 to kLanes.
inline void store_partial(float* target, Floats v, int64_t count) {
#if defined(__AVX512F__)
  _mm512_mask_storeu_ps(target, static_cast<__mmask16>((1u << count) - 1), v);
#elif defined(ORT_STRATEGY_NEON)
  if (count == kLanes) return store(target, v);
  if (count & 2) vst1_f32(target, vget_low_f32(v));
  if (count & 1) vst1_lane_f32(target + (count & 2), count & 2 ? vget_high_f32(v) : vget_low_f32(v), 0);
#else
  // AVX2's masked store is microcoded on AMD cores, and slower than this.
  if (count == kLanes) return store(target, v);
  for (int lane = 0; lane < kLanes; ++lane)
    if (lane < count) target[lane] = v[lane];
#endif
}

// a * b + c, rounded once where the hardware can.
inline Floats fma(Floats a, Floats b, Floats c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

inline Floats sqrt(Floats v) {
#if defined(__AVX512F__)
  return _mm512_maskz_sqrt_ps(0xffff, v);  // The unmasked form trips GCC 12's -Wuninitialized.
#elif defined(__AVX2__)
  return _mm256_sqrt_ps(v);
#elif defined(__SSE2__)
  return _mm_sqrt_ps(v);
#elif defined(__aarch64__)
  return vsqrtq_f32(v);
#else
  for (int lane = 0; lane < kLanes; ++lane) v[lane] = __builtin_sqrtf(v[lane]);
  return v;
#endif
}

inline constexpr uint32_t kSignBit = 0x80000000u;

inline Floats abs(Floats v) { return from_bits(to_bits(v) & ~kSignBit); }
inline Floats copysign(Floats magnitude, Floats sign) {
  return from_bits(to_bits(abs(magnitude)) | (to_bits(sign) & kSignBit));
}

// As in torch, a NaN on either side gives NaN.
#if defined(ORT_STRATEGY_NEON)
inline Floats maximum(Floats a, Floats b) { return vmaxq_f32(a, b); }
inline Floats minimum(Floats a, Floats b) { return vminq_f32(a, b); }
#else
inline Floats maximum(Floats a, Floats b) { return ((a > b) | (a != a)) ? a : b; }
inline Floats minimum(Floats a, Floats b) { return ((a < b) | (a != a)) ? a : b; }
#endif

// Combines the lanes as a tree, and leaves the result in every lane.
template <int kDistance = kLanes / 2, typename Combine>
inline Floats fold_lanes(Floats v, Combine combine) {
  if constexpr (kDistance == 0) {
    return v;
  } else {
#if defined(__clang__)
    Floats partners = v;
    for (int lane = 0; lane < kLanes; ++lane) partners[lane] = v[lane ^ kDistance];
#else
    const Floats partners = __builtin_shuffle(v, lane_indices() ^ kDistance);
#endif
    return fold_lanes<kDistance / 2>(combine(v, partners), combine);
  }
}

inline float horizontal_sum(Floats v) {
  return fold_lanes(v, [](Floats a, Floats b) { return a + b; })[0];
}

// NaN if any lane is.
inline float horizontal_max(Floats v) {
#if defined(ORT_STRATEGY_NEON)
  return vmaxvq_f32(v);
#else
  return fold_lanes(v, [](Floats a, Floats b) { return maximum(a, b); })[0];
#endif
}

// A bit for each lane of a mask, with the first lane's lowest.
inline uint32_t lane_bits(Ints mask) {
#if defined(__AVX512F__)
  return _mm512_test_epi32_mask(reinterpret_cast<__m512i>(mask), reinterpret_cast<__m512i>(mask));
#elif defined(__AVX2__)
  return _mm256_movemask_ps(reinterpret_cast<__m256>(mask));
#elif defined(ORT_STRATEGY_NEON)
  return vaddvq_s32(mask & Ints{1, 2, 4, 8});
#else
  return (mask[0] & 1) | (mask[1] & 2) | (mask[2] & 4) | (mask[3] & 8);
#endif
}

inline bool any(Ints mask) { return lane_bits(mask) != 0; }

// Swaps the odd blocks of `low` with the even blocks of `high`, in blocks of kBlock lanes.
template <int kBlock, int... kLane>
[[gnu::always_inline]] inline void swap_blocks(Floats& low, Floats& high, std::integer_sequence<int, kLane...>) {
  const Floats a = low, b = high;
#if defined(__clang__)
  low = __builtin_shufflevector(a, b, (kLane & kBlock ? kLanes + kLane - kBlock : kLane)...);
  high = __builtin_shufflevector(a, b, (kLane & kBlock ? kLanes + kLane : kLane + kBlock)...);
#else
  low = __builtin_shuffle(a, b, Ints{(kLane & kBlock ? kLanes + kLane - kBlock : kLane)...});
  high = __builtin_shuffle(a, b, Ints{(kLane & kBlock ? kLanes + kLane : kLane + kBlock)...});
#endif
}

template <int kBlock = kLanes / 2>
[[gnu::always_inline]] inline void transpose(Floats (&square)[kLanes]) {
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) {
    if (!(i & kBlock)) swap_blocks<kBlock>(square[i], square[i + kBlock], std::make_integer_sequence<int, kLanes>());
  }
  if constexpr (kBlock > 1) transpose<kBlock / 2>(square);
}

}  // namespace ort_strategy

// The innermost loop of every product.
#pragma once

#include <array>
#include <utility>

#include "cpu/gemm/gemm.h"

namespace ort_strategy {

// Part of an operand that will soon be needed. Tiles fetch it into the cache a line at a time, behind their arithmetic.
class Lookahead {
 public:
  Lookahead() = default;
  Lookahead(auto source, int64_t rows, int64_t columns) {
    if (!source.columns.contiguous()) {
      source = source.transposed();
      std::swap(rows, columns);
    }
    if (!source.columns.contiguous()) return;
    start_ = reinterpret_cast<uintptr_t>(source.data);
    bytes_between_ = {source.rows.stride * source.element_size, source.rows.picks};
    rows_ = rows;
    bytes_per_row_ = columns * source.element_size;
  }

  bool finished() const { return row_ == rows_ && line_ >= row_end_; }

  void fetch_line() {
    if (line_ >= row_end_) {
      if (row_ == rows_) return;
      const uintptr_t start = start_ + bytes_between_[row_++];
      line_ = start / 64 * 64;
      row_end_ = start + bytes_per_row_;
    }
    __builtin_prefetch(reinterpret_cast<const void*>(line_), 0, 2);
    line_ += 64;
  }

 private:
  Axis bytes_between_{};
  int64_t row_ = 0, rows_ = 0;
  uintptr_t start_ = 0, line_ = 0, row_end_ = 0, bytes_per_row_ = 0;
};

// About one line every hundred cycles, which main memory can sustain.
inline constexpr int kStepsPerFetch = 256 / kTileColumns;

// Up to kTileRows rows of the left operand and of the result.
struct Strip {
  const float* a[kTileRows];
  const float* addend[kTileRows];
  float* result[kTileRows];
  int64_t a_step, depth;
};

// Writes a row of a tile, from `column` on. `last_lanes` of the last vector's lanes are columns of the result.
template <int kVectors>
[[gnu::always_inline]] inline void write_sums(const Floats (&sums)[kVectors], const float* addend, float* result,
                                              int64_t column, int64_t last_lanes) {
#pragma GCC unroll 16
  for (int j = 0; j < kVectors; ++j) {
    const int64_t at = column + j * kLanes;
    if (j + 1 < kVectors || last_lanes == kLanes) {
      store(result + at, addend ? sums[j] + load(addend + at) : sums[j]);
    } else {
      store_partial(result + at, addend ? sums[j] + load_partial(addend + at, last_lanes) : sums[j], last_lanes);
    }
  }
}

#if defined(ORT_STRATEGY_NEON)
// Four steps along contiguous rows of `a`, from `k` on. NEON multiplies by any lane of a vector, so a row takes one
// load for all four. With 24 sums and 6 rows, that leaves two registers for `b`.
template <int kRows, int kVectors>
[[gnu::always_inline]] inline void add_four_steps(Floats (&sums)[kRows][kVectors], const float* const (&a)[kRows],
                                                  int64_t k, const float* b, int64_t b_step) {
  Floats factors[kRows];
#pragma GCC unroll 8
  for (int i = 0; i < kRows; ++i) factors[i] = load(a[i] + k);
  const auto step = [&](auto lane) __attribute__((always_inline)) {
    constexpr int kLane = decltype(lane)::value;
#pragma GCC unroll 4
    for (int j = 0; j < kVectors; ++j) {
      const Floats column = load(b + kLane * b_step + j * kLanes);
#pragma GCC unroll 8
      for (int i = 0; i < kRows; ++i) sums[i][j] = vfmaq_laneq_f32(sums[i][j], column, factors[i], kLane);
    }
  };
  step(std::integral_constant<int, 0>());
  step(std::integral_constant<int, 1>());
  step(std::integral_constant<int, 2>());
  step(std::integral_constant<int, 3>());
}
#endif

template <int kRows, int kVectors, bool kPairs>
void multiply_tile(const Strip& strip, const float* b, int64_t b_step, int64_t column, int64_t last_lanes,
                   Lookahead& lookahead) {
  Floats sums[kRows][kVectors];
  const float* a[kRows];
#pragma GCC unroll 8
  for (int i = 0; i < kRows; ++i) {
    a[i] = strip.a[i];
#pragma GCC unroll 4
    for (int j = 0; j < kVectors; ++j) {
      sums[i][j] = Floats{};
      __builtin_prefetch(strip.result[i] + column + j * kLanes, 1);
    }
  }

  const int64_t a_step = strip.a_step;
  int64_t k = 0;
  const auto step = [&]() __attribute__((always_inline)) {
    Floats row[kVectors];
#pragma GCC unroll 4
    for (int j = 0; j < kVectors; ++j) row[j] = load(b + j * kLanes);
#pragma GCC unroll 8
    for (int i = 0; i < kRows; ++i) {
      const float factor = a[i][k];
#pragma GCC unroll 4
      for (int j = 0; j < kVectors; ++j) sums[i][j] = multiply_add<kPairs>(factor, row[j], sums[i][j]);
    }
    k += a_step;
    b += b_step;
  };
  int64_t left = strip.depth;
#if defined(ORT_STRATEGY_NEON)
  for (; !kPairs && a_step == 1 && left >= kLanes; left -= kLanes, k += kLanes, b += kLanes * b_step) {
    if (k % kStepsPerFetch == 0) lookahead.fetch_line();
    add_four_steps(sums, a, k, b, b_step);
  }
#endif
  for (; left >= kStepsPerFetch; left -= kStepsPerFetch) {
    lookahead.fetch_line();
#pragma GCC unroll 2
    for (int i = 0; i < kStepsPerFetch; ++i) step();
  }
  for (; left > 0; --left) step();

#pragma GCC unroll 8
  for (int i = 0; i < kRows; ++i) write_sums(sums[i], strip.addend[i], strip.result[i], column, last_lanes);
}

template <bool kPairs>
inline constexpr auto kTileKernels = []<int... kIndex>(std::integer_sequence<int, kIndex...>) {
  return std::array{multiply_tile<kIndex / kTileVectors + 1, kIndex % kTileVectors + 1, kPairs>...};
}(std::make_integer_sequence<int, kTileRows * kTileVectors>());

template <bool kPairs>
auto tile_kernel(int64_t rows, int64_t vectors) {
  return kTileKernels<kPairs>[(rows - 1) * kTileVectors + vectors - 1];
}

}  // namespace ort_strategy

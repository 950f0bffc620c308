#include "cpu/gemm/gathered_product.h"

#include <array>

#include "cpu/conv/images.h"

namespace ort_strategy {
namespace {

enum Kind { kDense, kDepthwise, kPairs, kKinds };

// Rows from `height` on repeat the last one. The last vector has `last_lanes` columns.
template <int kRows, int kVectors, int kKind>
[[gnu::always_inline]] inline void multiply_tile(const GatheredProduct& product, int64_t first, int64_t height,
                                                 int64_t last_lanes) {
  const auto lanes = [&](int j) { return j + 1 < kVectors ? kLanes : last_lanes; };
  const auto row_at = [&](int i) { return first + std::min<int64_t>(i, height - 1); };
  const auto target = [&](int i) { return product.result + product.result_rows[row_at(i)]; };
  Floats sums[kRows][kVectors];
  const auto for_each_sum = [&](const auto& visit) __attribute__((always_inline)) {
#pragma GCC unroll 8
    for (int i = 0; i < kRows; ++i) {
      float* const row = target(i);
#pragma GCC unroll 4
      for (int j = 0; j < kVectors; ++j) visit(sums[i][j], row + j * kLanes, j);
    }
  };
  const auto meet_addend = [&](const auto& meet) __attribute__((always_inline)) {
    if (product.accumulates) {
      for_each_sum([&](Floats& sum, float* at, int j) { meet(sum, load_lanes(at, lanes(j))); });
    } else if (product.bias) {
      for_each_sum([&](Floats& sum, float*, int j) { meet(sum, load_lanes(product.bias + j * kLanes, lanes(j))); });
    }
  };

  for_each_sum([](Floats& sum, float* at, int j) {
    sum = Floats{};
    if (j * kLanes % 16 == 0) __builtin_prefetch(at, 1);
  });
  if (product.chained) meet_addend([](Floats& sum, Floats addend) { sum = addend; });

  const float* a[kRows];
#pragma GCC unroll 8
  for (int i = 0; i < kRows; ++i) a[i] = product.image + product.rows[row_at(i)];
  const float* b = product.panel;
#pragma GCC unroll 2
  for (const int64_t *step = product.steps, *end = step + product.size.depth; step != end; ++step) {
    Floats row[kVectors];
#pragma GCC unroll 4
    for (int j = 0; j < kVectors; ++j) row[j] = load(b + j * kLanes);
    b += kVectors * kLanes;
#pragma GCC unroll 8
    for (int i = 0; i < kRows; ++i) {
      const float* pixel = a[i] + *step;
#pragma GCC unroll 4
      for (int j = 0; j < kVectors; ++j)
        sums[i][j] = kKind == kDepthwise ? fma(load(pixel + j * kLanes), row[j], sums[i][j])
                                         : multiply_add<kKind == kPairs>(*pixel, row[j], sums[i][j]);
    }
  }

  if (!product.chained) meet_addend([](Floats& sum, Floats addend) { sum += addend; });
  for_each_sum([&](Floats& sum, float* at, int j) { store_lanes(at, sum, lanes(j)); });
}

template <int kVectors, int kKind>
[[gnu::flatten]] void multiply_panel(const GatheredProduct product) {
  const int64_t rows = product.size.rows, last_lanes = product.size.columns - (kVectors - 1) * kLanes;
  int64_t row = 0;
  for (; last_lanes == kLanes && row + kTileRows <= rows; row += kTileRows)
    multiply_tile<kTileRows, kVectors, kKind>(product, row, kTileRows, kLanes);
  constexpr int kFewRows = 4;
  for (; rows - row > kFewRows; row += kTileRows)
    multiply_tile<kTileRows, kVectors, kKind>(product, row, rows - row, last_lanes);
  if (rows - row > 2)
    multiply_tile<kFewRows, kVectors, kKind>(product, row, rows - row, last_lanes);
  else if (row < rows)
    multiply_tile<2, kVectors, kKind>(product, row, rows - row, last_lanes);
}

constexpr auto kPanelKernels = []<int... kIndex>(std::integer_sequence<int, kIndex...>) {
  return std::array{multiply_panel<kIndex / kKinds + 1, kIndex % kKinds>...};
}(std::make_integer_sequence<int, kKinds * kTileVectors>());

}  // namespace

void multiply(const GatheredProduct& product) {
  const Kind kind = product.pairs ? kPairs : product.depthwise ? kDepthwise : kDense;
  kPanelKernels[(ceil_div(product.size.columns, kLanes) - 1) * kKinds + kind](product);
}

}  // namespace ort_strategy

#include "gathered_product.h"

#include <array>

namespace ort_strategy {
namespace {

// Rows past the last one repeat it, and are not stored.
template <int kRows, int kVectors, bool kDepthwise>
void multiply_tile(const GatheredProduct& product, int64_t first) {
  const int64_t height = std::min<int64_t>(kRows, product.size.rows - first);
  const int64_t last_lanes = product.size.columns - (kVectors - 1) * kLanes;
  const Result result = product.result;
  const auto is_whole = [&](int j) { return j + 1 < kVectors || last_lanes == kLanes; };
  const auto addend = [&](const float* row, int j) {
    return is_whole(j) ? load(row + j * kLanes) : load_partial(row + j * kLanes, last_lanes);
  };

  Floats sums[kRows][kVectors];
  const float* a[kRows];
#pragma GCC unroll 8
  for (int i = 0; i < kRows; ++i) {
    const int64_t row = first + std::min<int64_t>(i, height - 1);
    a[i] = product.image + product.rows[row];
    const float* start = product.chained ? result.addend_row(row) : nullptr;
#pragma GCC unroll 4
    for (int j = 0; j < kVectors; ++j) {
      sums[i][j] = start ? addend(start, j) : Floats{};
      __builtin_prefetch(result.row(row) + j * kLanes, 1);
    }
  }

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
        sums[i][j] = fma(kDepthwise ? load(pixel + j * kLanes) : splat(*pixel), row[j], sums[i][j]);
    }
  }

#pragma GCC unroll 8
  for (int i = 0; i < kRows; ++i) {
    if (i >= height) continue;
    const float* rest = product.chained ? nullptr : result.addend_row(first + i);
    float* const target = result.row(first + i);
#pragma GCC unroll 4
    for (int j = 0; j < kVectors; ++j) {
      const Floats total = rest ? sums[i][j] + addend(rest, j) : sums[i][j];
      is_whole(j) ? store(target + j * kLanes, total) : store_partial(target + j * kLanes, total, last_lanes);
    }
  }
}

template <int kVectors, bool kDepthwise>
void multiply_panel(const GatheredProduct& product) {
  constexpr int kFewRows = kTileRows / 2;
  int64_t row = 0;
  for (; product.size.rows - row > kFewRows; row += kTileRows)
    multiply_tile<kTileRows, kVectors, kDepthwise>(product, row);
  if (row < product.size.rows) multiply_tile<kFewRows, kVectors, kDepthwise>(product, row);
}

constexpr auto kPanelKernels = []<int... kIndex>(std::integer_sequence<int, kIndex...>) {
  return std::array{multiply_panel<kIndex / 2 + 1, kIndex % 2 == 1>...};
}(std::make_integer_sequence<int, 2 * kTileVectors>());

}  // namespace

void multiply(const GatheredProduct& product) {
  kPanelKernels[(ceil_div(product.size.columns, kLanes) - 1) * 2 + product.depthwise](product);
}

}  // namespace ort_strategy

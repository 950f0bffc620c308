#include "cpu/gemm/pairs.h"

#include "cpu/gemm/gemm.h"

namespace ort_strategy {
namespace {

constexpr int kRowsAhead = 8;  // Rows are too short for the hardware to find the next one in time.

void prefetch_rows(HalfMatrix source, int64_t first, int64_t height, int64_t width) {
  for (int64_t row = first; row < std::min(first + 2, height) && source.columns.contiguous(); ++row)
    for (int64_t byte = 0; byte < width * source.element_size; byte += 64) __builtin_prefetch(source.row(row) + byte);
}

}  // namespace

Halves HalfMatrix::gather(int64_t index, int64_t first, int64_t end) const {
  const int64_t count = std::min<int64_t>(kLanes, end - first);
  if (element_size == sizeof(float)) {
    Floats floats{};
    for (int lane = 0; lane < count; ++lane)
      floats[lane] = reinterpret_cast<const float*>(row(index))[columns[first + lane]];
    return narrow(floats);
  }
  Halves halves{};
  for (int lane = 0; lane < count; ++lane)
    halves[lane] = reinterpret_cast<const uint16_t*>(row(index))[columns[first + lane]];
  return halves;
}

void pair_along_rows(HalfMatrix source, int64_t height, int64_t width, float* pairs, int64_t stride) {
  for (int64_t row = 0; row < height; ++row)
    for (int64_t column = 0; column < width; column += 2 * kLanes)
      store(pairs + row * stride + column / 2, source.pairs_along(row, column, width));
}

void pair_across_rows(HalfMatrix source, int64_t height, int64_t width, float* pairs, int64_t stride) {
  for (int64_t row = 0; row < height; row += 2) {
    prefetch_rows(source, row + kRowsAhead, height, width);
    for (int64_t column = 0; column < width; column += kLanes)
      store(pairs + row / 2 * stride + column, source.pairs_across(row, row + 1, height, column, width));
  }
}

void pack_narrow_panels(HalfMatrix source, int64_t depth, int64_t columns, float* panels, int64_t panel_stride) {
  const int64_t steps = ceil_div(depth, 2), stride = round_up(columns, kLanes);
  const Scratch<float> pairs(steps * stride);
  pair_across_rows(source, depth, columns, pairs.data(), stride);
  pack_narrow_panels(Matrix{pairs.data(), {stride}}, steps, columns, panels, panel_stride);
}

template <>
void PackedMatrix::pack(HalfMatrix source, int64_t depth, int64_t columns) {
  depth_ = ceil_div(depth, 2);
  width_ = round_up(columns, kLanes);
  const auto target = [&](int64_t column) {
    const int64_t first = column / kTileColumns * kTileColumns;
    return std::pair(panel(first) + (column - first), panel_width(first));
  };
  if (source.columns.contiguous() || !source.rows.contiguous()) {
    for (int64_t k = 0; k < depth; k += 2) {
      prefetch_rows(source, k + kRowsAhead, depth, columns);
      for (int64_t column = 0; column < columns; column += kLanes) {
        const auto [start, width] = target(column);
        store(start + k / 2 * width, source.pairs_across(k, k + 1, depth, column, columns));
      }
    }
    return;
  }
  const HalfMatrix lines = source.transposed();
  for (int64_t column = 0; column < columns; column += kLanes) {
    const auto [start, width] = target(column);
    for (int64_t k = 0; k < depth_; k += kLanes) {
      Floats square[kLanes];
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i)
        square[i] = column + i < columns ? lines.pairs_along(column + i, 2 * k, depth) : Floats{};
      transpose(square);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i)
        if (k + i < depth_) store(start + (k + i) * width, square[i]);
    }
  }
}

}  // namespace ort_strategy

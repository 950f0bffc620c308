// Sums and maxima of a tile. Sums move to float64 after a few dozen terms, so that their error does not grow with
// length.
#pragma once

#include <algorithm>

#include "cpu/rows/tile.h"
#include "cpu/vector_math.h"

namespace ort_strategy {

inline double sum_of(const float* row, int64_t columns) {
  constexpr int64_t kStep = 4 * kLanes, kBlock = 16 * kStep;
  if (columns <= kLanes) return horizontal_sum(load_partial(row, columns));
  double total = 0;
  for (int64_t begin = 0; begin < columns; begin += kBlock) {
    const int64_t end = std::min(begin + kBlock, columns);
    Floats sums[4] = {};
    int64_t column = begin;
    for (; column + kStep <= end; column += kStep)
      for (int part = 0; part < 4; ++part) sums[part] += load(row + column + part * kLanes);
    for (; column + kLanes <= end; column += kLanes) sums[0] += load(row + column);
    if (column < end) sums[1] += load_partial(row + column, end - column);
    total += horizontal_sum((sums[0] + sums[1]) + (sums[2] + sums[3]));
  }
  return total;
}

// NaN if any element is; -inf if there are none.
inline float max_of(const float* row, int64_t columns) {
  Floats even = splat(-kInfinity), odd = even;
  int64_t column = 0;
  for (; column + 2 * kLanes <= columns; column += 2 * kLanes) {
    even = maximum(load(row + column), even);
    odd = maximum(load(row + column + kLanes), odd);
  }
  for (; column < columns; column += kLanes)
    even = maximum(load_partial(row + column, std::min<int64_t>(kLanes, columns - column), -kInfinity), even);
  return horizontal_max(maximum(even, odd));
}

inline void add_widened(Floats terms, double* totals) {
  float lanes[kLanes];
  store(lanes, terms);
#pragma GCC unroll 1  // Left as a loop, it is vectorised.
  for (int lane = 0; lane < kLanes; ++lane) totals[lane] += lanes[lane];
}

// Adds each column of the contiguous rows to its entry of `totals`.
inline void add_columns(const float* rows, TileSize size, double* totals) {
  constexpr int64_t kBlock = 16;
  for (int64_t begin = 0; begin < size.rows; begin += kBlock) {
    const int64_t end = std::min(begin + kBlock, size.rows);
    const auto sum_down = [&](int64_t column, auto read) {
      Floats sum = read(rows + begin * size.columns + column);
      for (int64_t row = begin + 1; row < end; ++row) sum += read(rows + row * size.columns + column);
      return sum;
    };
    int64_t column = 0;
    for (; column + kLanes <= size.columns; column += kLanes) add_widened(sum_down(column, load), totals + column);
    if (const int64_t rest = size.columns - column) {
      const Floats sum = sum_down(column, [rest](const float* at) { return load_partial(at, rest); });
      for (int lane = 0; lane < rest; ++lane) totals[column + lane] += sum[lane];
    }
  }
}

}  // namespace ort_strategy

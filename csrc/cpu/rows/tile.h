// Tiles, the values that a row program computes on, and the loop that applies a function to them.
#pragma once

#include <cstdint>

#include "cpu/simd.h"

namespace ort_strategy {

// A few rows of floats, in a register of the interpreter or in place in a tensor.
struct Tile {
  const float* data;
  int64_t row_stride;
  bool repeats;  // Each row is one number, repeated for as many columns as are asked for.

  const float* row(int64_t index) const { return data + index * row_stride; }
};

struct TileSize {
  int64_t rows;
  int64_t columns;

  int64_t count() const { return rows * columns; }
};

// Tiles hold booleans as 0 and 1.
inline Floats truth(Ints mask) { return mask ? splat(1.0f) : Floats{}; }

namespace detail {

template <bool kRepeats>
struct RowReader;

template <>
struct RowReader<false> {
  explicit RowReader(const float* row) : row(row) {}
  Floats at(int64_t column) const { return load(row + column); }
  Floats tail(int64_t column, int64_t count) const { return load_partial(row + column, count); }
  const float* row;
};

template <>
struct RowReader<true> {
  explicit RowReader(const float* row) : value(splat(*row)) {}
  Floats at(int64_t) const { return value; }
  Floats tail(int64_t, int64_t) const { return value; }
  Floats value;
};

// A tile whose `repeats` is known at compile time.
template <bool kRepeats>
struct TypedTile : Tile {
  RowReader<kRepeats> reader(int64_t index) const { return RowReader<kRepeats>(row(index)); }
  // Whether the rows follow one another, so that they can be read as one.
  bool is_flat(int64_t columns) const { return row_stride == (kRepeats ? 0 : columns); }
};

template <typename Function, typename... Readers>
[[gnu::always_inline]] inline void map_row(Function function, float* result, int64_t columns, Readers... readers) {
  // Several vectors at once hide the latency of long chains of arithmetic.
  constexpr int kBatch = kLanes < 16 ? 4 : 2;
  int64_t column = 0;
  for (; column + kBatch * kLanes <= columns; column += kBatch * kLanes) {
    Floats values[kBatch];
#pragma GCC unroll 4
    for (int i = 0; i < kBatch; ++i) values[i] = function(readers.at(column + i * kLanes)...);
#pragma GCC unroll 4
    for (int i = 0; i < kBatch; ++i) store(result + column + i * kLanes, values[i]);
  }
  for (; column + kLanes <= columns; column += kLanes) store(result + column, function(readers.at(column)...));
  if (const int64_t rest = columns - column)
    store_partial(result + column, function(readers.tail(column, rest)...), rest);
}

}  // namespace detail

// Writes `function` of the first `kArity` operands to the contiguous rows of `result`. The tile is not empty.
template <int kArity, typename Function, typename... Typed>
[[gnu::flatten]] void map_tiles(Function function, const Tile* operands, float* result, TileSize size, Typed... typed) {
  if constexpr (sizeof...(typed) < kArity) {
    const Tile& next = operands[sizeof...(typed)];
    if (next.repeats)
      return map_tiles<kArity>(function, operands, result, size, typed..., detail::TypedTile<true>{next});
    map_tiles<kArity>(function, operands, result, size, typed..., detail::TypedTile<false>{next});
  } else {
    if ((typed.is_flat(size.columns) && ...)) size = {1, size.count()};
    if (size.columns == kLanes) {  // The branches of a row's loops would cost more than its one vector.
      for (int64_t row = 0; row < size.rows; ++row) store(result + row * kLanes, function(typed.reader(row).at(0)...));
      return;
    }
    for (int64_t row = 0; row < size.rows; ++row)
      detail::map_row(function, result + row * size.columns, size.columns, typed.reader(row)...);
  }
}

// Copies a tile to rows that lie `row_stride` apart.
inline void copy_tile(const Tile& tile, float* result, int64_t row_stride, TileSize size) {
  const auto identity = [](Floats x) { return x; };
  if (row_stride == size.columns) return map_tiles<1>(identity, &tile, result, size);
  if (size.columns == 1) {  // As in interleaving.
    for (int64_t row = 0; row < size.rows; ++row) result[row * row_stride] = *tile.row(row);
    return;
  }
  for (int64_t row = 0; row < size.rows; ++row) {
    const Tile one_row{tile.row(row), 0, tile.repeats};
    map_tiles<1>(identity, &one_row, result + row * row_stride, {1, size.columns});
  }
}

}  // namespace ort_strategy

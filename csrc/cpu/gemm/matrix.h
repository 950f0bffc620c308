// Views of float matrices, as products read and write them. Sizes travel separately.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <type_traits>

namespace ort_strategy {

// How far each position along an axis is from the start, in elements.
struct Axis {
  int64_t stride;
  const int64_t* picks = nullptr;  // If given, position i stands for picks[i].

  int64_t operator[](int64_t position) const { return (picks ? picks[position] : position) * stride; }
  bool contiguous() const { return stride == 1 && !picks; }

  // Drops the first `count` positions, and returns how far that moves the start.
  int64_t skip(int64_t count) {
    if (!picks) return count * stride;
    picks += count;
    return 0;
  }
};

struct Matrix {
  static constexpr int64_t element_size = sizeof(float);
  const float* data;
  Axis rows, columns{1};

  const float* row(int64_t index) const { return data + rows[index]; }
  Matrix transposed() const { return {data, columns, rows}; }

  Matrix from(int64_t row, int64_t column) const {
    Matrix rest = *this;
    rest.data += rest.rows.skip(row) + rest.columns.skip(column);
    return rest;
  }
};

// Where a product goes: result = addend + product. The rows of both are contiguous, and they may be the same memory.
struct Result {
  float* data;
  Axis rows;
  const float* addend = nullptr;
  Axis addend_rows{0};  // With a stride of zero the addend is a bias.

  float* row(int64_t index) const { return data + rows[index]; }
  const float* addend_row(int64_t index) const { return addend ? addend + addend_rows[index] : nullptr; }
  Result accumulating(bool wanted = true) const { return wanted ? Result{data, rows, data, rows} : *this; }

  Result from(int64_t row, int64_t column) const {
    Result rest = *this;
    rest.data += rest.rows.skip(row) + column;
    if (addend) rest.addend += rest.addend_rows.skip(row) + column;
    return rest;
  }
};

// T is float, or uint16_t for bfloat16.
template <class T>
bool any_nonzero(const T* row, int64_t length, int64_t stride) {
  using Word = std::conditional_t<std::is_same_v<T, float>, uint32_t, uint16_t>;
  constexpr int64_t kBlock = 64;  // A dense row is recognised in its first block.
  for (int64_t begin = 0; begin < length; begin += kBlock) {
    const int64_t end = std::min(begin + kBlock, length);
    Word bits = 0;
    for (int64_t i = begin; i < end; ++i) bits |= std::bit_cast<Word>(row[i * stride]);
    if (static_cast<Word>(bits << 1)) return true;  // Without the sign: -0.0 is zero, and NaN is not.
  }
  return false;
}

}  // namespace ort_strategy

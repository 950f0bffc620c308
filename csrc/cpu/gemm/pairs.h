// Products in bfloat16. Two neighbours along the depth share a 32-bit lane, and one instruction adds both their
// products to a float32 sum. So a matrix of such pairs passes through the float32 code as one of half the depth.
#pragma once

#include "cpu/gemm/matrix.h"
#include "cpu/half.h"
#include "cpu/tensor.h"

namespace ort_strategy {

// An operand of a bfloat16 product. It may be stored in float32, and is then rounded as it is read.
struct HalfMatrix {
  const std::byte* data;
  int64_t element_size;
  Axis rows, columns{1};

  static HalfMatrix of(const void* data, Type type, Axis rows, Axis columns = {1}) {
    require(type == Type::kBfloat16 || type == Type::kFloat32, "an operand must be bfloat16 or float32");
    return {static_cast<const std::byte*>(data), type == Type::kFloat32 ? 4 : 2, rows, columns};
  }

  static HalfMatrix of(Matrix matrix) { return of(matrix.data, Type::kFloat32, matrix.rows, matrix.columns); }

  const std::byte* row(int64_t index) const { return data + rows[index] * element_size; }
  HalfMatrix transposed() const { return {data, element_size, columns, rows}; }

  HalfMatrix from(int64_t row, int64_t column) const {
    HalfMatrix rest = *this;
    rest.data += (rest.rows.skip(row) + rest.columns.skip(column)) * element_size;
    return rest;
  }

  // The elements of a row from column `first` on, with zeros from column `end` on.
  [[gnu::always_inline]] Halves load(int64_t index, int64_t first, int64_t end) const {
    if (first + kLanes > end || !columns.contiguous()) return gather(index, first, end);
    const std::byte* const start = row(index) + first * element_size;
    if (element_size == sizeof(float)) return narrow(ort_strategy::load(reinterpret_cast<const float*>(start)));
    Halves halves;
    std::memcpy(&halves, start, sizeof halves);
    return halves;
  }

  // Each lane has two neighbours of a row.
  [[gnu::always_inline]] Floats pairs_along(int64_t index, int64_t first, int64_t end) const {
    return concatenate(load(index, first, end), load(index, first + kLanes, end));
  }

  // Each lane has an element of the row `upper` and one of the row `lower`, which is taken as zeros from `height` on.
  [[gnu::always_inline]] Floats pairs_across(int64_t upper, int64_t lower, int64_t height, int64_t first,
                                             int64_t end) const {
    const Bits high = lower < height ? __builtin_convertvector(load(lower, first, end), Bits) << 16 : Bits{};
    return from_bits(__builtin_convertvector(load(upper, first, end), Bits) | high);
  }

 private:
  Halves gather(int64_t index, int64_t first, int64_t end) const;
};

// sums + a * b, with `a` in every lane. With kPairs, `a` and each lane of `b` hold a pair.
template <bool kPairs>
[[gnu::always_inline]] inline Floats multiply_add(float a, Floats b, Floats sums) {
  if constexpr (kPairs) {
    return dot_pairs(from_bits(Bits{} + std::bit_cast<uint32_t>(a)), b, sums);
  } else {
    return fma(splat(a), b, sums);
  }
}

// Writes `height` rows of pairs along the rows of `source`, `stride` apart, each padded with zeros to whole vectors.
void pair_along_rows(HalfMatrix source, int64_t height, int64_t width, float* pairs, int64_t stride);

// Writes a row of pairs for every two rows of `source`, in the same way.
void pair_across_rows(HalfMatrix source, int64_t height, int64_t width, float* pairs, int64_t stride);

}  // namespace ort_strategy

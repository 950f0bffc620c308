// Matrix products. Every element of a result is summed in float32, in one fixed order whatever the number of threads.
#pragma once

#include <cstdint>

#include "cpu/gemm/matrix.h"
#include "cpu/gemm/pairs.h"
#include "cpu/scratch.h"
#include "cpu/simd.h"
#include "cpu/threads.h"

namespace ort_strategy {

// The result is computed in tiles that stay in registers: 24 of 32, or 12 of 16.
inline constexpr int kTileRows = 6;
#if defined(__AVX512F__) || defined(__aarch64__)
inline constexpr int kTileVectors = 4;
#else
inline constexpr int kTileVectors = 2;
#endif
inline constexpr int kTileColumns = kTileVectors * kLanes;

// A sparse product's tile is a single row.
inline constexpr int kSparseTileVectors = 12;
inline constexpr int kSparseTileColumns = kSparseTileVectors * kLanes;

// [rows, depth] times [depth, columns].
struct ProductSize {
  int64_t rows, columns, depth;

  // In the unit of `Threads`.
  int64_t work() const { return (rows + kTileRows) * round_up(columns, kLanes) * (depth + 1) / 32; }
};

// An operand, copied into panels one tile wide so that products read it in order.
template <int kPanelColumns>
class Panels {
 public:
  // Makes room for a matrix up to this size.
  Panels(int64_t depth, int64_t columns) : memory_(depth * round_up(columns, kLanes)) {}

  void pack(Matrix source, int64_t depth, int64_t columns);
  void pack(HalfMatrix source, int64_t depth, int64_t columns);  // As pairs, which take half the depth.
  bool all_finite() const;

  // The panel that starts at `column`, and the length of its rows. The last one is padded with zeros to whole vectors.
  float* panel(int64_t column) const { return memory_.data() + column * depth_; }
  int64_t panel_width(int64_t column) const { return std::min<int64_t>(kPanelColumns, width_ - column); }

 private:
  Scratch<float> memory_;
  int64_t depth_ = 0, width_ = 0;
};

using PackedMatrix = Panels<kTileColumns>;

template <>
void PackedMatrix::pack(HalfMatrix source, int64_t depth, int64_t columns);

// The length of the fewest equal blocks, none longer than `most`, that cover `total`.
constexpr int64_t even_block(int64_t total, int64_t most, int64_t multiple) {
  return total <= most ? total : round_up(ceil_div(total, ceil_div(total, most)), multiple);
}

// The product on the calling thread, for operands that are in cache or used many times. `size` may cover just the top
// left of `b`. `a` is read in place, and its columns cannot be picked.
void multiply(ProductSize size, Matrix a, const PackedMatrix& b, Result result);
void multiply(ProductSize size, HalfMatrix a, const PackedMatrix& pairs, Result result);

// The product of any two matrices.
void gemm(Threads threads, ProductSize size, Matrix a, Matrix b, Result result);
void gemm(Threads threads, ProductSize size, HalfMatrix a, HalfMatrix b, Result result);

// Whether enough of `a` seems to be zeros, as after a ReLU, for `sparse_gemm` to be the quicker.
bool is_worth_skipping_zeros(ProductSize size, Matrix a);

// The same product, without the terms that are zero because an element of `a` is. No size may be zero.
void sparse_gemm(Threads threads, ProductSize size, Matrix a, Matrix b, Result result);

// Copies `source` into panels of kTileRows columns and `depth` rows, which start `panel_stride` apart.
void pack_narrow_panels(Matrix source, int64_t depth, int64_t columns, float* panels, int64_t panel_stride);
void pack_narrow_panels(HalfMatrix source, int64_t depth, int64_t columns, float* panels, int64_t panel_stride);

}  // namespace ort_strategy

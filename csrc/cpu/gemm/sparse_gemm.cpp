// A row of the result adds up rows of the right operand, one for each nonzero in its row of the left one. Every
// multiply-add then loads a vector of its own, so the right operand is taken in panels that stay in the L1 cache.
#include <array>
#include <bit>

#include "cpu/gemm/gemm_tile.h"

namespace ort_strategy {
namespace {

// One bit for each position along the depth of a panel.
using Terms = uint64_t;

constexpr int64_t kPanelBytes = 24 << 10;
constexpr int64_t kPanelDepth =
    std::min<int64_t>({kPanelBytes / sizeof(float) / kSparseTileColumns, kSparseTileColumns, 64});
static_assert(kPanelDepth % kLanes == 0 && kPanelDepth <= kSparseTileColumns);

// A part of the result of this size stays in the L2 cache while the depth is worked off.
constexpr int64_t kMostRows = 256, kMostColumns = 5 * kSparseTileColumns;
// Anything smaller does not repay the packing.
constexpr int64_t kLeastRows = 64, kLeastDepth = 16;

template <int kVectors>
void add_terms(Floats (&sums)[kVectors], Terms terms, const float* factors, const float* panel) {
  for (; terms; terms &= terms - 1) {
    const unsigned k = std::countr_zero(terms);
    const Floats factor = splat(factors[k]);
    const float* row = panel + k * kVectors * kLanes;
    asm("" : "+r"(row));  // Or GCC indexes every load, which takes Intel's cores twice the work to issue.
#pragma GCC unroll 16
    for (int j = 0; j < kVectors; ++j) sums[j] = fma(factor, load(row + j * kLanes), sums[j]);
  }
}

// Some rows of the left operand, as deep as a panel.
class Factors {
 public:
  explicit Factors(int64_t most_rows) : values_(most_rows, kPanelDepth), nonzeros_(most_rows) {}

  void pack(Matrix source, int64_t rows, int64_t depth) {
    values_.pack(source, rows, depth);
    stride_ = round_up(depth, kLanes);
    for (int64_t i = 0; i < rows; ++i) {
      Terms terms = 0;
      for (int64_t k = 0; k < depth; k += kLanes) terms |= Terms{lane_bits(load(row(i) + k) != 0.0f)} << k;
      nonzeros_[i] = terms;
    }
  }

  const float* row(int64_t index) const { return values_.panel(0) + index * stride_; }
  Terms nonzeros(int64_t index) const { return nonzeros_[index]; }

 private:
  Panels<kSparseTileColumns> values_;
  Scratch<Terms> nonzeros_;
  int64_t stride_ = 0;
};

template <int kVectors>
void multiply_panel(ProductSize size, const Factors& a, const Panels<kSparseTileColumns>& b, Result result) {
  // Zero times an infinity is NaN, so then no term may be left out.
  const Terms forced = b.all_finite() ? 0 : ~Terms{0} >> (64 - size.depth);
  const int64_t last_lanes = size.columns - (kVectors - 1) * kLanes;
  const float* const panel = b.panel(0);
  for (int64_t i = 0; i < size.rows; ++i) {
    const float* const addend = result.addend_row(i);
    float* const target = result.row(i);
    for (int column = 0; column < kVectors * kLanes; column += 16) __builtin_prefetch(target + column, 1);
    Floats sums[kVectors]{};
    add_terms(sums, a.nonzeros(i) | forced, a.row(i), panel);
    write_sums(sums, addend, target, 0, last_lanes);
  }
}

constexpr auto kPanelKernels = []<int... kIndex>(std::integer_sequence<int, kIndex...>) {
  return std::array{multiply_panel<kIndex + 1>...};
}(std::make_integer_sequence<int, kSparseTileVectors>());

int64_t panel_columns(ProductSize size) { return even_block(size.columns, kSparseTileColumns, kLanes); }

void multiply_part(ProductSize size, Matrix a, Matrix b, Result result) {
  const int64_t depth_step = even_block(size.depth, kPanelDepth, kLanes), column_step = panel_columns(size);
  Factors factors(size.rows);
  Panels<kSparseTileColumns> panel(depth_step, column_step);
  for (int64_t k = 0; k < size.depth; k += depth_step) {
    const int64_t depth = std::min(depth_step, size.depth - k);
    factors.pack(a.from(0, k), size.rows, depth);
    for (int64_t column = 0; column < size.columns; column += column_step) {
      const int64_t width = std::min(column_step, size.columns - column);
      panel.pack(b.from(k, column), depth, width);
      const auto kernel = kPanelKernels[ceil_div(width, kLanes) - 1];
      kernel({size.rows, width, depth}, factors, panel, result.from(0, column).accumulating(k > 0));
    }
  }
}

}  // namespace

bool is_worth_skipping_zeros(ProductSize size, Matrix a) {
  if (size.rows < kLeastRows || size.depth < kLeastDepth || size.columns < kSparseTileColumns) return false;
  // With AVX2, the two kernels are level at 60% of nonzeros. Wider vectors leave a panel half as deep, and a narrow
  // tile waits for its own sums. For the other instruction sets the level is a cautious guess.
  constexpr int kSamples = 128, kLevel = kLanes == 8 ? 76 : 32, kVectorsToKeepBusy = 10;
  const int64_t vectors = std::min<int64_t>(panel_columns(size) / kLanes, kVectorsToKeepBusy);
  const int64_t most = kLevel * vectors / kVectorsToKeepBusy;
  int nonzeros = 0;
  for (uint32_t i = 1; i <= kSamples && nonzeros <= most; ++i) {
    // Multiples of two irrational fractions cover the matrix evenly, and follow no pattern that it may have.
    const uint64_t down = i * 0xc13fa9a9u, across = i * 0x91e10da5u;
    nonzeros += a.row(down * size.rows >> 32)[a.columns[across * size.depth >> 32]] != 0;
  }
  return nonzeros <= most;
}

void sparse_gemm(Threads threads, ProductSize size, Matrix a, Matrix b, Result result) {
  threads = threads.for_work(size.work());
  int64_t down = ceil_div(size.rows, kMostRows), across = ceil_div(size.columns, kMostColumns);
  // A few parts must go round evenly. Each packs its own operands, so it should be about twice as wide as it is tall.
  while (down * across % threads.count() != 0 && down * across < 4 * threads.count()) {
    ++(2 * size.rows / down > size.columns / across ? down : across);
  }
  const int64_t rows = ceil_div(size.rows, down), columns = round_up(ceil_div(size.columns, across), kLanes);
  across = ceil_div(size.columns, columns);
  threads.for_each(ceil_div(size.rows, rows) * across, [&](int64_t part) {
    const int64_t row = part / across * rows, column = part % across * columns;
    multiply_part({std::min(rows, size.rows - row), std::min(columns, size.columns - column), size.depth},
                  a.from(row, 0), b.from(0, column), result.from(row, column));
  });
}

}  // namespace ort_strategy

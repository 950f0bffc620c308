// A block of the right operand is packed to stay in the L2 cache, and a few rows of the left one sweep across it.
#include "gemm.h"

#include <unistd.h>

#include <array>
#include <utility>

namespace ort_strategy {
namespace {

// Each block of the depth is summed from zero, which also keeps long sums accurate.
constexpr int64_t kMostDepth = 384;
constexpr int64_t kRowsPackedAtOnce = 16 * kTileRows;

int64_t l2_cache_bytes() {
#ifdef _SC_LEVEL2_CACHE_SIZE
  if (const int64_t bytes = sysconf(_SC_LEVEL2_CACHE_SIZE); bytes > 0) return bytes;
#endif
  return 512 << 10;
}

// The length of the fewest equal blocks, none longer than `most`, that cover `total`.
int64_t even_block(int64_t total, int64_t most, int64_t multiple) {
  return round_up(ceil_div(total, ceil_div(total, most)), multiple);
}

struct Blocking {
  int64_t depth, columns;

  explicit Blocking(ProductSize size) {
    static const int64_t block_floats =
        std::clamp<int64_t>(l2_cache_bytes() * 3 / 8, 128 << 10, 1 << 20) / sizeof(float);
    depth = std::min(size.depth, even_block(size.depth, kMostDepth, kLanes));
    columns = even_block(size.columns, block_floats / depth / kTileColumns * kTileColumns, kTileColumns);
  }
};

// Up to kTileRows rows of the left operand and of the result.
struct Strip {
  const float* a[kTileRows];
  const float* addend[kTileRows];
  float* result[kTileRows];
  int64_t a_step, depth;
};

// `last_lanes` of the last vector's lanes are columns of the result.
template <int kRows, int kVectors>
void multiply_tile(const Strip& strip, const float* b, int64_t b_step, int64_t column, int64_t last_lanes) {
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
#pragma GCC unroll 2
  for (int64_t left = strip.depth, k = 0; left > 0; --left, k += a_step, b += b_step) {
    Floats row[kVectors];
#pragma GCC unroll 4
    for (int j = 0; j < kVectors; ++j) row[j] = load(b + j * kLanes);
#pragma GCC unroll 8
    for (int i = 0; i < kRows; ++i) {
      const Floats factor = splat(a[i][k]);
#pragma GCC unroll 4
      for (int j = 0; j < kVectors; ++j) sums[i][j] = fma(factor, row[j], sums[i][j]);
    }
  }

#pragma GCC unroll 8
  for (int i = 0; i < kRows; ++i) {
    const float* addend = strip.addend[i];
    float* result = strip.result[i];
#pragma GCC unroll 4
    for (int j = 0; j < kVectors; ++j) {
      const int64_t at = column + j * kLanes;
      if (j + 1 < kVectors || last_lanes == kLanes) {
        store(result + at, addend ? sums[i][j] + load(addend + at) : sums[i][j]);
      } else {
        store_partial(result + at, addend ? sums[i][j] + load_partial(addend + at, last_lanes) : sums[i][j],
                      last_lanes);
      }
    }
  }
}

constexpr auto kTileKernels = []<int... kIndex>(std::integer_sequence<int, kIndex...>) {
  return std::array{multiply_tile<kIndex / kTileVectors + 1, kIndex % kTileVectors + 1>...};
}(std::make_integer_sequence<int, kTileRows * kTileVectors>());

// Multiplies `a` by the block of `b` that starts at `first_depth` and `first_column`.
void multiply_block(ProductSize size, Matrix a, const PackedMatrix& b, int64_t first_depth, int64_t first_column,
                    Result result) {
  Strip strip;
  strip.a_step = a.columns.stride;
  strip.depth = size.depth;
  for (int64_t row = 0; row < size.rows; row += kTileRows) {
    const int64_t height = std::min<int64_t>(kTileRows, size.rows - row);
    for (int64_t i = 0; i < height; ++i) {
      strip.a[i] = a.row(row + i);
      strip.addend[i] = result.addend_row(row + i);
      strip.result[i] = result.row(row + i);
    }
    for (int64_t column = 0; column < size.columns; column += kTileColumns) {
      const int64_t width = std::min<int64_t>(kTileColumns, size.columns - column), vectors = ceil_div(width, kLanes);
      const int64_t b_step = b.panel_width(first_column + column);
      kTileKernels[(height - 1) * kTileVectors + vectors - 1](
          strip, b.panel(first_column + column) + first_depth * b_step, b_step, column, width - (vectors - 1) * kLanes);
    }
  }
}

// Calls `body(block, first_depth, first_column, its part of the result)` for each block of the right operand.
template <class Body>
void for_each_block(ProductSize size, Blocking blocking, Result result, const Body& body) {
  for (int64_t column = 0; column < size.columns; column += blocking.columns) {
    for (int64_t k = 0; k < size.depth; k += blocking.depth) {
      const ProductSize block{size.rows, std::min(blocking.columns, size.columns - column),
                              std::min(blocking.depth, size.depth - k)};
      body(block, k, column, result.from(0, column).accumulating(k > 0));
    }
  }
}

// Whether there is nothing to multiply, in which case the result is already written.
bool finish_if_empty(ProductSize size, Result result) {
  if (size.rows == 0 || size.columns == 0) return true;
  if (size.depth > 0) return false;
  for (int64_t row = 0; row < size.rows; ++row) {
    const float* addend = result.addend_row(row);
    for (int64_t column = 0; column < size.columns; ++column) result.row(row)[column] = addend ? addend[column] : 0;
  }
  return true;
}

void gemm_on_this_thread(ProductSize size, Matrix a, Matrix b, Result result) {
  const Blocking blocking(size);
  PackedMatrix packed_b(blocking.depth, blocking.columns);
  // The extra cache line keeps the panels from competing for the same sets.
  const int64_t panel_stride = round_up(blocking.depth * kTileRows, 32) + 16;
  const Scratch<float> packed_a(a.columns.contiguous() ? 0 : kRowsPackedAtOnce / kTileRows * panel_stride);

  for_each_block(size, blocking, result, [&](ProductSize block, int64_t k, int64_t column, Result target) {
    packed_b.pack(b.from(k, column), block.depth, block.columns);
    if (a.columns.contiguous()) return multiply_block(block, a.from(0, k), packed_b, 0, 0, target);
    for (int64_t first = 0; first < size.rows; first += kRowsPackedAtOnce) {
      const int64_t count = std::min(kRowsPackedAtOnce, size.rows - first);
      pack_narrow_panels(a.from(first, k).transposed(), block.depth, count, packed_a.data(), panel_stride);
      for (int64_t row = 0; row < count; row += kTileRows) {
        const Matrix panel{packed_a.data() + row / kTileRows * panel_stride, {1}, {kTileRows}};
        const ProductSize strip{std::min<int64_t>(kTileRows, count - row), block.columns, block.depth};
        multiply_block(strip, panel, packed_b, 0, 0, target.from(first + row, 0));
      }
    }
  });
}

// The size of the part of the result that one task computes. Tasks share nothing, so each reads its own rows of the
// left operand and packs its own columns of the right one; this picks the split whose slowest thread finishes first.
ProductSize choose_task_size(ProductSize size, int64_t threads, bool packs_a) {
  // Handling one element of an operand takes as long as this many multiply-adds.
  const int64_t b_cost = 16, a_cost = packs_a ? 16 : 4;
  ProductSize best = size;
  int64_t best_time = INT64_MAX;
  for (int64_t across = 1; across <= threads; ++across) {
    const int64_t rows = round_up(ceil_div(size.rows, threads / across), kTileRows);
    const int64_t columns = round_up(ceil_div(size.columns, across), kLanes);
    const int64_t time = rows * columns + b_cost * columns + a_cost * rows;
    if (time < best_time) {
      best_time = time;
      best = {rows, columns, size.depth};
    }
  }
  return best;
}

}  // namespace

void multiply(ProductSize size, Matrix a, const PackedMatrix& b, Result result) {
  if (finish_if_empty(size, result)) return;
  for_each_block(size, Blocking(size), result, [&](ProductSize block, int64_t k, int64_t column, Result target) {
    multiply_block(block, a.from(0, k), b, k, column, target);
  });
}

void gemm(Threads threads, ProductSize size, Matrix a, Matrix b, Result result) {
  if (finish_if_empty(size, result)) return;
  threads = threads.for_work(size.work());
  const ProductSize task = choose_task_size(size, threads.count(), !a.columns.contiguous());
  const int64_t across = ceil_div(size.columns, task.columns);
  threads.for_each(ceil_div(size.rows, task.rows) * across, [&](int64_t index) {
    const int64_t row = index / across * task.rows, column = index % across * task.columns;
    const ProductSize part{std::min(task.rows, size.rows - row), std::min(task.columns, size.columns - column),
                           size.depth};
    gemm_on_this_thread(part, a.from(row, 0), b.from(0, column), result.from(row, column));
  });
}

}  // namespace ort_strategy

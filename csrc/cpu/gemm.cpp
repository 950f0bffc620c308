// A block of the right operand is packed to stay in the L2 cache, and a few rows of the left one sweep across it.
#include "gemm.h"

#include <unistd.h>

#include <optional>

#include "gemm_tile.h"

namespace ort_strategy {
namespace {

// Each block of the depth is summed from zero, which also keeps long sums accurate.
constexpr int64_t kMostDepth = kLanes == 16 ? 384 : 256;
constexpr int64_t kRowsPackedAtOnce = 8 * kTileRows;

int64_t l2_cache_bytes() {
#ifdef _SC_LEVEL2_CACHE_SIZE
  if (const int64_t bytes = sysconf(_SC_LEVEL2_CACHE_SIZE); bytes > 0) return bytes;
#endif
  return 512 << 10;
}

// The length of the fewest equal blocks, none longer than `most`, that cover `total`.
int64_t even_block(int64_t total, int64_t most, int64_t multiple) {
  if (total <= most) return total;
  return round_up(ceil_div(total, ceil_div(total, most)), multiple);
}

// A block of the right operand: where it starts, and the size of its product with the left one.
struct Block {
  int64_t first_depth, first_column;
  ProductSize size;
};

// Cuts the right operand into blocks, and visits them down the depth first.
class Blocks {
 public:
  explicit Blocks(ProductSize size) : size_(size) {
    static const int64_t floats = std::clamp<int64_t>(l2_cache_bytes() * 3 / 8, 128 << 10, 768 << 10) / sizeof(float);
    depth_ = even_block(size.depth, kMostDepth, kLanes);
    columns_ = even_block(size.columns, floats / depth_ / kTileColumns * kTileColumns, kTileColumns);
  }

  // No other is larger.
  Block first() const { return at(0, 0); }

  std::optional<Block> after(const Block& block) const {
    if (block.first_depth + depth_ < size_.depth) return at(block.first_depth + depth_, block.first_column);
    if (block.first_column + columns_ < size_.columns) return at(0, block.first_column + columns_);
    return std::nullopt;
  }

 private:
  Block at(int64_t depth, int64_t column) const {
    return {
        depth, column, {size_.rows, std::min(columns_, size_.columns - column), std::min(depth_, size_.depth - depth)}};
  }

  ProductSize size_;
  int64_t depth_, columns_;
};

Result part_for(const Block& block, Result result) {
  return result.from(0, block.first_column).accumulating(block.first_depth > 0);
}

// Multiplies up to kTileRows rows of `a` by a block of `b`.
void multiply_strip(int64_t height, Matrix a, const PackedMatrix& b, const Block& block, Result result,
                    Lookahead& next_a, Lookahead& next_b) {
  Strip strip;
  strip.a_step = a.columns.stride;
  strip.depth = block.size.depth;
  for (int64_t i = 0; i < height; ++i) {
    strip.a[i] = a.row(i);
    strip.addend[i] = result.addend_row(i);
    strip.result[i] = result.row(i);
  }
  for (int64_t column = 0; column < block.size.columns; column += kTileColumns) {
    const int64_t width = std::min<int64_t>(kTileColumns, block.size.columns - column),
                  vectors = ceil_div(width, kLanes);
    const int64_t b_step = b.panel_width(block.first_column + column);
    tile_kernel(height, vectors)(strip, b.panel(block.first_column + column) + block.first_depth * b_step, b_step,
                                 column, width - (vectors - 1) * kLanes, next_a.finished() ? next_b : next_a);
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
  const Blocks blocks(size);
  const ProductSize largest = blocks.first().size;
  PackedMatrix packed_b(largest.depth, largest.columns);
  // Contiguous rows of `a` are read in place. Others are packed, into panels an odd number of cache lines apart.
  const bool packs_a = !a.columns.contiguous();
  const int64_t band = packs_a ? kRowsPackedAtOnce : kTileRows;
  const int64_t panel_stride = round_up(largest.depth * kTileRows, 32) + 16;
  const Scratch<float> packed_a(packs_a ? band / kTileRows * panel_stride : 0);

  for (std::optional<Block> block = blocks.first(), next; block; block = next) {
    const int64_t depth = block->size.depth;
    packed_b.pack(b.from(block->first_depth, block->first_column), depth, block->size.columns);
    Lookahead next_b;
    if ((next = blocks.after(*block))) {
      next_b = {b.from(next->first_depth, next->first_column), next->size.depth, next->size.columns};
    }
    const Result target = part_for(*block, result);
    for (int64_t first = 0; first < size.rows; first += band) {
      const Matrix rows = a.from(first, block->first_depth);
      const int64_t count = std::min(band, size.rows - first), following = std::min(band, size.rows - first - count);
      Lookahead next_a = following > 0 ? Lookahead(rows.from(count, 0), following, depth) : Lookahead();
      if (packs_a) pack_narrow_panels(rows.transposed(), depth, count, packed_a.data(), panel_stride);
      for (int64_t row = 0; row < count; row += kTileRows) {
        const Matrix strip = packs_a ? Matrix{&packed_a[row / kTileRows * panel_stride], {1}, {kTileRows}} : rows;
        multiply_strip(std::min<int64_t>(kTileRows, count - row), strip, packed_b, {0, 0, block->size},
                       target.from(first + row, 0), next_a, next_b);
      }
    }
  }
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
  const Blocks blocks(size);
  Lookahead nothing;
  for (std::optional<Block> block = blocks.first(); block; block = blocks.after(*block)) {
    const Result target = part_for(*block, result);
    for (int64_t row = 0; row < size.rows; row += kTileRows) {
      multiply_strip(std::min<int64_t>(kTileRows, size.rows - row), a.from(row, block->first_depth), b, *block,
                     target.from(row, 0), nothing, nothing);
    }
  }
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

// A block of the right operand is packed to stay in the L2 cache, and a few rows of the left one sweep across it.
#include "cpu/gemm/gemm.h"

#include <atomic>
#include <deque>
#include <functional>
#include <memory>
#include <thread>

#include "cpu/gemm/gemm_tile.h"
#include "platform/cache_size.h"

namespace ort_strategy {
namespace {

// Each block of the depth is summed from zero, which also keeps long sums accurate.
constexpr int64_t kMostDepth = 384;
constexpr int64_t kRowsPerBand = 8 * kTileRows;
constexpr int64_t kNarrowColumns = 64;

// A block of the right operand: where it starts, and the size of its product with the left one.
struct Block {
  int64_t first_depth, first_column;
  ProductSize size;
};

// Cuts the right operand into blocks, numbered down the depth first.
class Blocks {
 public:
  // `per_step` elements along the depth share a lane.
  explicit Blocks(ProductSize size, int64_t per_step = 1, bool narrow = false) : size_(size) {
    static const int64_t floats = std::clamp<int64_t>(l2_cache_bytes() / 2, 128 << 10, 768 << 10) / sizeof(float);
    depth_ = even_block(size.depth, kMostDepth * per_step, kLanes * per_step);
    const int64_t panels = narrow ? 3 : floats * per_step / depth_ / kTileColumns;
    columns_ = even_block(size.columns, panels * kTileColumns, kTileColumns);
  }

  int64_t down() const { return ceil_div(size_.depth, depth_); }
  int64_t count() const { return down() * ceil_div(size_.columns, columns_); }

  // None is larger than the first.
  Block operator[](int64_t index) const {
    const int64_t depth = index % down() * depth_, column = index / down() * columns_;
    return {
        depth, column, {size_.rows, std::min(columns_, size_.columns - column), std::min(depth_, size_.depth - depth)}};
  }

 private:
  ProductSize size_;
  int64_t depth_, columns_;
};

Result part_for(const Block& block, Result result) {
  return result.from(0, block.first_column).accumulating(block.first_depth > 0);
}

// Multiplies up to kTileRows rows of `a` by a block of `b`.
template <bool kPairs>
[[gnu::flatten]] void multiply_strip(int64_t height, Matrix a, const PackedMatrix& b, const Block& block, Result result,
                                     Lookahead& next_a, Lookahead& next_b) {
  Strip strip;
  strip.a_step = a.columns.stride;
  strip.depth = block.size.depth;
  for (int64_t i = 0; i < height; ++i) {
    strip.a[i] = a.row(i);
    strip.addend[i] = result.addend_row(i);
    strip.result[i] = result.row(i);
  }
  int64_t column = 0;
  // Whole tiles are inlined, which matters to a shallow product.
  for (; height == kTileRows && column + kTileColumns <= block.size.columns; column += kTileColumns) {
    const float* panel = b.panel(block.first_column + column) + block.first_depth * kTileColumns;
    multiply_tile<kTileRows, kTileVectors, kPairs>(strip, panel, kTileColumns, column, kLanes,
                                                   next_a.finished() ? next_b : next_a);
  }
  for (; column < block.size.columns; column += kTileColumns) {
    const int64_t width = std::min<int64_t>(kTileColumns, block.size.columns - column),
                  vectors = ceil_div(width, kLanes);
    const int64_t b_step = b.panel_width(block.first_column + column);
    tile_kernel<kPairs>(height, vectors)(strip, b.panel(block.first_column + column) + block.first_depth * b_step,
                                         b_step, column, width - (vectors - 1) * kLanes,
                                         next_a.finished() ? next_b : next_a);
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

// Whether tiles can read the left operand as it lies. The columns of a narrow transposed one share cache lines.
bool is_read_in_place(Matrix a) { return !a.columns.picks && a.columns.stride <= 2 * kLanes; }
bool is_read_in_place(HalfMatrix a) { return a.columns.contiguous(); }

// A part of a product, worked off one band of rows and one block at a time. It is meant for one thread, but another
// that has run out of work may join in: cores that are shared or wake late seldom finish together.
template <class Operand>
class Part {
  static constexpr bool kPairs = std::is_same_v<Operand, HalfMatrix>;

 public:
  static constexpr int64_t kPerStep = kPairs ? 2 : 1;

  Part(ProductSize size, Operand a, Operand b, Result result)
      : a_(a),
        b_(b),
        result_(result),
        // A few rows are soon through a block. Narrow ones leave them less to wait for, and less to fetch again.
        blocks_(size, kPerStep, size.rows <= 2 * kRowsPerBand && a.columns.contiguous()),
        bands_(ceil_div(size.rows, kRowsPerBand)),
        blocks_done_(bands_) {
    std::uninitialized_value_construct_n(blocks_done_.data(), bands_);
  }

  void work() {
    const int64_t turns = blocks_.count() * bands_;
    if (next_turn_ >= turns) return;
    const ProductSize largest = blocks_[0].size;
    const int64_t steps = ceil_div(largest.depth, kPerStep);
    PackedMatrix packed_b(steps, largest.columns);
    const Scratch<float> packed_a(kRowsPerBand / kTileRows * panel_stride(steps));

    for (int64_t turn = next_turn_++; turn < turns;) {
      const int64_t index = turn / bands_;
      const Block block = blocks_[index];
      packed_b.pack(b_.from(block.first_depth, block.first_column), block.size.depth, block.size.columns);
      Lookahead next_b = lookahead_of(index + 1);
      for (; turn / bands_ == index; turn = next_turn_++) {
        // The blocks of a band are added up in order, whichever threads compute them.
        std::atomic<int64_t>& done = blocks_done_[turn % bands_];
        while (done.load(std::memory_order_acquire) < index) std::this_thread::yield();
        multiply_band(turn % bands_ * kRowsPerBand, block, packed_a.data(), packed_b, next_b);
        done.store(index + 1, std::memory_order_release);
      }
    }
  }

 private:
  // An odd number of cache lines.
  static int64_t panel_stride(int64_t depth) { return round_up(depth * kTileRows, 32) + 16; }

  Lookahead lookahead_of(int64_t index) const {
    if (index == blocks_.count()) return {};
    const Block block = blocks_[index];
    return {b_.from(block.first_depth, block.first_column), block.size.depth, block.size.columns};
  }

  // `a` is read in place a strip at a time, or else packed into `panels`, the whole band at once.
  void multiply_band(int64_t top, const Block& block, float* panels, const PackedMatrix& b, Lookahead& next_b) const {
    const bool packs = !is_read_in_place(a_);
    const int64_t depth = block.size.depth, steps = ceil_div(depth, kPerStep), stride = panel_stride(steps);
    const int64_t at_once = packs ? kRowsPerBand : kTileRows;
    const Result target = part_for(block, result_);
    for (int64_t first = top; first < std::min(top + kRowsPerBand, block.size.rows); first += at_once) {
      const Operand rows = a_.from(first, block.first_depth);
      const int64_t count = std::min(at_once, block.size.rows - first);
      const int64_t following = std::min(at_once, block.size.rows - first - count);
      // The hardware follows rows that lie close together.
      const bool fetches = following > 0 && std::max(a_.rows.stride, a_.columns.stride) > kNarrowColumns;
      Lookahead next_a = fetches ? Lookahead(rows.from(count, 0), following, depth) : Lookahead();
      if (packs) pack_narrow_panels(rows.transposed(), depth, count, panels, stride);
      for (int64_t row = 0; row < count; row += kTileRows) {
        const Matrix strip =
            packs ? Matrix{panels + row / kTileRows * stride, {1}, {kTileRows}} : as_strip(rows, count, depth, panels);
        multiply_strip<kPairs>(std::min<int64_t>(kTileRows, count - row), strip, b,
                               {0, 0, {count, block.size.columns, steps}}, target.from(first + row, 0), next_a, next_b);
      }
    }
  }

  static Matrix as_strip(Matrix rows, int64_t, int64_t, float*) { return rows; }

  static Matrix as_strip(HalfMatrix rows, int64_t height, int64_t depth, float* memory) {
    const int64_t stride = round_up(ceil_div(depth, 2), kLanes);
    pair_along_rows(rows, height, depth, memory, stride);
    return {memory, {stride}};
  }

  const Operand a_, b_;
  const Result result_;
  const Blocks blocks_;
  const int64_t bands_;
  const Scratch<std::atomic<int64_t>> blocks_done_;  // For each band.
  std::atomic<int64_t> next_turn_ = 0;
};

// Each thread reads its own rows of the left operand and packs its own columns of the right one. This picks the split
// whose largest part is finished first.
ProductSize choose_part_size(ProductSize size, int64_t threads, bool packs_a) {
  // Handling one element of an operand takes as long as this many multiply-adds.
  const int64_t b_cost = 16, a_cost = packs_a ? 64 : 4;
  ProductSize best = size;
  int64_t best_time = INT64_MAX;
  for (int64_t across = 1; across <= threads; ++across) {
    const int64_t rows = round_up(ceil_div(size.rows, threads / across), kTileRows);
    const int64_t columns = round_up(ceil_div(size.columns, across), kTileColumns);
    const int64_t time = rows * columns + b_cost * columns + a_cost * rows;
    if (time < best_time) {
      best_time = time;
      best = {rows, columns, size.depth};
    }
  }
  return best;
}

// For a result too small to share out, such as the gradient of a narrow layer's weight. The blocks of the depth are
// multiplied side by side, and then added up in the usual order.
template <class Operand>
void by_depth(Threads threads, const Blocks& blocks, Operand a, Operand b, Result result) {
  const int64_t rows = blocks[0].size.rows, columns = blocks[0].size.columns, count = rows * columns;
  const Scratch<float> sums(blocks.count() * count);
  threads.parallel_for(blocks.count(), blocks[0].size.work(), [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) {
      const Block block = blocks[index];
      const Result own{sums.data() + index * count, {columns}};
      Part(block.size, a.from(0, block.first_depth), b.from(block.first_depth, 0), own).work();
    }
  });
  for (int64_t index = 0; index < blocks.count(); ++index, result = result.accumulating()) {
    for (int64_t row = 0; row < rows; ++row) {
      const float *sum = sums.data() + index * count + row * columns, *addend = result.addend_row(row);
      if (addend) {
        std::transform(sum, sum + columns, addend, result.row(row), std::plus());
      } else {
        std::copy_n(sum, columns, result.row(row));
      }
    }
  }
}

template <class Operand>
void in_parts(Threads threads, ProductSize size, Operand a, Operand b, Result result) {
  if (finish_if_empty(size, result)) return;
  threads = threads.for_work(size.work());
  if (threads.count() == 1) return Part(size, a, b, result).work();

  const Blocks blocks(size, Part<Operand>::kPerStep);
  const int64_t bands = ceil_div(size.rows, kRowsPerBand);
  const bool is_small = size.columns <= kNarrowColumns && blocks.count() == blocks.down() && bands <= threads.count();
  if (is_small && blocks.down() >= 4 * bands) return by_depth(threads, blocks, a, b, result);

  const ProductSize most = choose_part_size(size, threads.count(), !is_read_in_place(a));
  std::deque<Part<Operand>> parts;
  for (int64_t row = 0; row < size.rows; row += most.rows) {
    for (int64_t column = 0; column < size.columns; column += most.columns) {
      const ProductSize part{std::min(most.rows, size.rows - row), std::min(most.columns, size.columns - column),
                             size.depth};
      parts.emplace_back(part, a.from(row, 0), b.from(0, column), result.from(row, column));
    }
  }
  threads.for_each(std::ssize(parts), [&](int64_t own) {
    for (size_t i = 0; i < parts.size(); ++i) parts[(own + i) % parts.size()].work();
  });
}

template <bool kPairs>
void by_packed(ProductSize size, Matrix a, const PackedMatrix& b, Result result) {
  if (finish_if_empty(size, result)) return;
  const Blocks blocks(size);
  Lookahead nothing;
  for (int64_t index = 0, count = blocks.count(); index < count; ++index) {
    const Block block = blocks[index];
    const Result target = part_for(block, result);
    for (int64_t row = 0; row < size.rows; row += kTileRows) {
      multiply_strip<kPairs>(std::min<int64_t>(kTileRows, size.rows - row), a.from(row, block.first_depth), b, block,
                             target.from(row, 0), nothing, nothing);
    }
  }
}

}  // namespace

void multiply(ProductSize size, Matrix a, const PackedMatrix& b, Result result) {
  by_packed<false>(size, a, b, result);
}

void multiply(ProductSize size, HalfMatrix a, const PackedMatrix& pairs, Result result) {
  const int64_t steps = ceil_div(size.depth, 2), stride = round_up(steps, kLanes);
  const Scratch<float> rows(size.rows * stride);
  pair_along_rows(a, size.rows, size.depth, rows.data(), stride);
  by_packed<true>({size.rows, size.columns, steps}, {rows.data(), {stride}}, pairs, result);
}

void gemm(Threads threads, ProductSize size, Matrix a, Matrix b, Result result) {
  in_parts(threads, size, a, b, result);
}

void gemm(Threads threads, ProductSize size, HalfMatrix a, HalfMatrix b, Result result) {
  in_parts(threads, size, a, b, result);
}

}  // namespace ort_strategy

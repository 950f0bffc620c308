// FusedRows interprets a program of pointwise functions and reductions (see row_program.h), one tile at a time.
// A tile is small enough that values stay in the first-level cache, and large enough to pay for each dispatch.
#include <functional>
#include <numeric>

#include "cpu/operator.h"
#include "cpu/rows/row_call.h"
#include "cpu/rows/tile_reductions.h"

namespace ort_strategy {
namespace {

struct Position {
  int64_t row, column;
};

// The column sums of each block of rows, which are added up in order once all tasks are done.
class PartialSums {
 public:
  PartialSums(const RowCall& call, int64_t row_blocks, int64_t column_blocks)
      : call_(call),
        row_blocks_(row_blocks),
        starts_(lay_out(call, column_blocks)),
        sums_(element_count({row_blocks, starts_.back()})) {}

  // A sum of everything has one entry for each task, and any other sum one for each column.
  double* of(int output, int64_t row_block) const {
    return sums_.data() + row_block * starts_.back() + starts_[output];
  }

  void write(int output) const {
    const int64_t entries = starts_[output + 1] - starts_[output];
    double* totals = of(output, 0);
    for (int64_t block = 1; block < row_blocks_; ++block)
      std::transform(totals, totals + entries, of(output, block), totals, std::plus());
    const auto [data, count] = call_.outputs[output];
    if (count == 1) totals[0] = std::accumulate(totals, totals + entries, 0.0);
    std::copy_n(totals, count, static_cast<float*>(data));
  }

 private:
  static std::vector<int64_t> lay_out(const RowCall& call, int64_t column_blocks) {
    std::vector<int64_t> starts{0};
    for (const Instruction& instruction : call.program.instructions) {
      if (!instruction.is_output()) continue;
      const int64_t count = instruction.opcode == Opcode::kColumnSum ? call.outputs[instruction.output].count : 0;
      starts.push_back(starts.back() + (count == 1 ? column_blocks : count));
    }
    return starts;
  }

  const RowCall& call_;
  int64_t row_blocks_;
  std::vector<int64_t> starts_;
  Scratch<double> sums_;
};

// Runs the program over the rows and columns of one task.
class Interpreter {
 public:
  Interpreter(const RowCall& call, const PartialSums& sums, Position block)
      : call_(call),
        instructions_(call.program.instructions),
        sums_(sums),
        block_(block),
        // Staggered within their pages, because a load waits for recent stores to the same offset of any page.
        slot_size_(round_up(call.tile.count(), 1024) + 13 * 16),
        registers_(element_count({call.program.slots + 1, slot_size_})),
        values_(std::ssize(instructions_)) {}

  void run() {
    const Position begin{block_.row * call_.task.rows, block_.column * call_.task.columns};
    const Position end{std::min(begin.row + call_.task.rows, call_.rows),
                       std::min(begin.column + call_.task.columns, call_.width)};
    clear_sums(begin.column, end.column);
    for (at_.row = begin.row; at_.row < end.row; at_.row += call_.tile.rows) {
      for (at_.column = begin.column; at_.column < end.column; at_.column += call_.tile.columns) {
        run_tile({std::min(call_.tile.rows, end.row - at_.row), std::min(call_.tile.columns, end.column - at_.column)});
      }
    }
  }

 private:
  void run_tile(TileSize tile) {
    const int64_t next = at_.row * call_.width + at_.column + tile.count();
    TilePrefetcher prefetcher(call_.streams, next, std::min(next + tile.count(), call_.rows * call_.width),
                              call_.steps);
    for (size_t line = 0; line < instructions_.size(); ++line) {
      if (call_.is_step(line)) prefetcher.step();
      const int64_t width = call_.widths[line];
      const TileSize size{tile.rows, std::min(width, tile.columns)};
      values_[line] =
          width == 0 ? Tile{spare(), 0, false} : execute(instructions_[line], size, at_.row * width + at_.column);
    }
  }

  void clear_sums(int64_t begin, int64_t end) const {
    for (const Instruction& instruction : instructions_) {
      if (instruction.opcode != Opcode::kColumnSum) continue;
      double* totals = sums_.of(instruction.output, block_.row);
      const int64_t count = call_.outputs[instruction.output].count;
      if (count == 1)
        totals[block_.column] = 0;
      else
        std::fill(totals + begin, totals + std::min(end, count), 0.0);
    }
  }

  // `first` is the position of the tile's first element in the whole value.
  Tile execute(const Instruction& instruction, TileSize size, int64_t first) const {
    float* const result = destination(instruction, first);
    switch (instruction.opcode) {
      case Opcode::kLoad:
        return std::get<TileReader>(call_.inputs[instruction.input]).read(first, size, result);
      case Opcode::kConstant:
        return {&instruction.constant, 0, true};
      case Opcode::kBroadcast:
        return operand(instruction, 0, true);
      case Opcode::kSlice: {
        const Tile whole = values_[instruction.operands[0]];
        return {whole.data + (whole.repeats ? 0 : call_.sizes[instruction.sizes[0]]), whole.row_stride, whole.repeats};
      }
      case Opcode::kDropoutMask:
        draw(std::get<DropoutMask>(call_.inputs[instruction.input]), first, size.count(), result);
        break;
      case Opcode::kPointwise: {
        Tile operands[TileFunction::kMostOperands];
        for (int i = 0; i < instruction.function->arity; ++i) operands[i] = operand(instruction, i, size.columns > 1);
        instruction.function->apply(operands, result, size);
        break;
      }
      case Opcode::kConcat:
        concatenate(instruction, size, result);
        break;
      case Opcode::kRowSum:
        reduce_rows(instruction.operands[0], size.rows, result, sum_of);
        break;
      case Opcode::kRowMax:
        reduce_rows(instruction.operands[0], size.rows, result, max_of);
        break;
      case Opcode::kStore:
        write(instruction, size, first);
        break;
      case Opcode::kColumnSum:
        accumulate(instruction, size);
        break;
    }
    return {result, size.columns, false};
  }

  float* destination(const Instruction& instruction, int64_t first) const {
    if (instruction.slot != Instruction::kNone) return registers_.data() + (instruction.slot + 1) * slot_size_;
    if (instruction.output == Instruction::kNone || instruction.is_output()) return nullptr;
    return static_cast<float*>(call_.outputs[instruction.output].data) + first;
  }

  float* spare() const { return registers_.data(); }

  Tile operand(const Instruction& instruction, int position, bool widen) const {
    const int value = instruction.operands[position];
    Tile tile = values_[value];
    tile.repeats |= widen && call_.widths[value] == 1;
    return tile;
  }

  // The elements of a value one after another, in the spare register unless they already lie so.
  const float* contiguous(int value, TileSize size) const {
    const Tile& tile = values_[value];
    if (size.count() == 0 || (!tile.repeats && (tile.row_stride == size.columns || size.rows == 1))) return tile.data;
    copy_tile(tile, spare(), size.columns, size);
    return spare();
  }

  static void draw(DropoutMask mask, int64_t first, int64_t count, float* result) {
    int64_t i = 0;
    for (; i + kLanes <= count; i += kLanes) store(result + i, truth(mask.keep(first + i)));
    if (i < count) store_partial(result + i, truth(mask.keep(first + i)), count - i);
  }

  void concatenate(const Instruction& instruction, TileSize size, float* result) const {
    for (const int part : instruction.operands) {
      if (call_.widths[part] > 0) copy_tile(values_[part], result, size.columns, {size.rows, call_.widths[part]});
      result += call_.widths[part];
    }
  }

  template <class Reduce>
  void reduce_rows(int value, int64_t rows, float* result, Reduce reduce) const {
    const int64_t columns = call_.widths[value];
    const float* data = contiguous(value, {rows, columns});
    for (int64_t row = 0; row < rows; ++row) result[row] = static_cast<float>(reduce(data + row * columns, columns));
  }

  void write(const Instruction& instruction, TileSize size, int64_t first) const {
    const int value = instruction.operands[0];
    void* output = call_.outputs[instruction.output].data;
    if (instruction.type != Type::kFloat32)
      return write_elements(contiguous(value, size), size.count(), instruction.type, output, first);
    float* target = static_cast<float*>(output) + first;
    if (values_[value].data != target) copy_tile(values_[value], target, size.columns, size);
  }

  void accumulate(const Instruction& instruction, TileSize size) const {
    const float* data = contiguous(instruction.operands[0], size);
    double* totals = sums_.of(instruction.output, block_.row);
    if (call_.outputs[instruction.output].count == 1)
      totals[block_.column] += sum_of(data, size.count());
    else
      add_columns(data, size, totals + at_.column);
  }

  const RowCall& call_;
  const std::vector<Instruction>& instructions_;
  const PartialSums& sums_;
  const Position block_;  // Which task this is.
  Position at_{};         // Where the current tile starts.
  const int64_t slot_size_;
  Scratch<float> registers_;
  Scratch<Tile> values_;
};

// Inputs: the sizes, then those of each load and mask. Outputs: one for each `store` and `column_sum`.
struct FusedRows {
  RowProgram program;

  explicit FusedRows(const Attributes& attributes)
      : program(attributes.get<std::string>("program"), attributes.get<std::vector<float>>("constants", {})) {}

  void operator()(Threads threads, Tensor<int64_t> sizes, Inputs inputs, Outputs outputs) const {
    const RowCall call(program, sizes, inputs, outputs, threads.count());
    if (call.rows == 0) {  // Then only column sums have any elements.
      for (const auto [data, count] : call.outputs) std::fill_n(static_cast<float*>(data), count, 0.0f);
      return;
    }
    const int64_t row_blocks = ceil_div(call.rows, call.task.rows),
                  column_blocks = ceil_div(call.width, call.task.columns);
    const PartialSums sums(call, row_blocks, column_blocks);
    threads.for_each(row_blocks * column_blocks, [&](int64_t task) {
      Interpreter(call, sums, {task / column_blocks, task % column_blocks}).run();
    });
    for (const Instruction& instruction : program.instructions)
      if (instruction.opcode == Opcode::kColumnSum) sums.write(instruction.output);
  }
};

const Operator<FusedRows> fused_rows("FusedRows");

}  // namespace
}  // namespace ort_strategy

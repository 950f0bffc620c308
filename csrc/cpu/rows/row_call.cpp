#include "cpu/rows/row_call.h"

#include <algorithm>
#include <numeric>

#include "cpu/threads.h"

namespace ort_strategy {
namespace {

constexpr int64_t kTileElements = 2048;  // Four registers fit in 32 KB. Half and twice this both measured slower.
constexpr int64_t kTaskElements = 16 * kTileElements;
constexpr int64_t kSmallTaskElements = 4 * kTileElements, kFewThreads = 8;
constexpr int64_t kMostRowBlocks = 64;  // Each block of rows keeps its own column sums until the end.
constexpr int64_t kFewestRowsToSum = 16;
constexpr int64_t kFloatsPerLine = 16;

}  // namespace

RowCall::RowCall(const RowProgram& program, const Tensor<int64_t>& sizes, const Inputs& tensors, const Outputs& results,
                 int64_t threads)
    : program(program), sizes(sizes.data), size_count_(sizes.count()) {
  require(std::ssize(tensors) == program.tensors && std::ssize(results) == program.outputs,
          "a row program does not match the inputs and outputs of its node");
  rows = size(0);
  inputs.reserve(program.inputs);
  outputs.reserve(program.outputs);
  widths.reserve(program.instructions.size());
  const Tensor<void>* next = tensors.data();
  for (const Instruction& instruction : program.instructions) {
    widths.push_back(checked_width(instruction, next, results));
    next += instruction.tensors;
    width = std::max(width, widths.back());
  }
  element_count({rows, width, 2 * kTaskElements});  // Throws unless positions have room to be rounded up.
  if (rows == 0) return;

  const bool columns_alike = treats_columns_alike();
  if (columns_alike) choose_width();
  cut(columns_alike, threads);
  if (tile.count() <= kTaskElements) find_streams();  // Longer rows would leave the cache before their turn.
}

int64_t RowCall::size(int position) const {
  require(position < size_count_ && sizes[position] >= 0, "a size of a row program is missing or negative");
  return sizes[position];
}

int64_t RowCall::checked_width(const Instruction& instruction, const Tensor<void>* tensors, const Outputs& results) {
  // Without rows, widths cannot be told from counts. But then nothing is computed either.
  const auto require_fit = [this](bool fits) { require(fits || rows == 0, "the shapes do not fit a row program"); };
  const auto width_of = [&](int64_t count) {
    const int64_t columns = rows == 0 ? 0 : count / rows;
    require_fit(columns * rows == count);
    return columns;
  };
  const int64_t first = instruction.operands.empty() ? 0 : widths[instruction.operands[0]];
  switch (instruction.opcode) {
    case Opcode::kLoad: {
      const Strided<void> view = view_of(tensors[0], instruction.tensors == 2 ? &tensors[1] : nullptr);
      inputs.emplace_back(TileReader(view));
      return width_of(view.count());
    }
    case Opcode::kDropoutMask: {
      const Tensor<void>& seed = tensors[0];
      require(seed.type == Type::kInt64 && seed.count() == 1, "a seed must be one int64");
      inputs.emplace_back(DropoutMask(*static_cast<const int64_t*>(seed.data), instruction.constant));
      return width_of(size(instruction.sizes[0]));
    }
    case Opcode::kPointwise: {
      int64_t common = 1;
      for (const int operand : instruction.operands) {
        if (common == 1) common = widths[operand];
        require_fit(widths[operand] == common || widths[operand] == 1);
      }
      return common;
    }
    case Opcode::kBroadcast:
      require_fit(first == 1);
      return width_of(size(instruction.sizes[0]));
    case Opcode::kSlice:
      require_fit(size(instruction.sizes[1]) <= first - size(instruction.sizes[0]));
      return size(instruction.sizes[1]);
    case Opcode::kConcat: {
      int64_t total = 0;
      for (const int operand : instruction.operands)
        require(!__builtin_add_overflow(total, widths[operand], &total), "a row is too long");
      return total;
    }
    case Opcode::kConstant:
    case Opcode::kRowSum:
    case Opcode::kRowMax:
      return 1;
    case Opcode::kStore:
    case Opcode::kColumnSum: {
      Shape shape;
      for (const int position : instruction.sizes) shape.push_back(size(position));
      const int64_t count = element_count(shape);
      if (instruction.opcode == Opcode::kColumnSum)
        require_fit(count == first || count == 1);
      else
        require(count == element_count({rows, first}), "the shapes do not fit a row program");
      outputs.push_back({results[instruction.output].allocate(shape, instruction.type), count});
      require(outputs.back().data || count == 0, "an output of a row program is missing");
      return first;
    }
  }
  fail("a row program has an unknown instruction");
}

// Whether the values are, constants aside, equally long sequences that may be cut anywhere.
bool RowCall::treats_columns_alike() const {
  for (size_t line = 0; line < widths.size(); ++line) {
    const Instruction& instruction = program.instructions[line];
    const bool follows_operands = instruction.opcode == Opcode::kConstant || instruction.opcode == Opcode::kPointwise;
    if (instruction.mixes_columns() || (!follows_operands && widths[line] != width)) return false;
  }
  return true;
}

// Cuts the sequences into the longest rows that let every input be read in place.
void RowCall::choose_width() {
  for (const Instruction& instruction : program.instructions)
    if (instruction.opcode == Opcode::kColumnSum && outputs[instruction.output].count != 1) return;

  const int64_t count = rows * width;
  int64_t chosen = count;
  for (const auto& input : inputs) {
    const auto* reader = std::get_if<TileReader>(&input);
    // Short runs are better gathered than left to slow every instruction down.
    if (reader && std::gcd(chosen, reader->run_length()) >= 32) chosen = std::gcd(chosen, reader->run_length());
  }
  std::replace(widths.begin(), widths.end(), int64_t{width}, chosen);
  rows = count / chosen;
  width = chosen;
}

void RowCall::cut(bool across_rows, int64_t threads) {
  const bool sums_columns =
      std::any_of(program.instructions.begin(), program.instructions.end(),
                  [](const Instruction& instruction) { return instruction.opcode == Opcode::kColumnSum; });
  tile.rows = std::clamp<int64_t>(kTileElements / width, 1, rows);
  tile.columns = across_rows ? round_up(ceil_div(width, ceil_div(width, kTileElements)), kLanes) : width;
  tile.columns = std::min(tile.columns, width);
  // A cache line of a transposed input holds one column of several rows. Using all of it is worth leaving the first
  // cache.
  const bool transposes = std::any_of(inputs.begin(), inputs.end(), [](const auto& input) {
    return std::holds_alternative<TileReader>(input) && std::get<TileReader>(input).is_transposed();
  });
  if (transposes && width <= kTaskElements) tile = {std::min(rows, round_up(tile.rows, kFloatsPerLine)), width};

  // Only the order of a column sum depends on the tasks, so any other program has smaller ones for more threads.
  const bool is_finer = !sums_columns && threads > kFewThreads;
  const int64_t elements = is_finer ? kSmallTaskElements : kTaskElements;
  task.columns = std::min(width, tile.columns * (elements / kTileElements));
  task.rows = std::max(ceil_div(elements, task.columns), ceil_div(rows, is_finer ? 8 * threads : kMostRowBlocks));
  if (sums_columns) task.rows = std::max(task.rows, kFewestRowsToSum);
  task.rows = round_up(task.rows, tile.rows);
}

void RowCall::find_streams() {
  for (size_t line = 0; line < widths.size(); ++line) {
    const Instruction& instruction = program.instructions[line];
    steps += is_step(line);
    if (widths[line] != width) continue;
    if (instruction.opcode == Opcode::kStore) {
      streams.push_back({outputs[instruction.output].data, element_size(instruction.type)});
    } else if (instruction.opcode == Opcode::kLoad) {
      if (const auto stream = std::get<TileReader>(inputs[instruction.input]).stream()) streams.push_back(*stream);
    }
  }
}

}  // namespace ort_strategy

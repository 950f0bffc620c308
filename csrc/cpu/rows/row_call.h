// One run of a row program: its tensors, the widths of its values, and how it is cut into tasks and tiles.
#pragma once

#include <variant>

#include "cpu/random.h"
#include "cpu/rows/row_program.h"
#include "cpu/rows/tile_io.h"
#include "cpu/rows/tile_prefetch.h"

namespace ort_strategy {

struct RowCall {
  // Checks every shape against the program, and allocates the outputs.
  RowCall(const RowProgram& program, const Tensor<int64_t>& sizes, const Inputs& tensors, const Outputs& results,
          int64_t threads);

  struct Result {
    void* data;
    int64_t count;
  };

  const RowProgram& program;
  const int64_t* sizes;
  std::vector<std::variant<TileReader, DropoutMask>> inputs;
  std::vector<Result> outputs;

  int64_t rows;
  std::vector<int64_t> widths;  // Of each instruction's value.
  int64_t width = 1;            // The greatest of them.

  // Sums come out the same on any number of threads.
  TileSize tile, task;

  // The tensors to fetch ahead, and the number of instructions that take long enough to hide it.
  std::vector<Stream> streams;
  int64_t steps = 0;
  bool is_step(size_t line) const {
    return program.instructions[line].opcode == Opcode::kPointwise && widths[line] == width;
  }

 private:
  int64_t size(int position) const;
  int64_t checked_width(const Instruction& instruction, const Tensor<void>* tensors, const Outputs& results);
  bool treats_columns_alike() const;
  void choose_width();
  void cut(bool across_rows, int64_t threads);
  void find_streams();

  int64_t size_count_;
};

}  // namespace ort_strategy

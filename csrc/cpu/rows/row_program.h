// The programs that the FusedRows operator runs.
//
// A program has one instruction a line, and `%3` is the value of line 3. Every value is a matrix of floats. All have
// the same number of rows, and each has its own width, which is only known at run time. Plain numbers are positions in
// the node's `constants` (c) or in its first input, the sizes (s). Size 0 is the number of rows.
//
//   load                    the next input, cut into rows
//   load_view               the same for the next two inputs, a buffer and a layout
//   constant c              one number, of width 1
//   dropout_mask c s        s elements, 0 with probability c and else 1; the next input is the seed
//   add %a %b, exp %a ...   see tile_functions.cpp; an operand of width 1 is repeated along the row
//   broadcast %a s          a value of width 1, repeated along the row to s elements in all
//   slice %a s t            t columns, from column s
//   concat %a %b ...        side by side
//   row_sum %a, row_max %a  of width 1
//   store %a s t ...        the next output, of shape (s, t, ...); also store_bool, store_bfloat16 and store_float16
//   column_sum %a s t ...   the next output: the sum of all rows, or of all elements if the shape has only one
#pragma once

#include <string>
#include <vector>

#include "cpu/rows/tile_functions.h"
#include "cpu/tensor.h"

namespace ort_strategy {

enum class Opcode {
  kLoad,
  kConstant,
  kDropoutMask,
  kPointwise,
  kBroadcast,
  kSlice,
  kConcat,
  kRowSum,
  kRowMax,
  kStore,
  kColumnSum,
};

struct Instruction {
  static constexpr int kNone = -1;

  Opcode opcode;
  Type type = Type::kFloat32;              // Of the output that it writes.
  const TileFunction* function = nullptr;  // Of a pointwise instruction.
  float constant = 0;
  std::vector<int> operands;
  std::vector<int> sizes;
  int input = kNone;   // Its place among the instructions that read tensors.
  int tensors = 0;     // How many of the node's inputs it takes.
  int output = kNone;  // Also set where a value is computed straight into the output that stores it.
  int slot = kNone;    // Else, the register that it may write.

  bool is_view() const { return opcode == Opcode::kBroadcast || opcode == Opcode::kSlice; }
  bool is_output() const { return opcode == Opcode::kStore || opcode == Opcode::kColumnSum; }
  // Whether it needs whole rows, rather than treating each column alike.
  bool mixes_columns() const {
    return opcode == Opcode::kSlice || opcode == Opcode::kConcat || opcode == Opcode::kRowSum ||
           opcode == Opcode::kRowMax;
  }
};

struct RowProgram {
  // Throws if the text is not a valid program.
  RowProgram(const std::string& text, const std::vector<float>& constants);

  std::vector<Instruction> instructions;
  int inputs = 0, tensors = 0, outputs = 0, slots = 0;

 private:
  void compute_into_outputs();
  void assign_slots();
};

}  // namespace ort_strategy

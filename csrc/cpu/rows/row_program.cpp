#include "cpu/rows/row_program.h"

#include <algorithm>
#include <charconv>
#include <sstream>

namespace ort_strategy {
namespace {

constexpr int kAny = -1;

// How many arguments of each kind an instruction takes.
struct Syntax {
  std::string_view name;
  Opcode opcode;
  int tensors, operands, constants, sizes;
  Type type = Type::kFloat32;
};

constexpr Syntax kSyntax[] = {
    {"load", Opcode::kLoad, 1, 0, 0, 0},
    {"load_view", Opcode::kLoad, 2, 0, 0, 0},
    {"constant", Opcode::kConstant, 0, 0, 1, 0},
    {"dropout_mask", Opcode::kDropoutMask, 1, 0, 1, 1},
    {"broadcast", Opcode::kBroadcast, 0, 1, 0, 1},
    {"slice", Opcode::kSlice, 0, 1, 0, 2},
    {"concat", Opcode::kConcat, 0, kAny, 0, 0},
    {"row_sum", Opcode::kRowSum, 0, 1, 0, 0},
    {"row_max", Opcode::kRowMax, 0, 1, 0, 0},
    {"store", Opcode::kStore, 0, 1, 0, kAny},
    {"store_bool", Opcode::kStore, 0, 1, 0, kAny, Type::kBool},
    {"store_bfloat16", Opcode::kStore, 0, 1, 0, kAny, Type::kBfloat16},
    {"store_float16", Opcode::kStore, 0, 1, 0, kAny, Type::kFloat16},
    {"column_sum", Opcode::kColumnSum, 0, 1, 0, kAny},
};

Syntax syntax_of(std::string_view name) {
  if (const TileFunction* function = find_tile_function(name))
    return {name, Opcode::kPointwise, 0, function->arity, 0, 0};
  for (const Syntax& syntax : kSyntax)
    if (syntax.name == name) return syntax;
  fail("a row program has an unknown instruction");
}

int parse_position(std::string_view word) {
  int position = -1;
  const char* end = word.data() + word.size();
  require(std::from_chars(word.data(), end, position).ptr == end && position >= 0,
          "a row program has a malformed argument");
  return position;
}

Instruction parse(const std::string& line, const std::vector<float>& constants) {
  std::istringstream words(line);
  std::string name;
  words >> name;
  const Syntax syntax = syntax_of(name);

  Instruction instruction;
  instruction.opcode = syntax.opcode;
  instruction.type = syntax.type;
  instruction.tensors = syntax.tensors;
  instruction.function = find_tile_function(name);
  int constants_read = 0;
  for (std::string word; words >> word;) {
    if (word[0] == '%') {
      instruction.operands.push_back(parse_position(std::string_view(word).substr(1)));
    } else if (constants_read < syntax.constants) {
      require(parse_position(word) < std::ssize(constants), "a row program uses a constant that it was not given");
      instruction.constant = constants[parse_position(word)];
      ++constants_read;
    } else {
      instruction.sizes.push_back(parse_position(word));
    }
  }
  const auto matches = [](const std::vector<int>& given, int count) {
    return count == kAny || std::ssize(given) == count;
  };
  require(matches(instruction.operands, syntax.operands) && matches(instruction.sizes, syntax.sizes) &&
              constants_read == syntax.constants,
          "an instruction of a row program has the wrong number of arguments");
  require(syntax.opcode != Opcode::kDropoutMask || (instruction.constant >= 0 && instruction.constant <= 1),
          "dropout probability has to be between 0 and 1");
  return instruction;
}

}  // namespace

RowProgram::RowProgram(const std::string& text, const std::vector<float>& constants) {
  std::istringstream lines(text);
  for (std::string line; std::getline(lines, line);) {
    Instruction instruction = parse(line, constants);
    for (const int operand : instruction.operands) {
      require(operand < std::ssize(instructions) && !instructions[operand].is_output(),
              "a row program uses a value that no earlier instruction gives");
    }
    if (instruction.tensors > 0) instruction.input = inputs++;
    tensors += instruction.tensors;
    if (instruction.is_output()) instruction.output = outputs++;
    instructions.push_back(std::move(instruction));
  }
  compute_into_outputs();
  assign_slots();
}

void RowProgram::compute_into_outputs() {
  for (const Instruction& store : instructions) {
    if (store.opcode != Opcode::kStore || store.type != Type::kFloat32) continue;
    Instruction& producer = instructions[store.operands[0]];
    // Others read a loaded value where it is, so a load only uses the output if it has to copy.
    if (!producer.is_view() && producer.opcode != Opcode::kConstant) producer.output = store.output;
  }
}

// Reuses the register that was freed last, since it is the likeliest to be in the first-level cache.
void RowProgram::assign_slots() {
  const int count = static_cast<int>(instructions.size());
  std::vector<int> owner(count), last_use(count);
  for (int line = 0; line < count; ++line) {
    owner[line] = instructions[line].is_view() ? owner[instructions[line].operands[0]] : line;
    last_use[line] = line;
    for (const int operand : instructions[line].operands) last_use[owner[operand]] = line;
  }

  std::vector<int> free;
  const auto release_after = [&](int line, int value) {
    if (last_use[value] != line || instructions[value].slot == Instruction::kNone) return;
    free.push_back(instructions[value].slot);
    last_use[value] = Instruction::kNone;
  };
  for (int line = 0; line < count; ++line) {
    Instruction& instruction = instructions[line];
    if (!instruction.is_view() && instruction.opcode != Opcode::kConstant && instruction.output == Instruction::kNone) {
      if (free.empty()) free.push_back(slots++);
      instruction.slot = free.back();
      free.pop_back();
    }
    // Only now, as an operand that is narrower than the result would be overwritten before it is read.
    for (const int operand : instruction.operands) release_after(line, owner[operand]);
    release_after(line, line);
  }
}

}  // namespace ort_strategy

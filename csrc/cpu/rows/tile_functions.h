// The pointwise instructions of row programs.
#pragma once

#include <string_view>

#include "cpu/rows/tile.h"

namespace ort_strategy {

struct TileFunction {
  static constexpr int kMostOperands = 3;

  std::string_view name;
  int arity;
  void (*apply)(const Tile* operands, float* result, TileSize size);
};

// nullptr if there is none of that name.
const TileFunction* find_tile_function(std::string_view name);

}  // namespace ort_strategy

// The product at the heart of every convolution. Its left operand is never formed: element (i, k) is read straight from
// the image, at the offset of pixel i plus that of step k. Swapping the two tables gives the filters' gradient.
#pragma once

#include "cpu/gemm/gemm.h"

namespace ort_strategy {

// The table 0, step, 2 * step, ...
struct EvenOffsets : Scratch<int64_t> {
  EvenOffsets(int64_t count, int64_t step) : Scratch(count) {
    for (int64_t i = 0; i < count; ++i) (*this)[i] = i * step;
  }
};

struct GatheredProduct {
  ProductSize size;  // At most kTileColumns wide.
  const float* image;
  const int64_t *rows, *steps;
  const float* panel;  // The right operand, with its rows padded to whole vectors.
  float* result;
  const int64_t* result_rows;
  bool accumulates = false;     // What the result holds is added to it.
  bool depthwise = false;       // Column j reads the image j elements further on, in whole vectors.
  const float* bias = nullptr;  // Added to each row, unless the product accumulates.
  bool chained = false;         // Sums start from what is added, rather than meet it at the end.
  bool pairs = false;           // Both operands hold pairs of bfloat16. Never with `depthwise`.
};

void multiply(const GatheredProduct& product);

}  // namespace ort_strategy

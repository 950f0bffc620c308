// The product at the heart of every convolution. Its left operand is never formed: element (i, k) is read straight from
// the image, at the offset of pixel i plus that of step k. Swapping the two tables gives the weights' gradient.
#pragma once

#include "gemm.h"

namespace ort_strategy {

struct GatheredProduct {
  ProductSize size;  // At most kTileColumns wide.
  const float* image;
  const int64_t *rows, *steps;
  const float* panel;  // The right operand, with its rows padded to whole vectors.
  Result result;
  bool depthwise;  // Column j reads the image j elements further on, in whole vectors.
  bool chained;    // Sums start from the addend, rather than meet it at the end.
};

void multiply(const GatheredProduct& product);

}  // namespace ort_strategy

// Both gradients of a 3x3 convolution by Winograd's F(2x2, 3x3), which takes 16 products for four pixels, not 36.
// Larger tiles would save more, but they round worse, and mix in pixels from outside a window.
#pragma once

#include "cpu/conv/convolution_plan.h"

namespace ort_strategy::winograd {

// Whether it applies, and pays for its transforms.
bool suits(const ConvolutionPlan& plan);

// The transposed convolution of `gradient` with filters that `plan` has packed.
void input_gradient(Threads threads, const ConvolutionPlan& plan, const float* gradient, const float* packed,
                    float* result);

// Gives the filters' gradient for `plan` to unpack.
void filter_gradient(Threads threads, const ConvolutionPlan& plan, const float* x, const float* gradient,
                     float* packed);

}  // namespace ort_strategy::winograd

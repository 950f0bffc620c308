// Kernels that work along one axis see a tensor as [outer, length, inner]: outer x inner lines.
#pragma once

#include "cpu/operator.h"

namespace ort_strategy {

// Calls `body(outer, begin, end)` for ranges of `inner` that together cover all lines. No two calls share a line.
template <class Body>
void for_each_lines(Threads threads, const Extent& x, const Body& body) {
  require(x.rank() == 3, "an input must have three dimensions");
  constexpr int64_t kWidest = 256;
  const int64_t inner = x.size(2), pieces = ceil_div(inner, kWidest);
  constexpr int64_t kCacheMiss = 64;  // However short a line is, it may be far from the last.
  threads.parallel_for(x.size(0) * pieces, kCacheMiss + x.size(1) * std::min(inner, kWidest),
                       [&](int64_t first, int64_t last) {
                         // A line may be one element, beside which a division would be dear.
                         int64_t outer = first / pieces, begin = first % pieces * kWidest;
                         for (int64_t piece = first; piece < last; ++piece) {
                           body(outer, begin, std::min(begin + kWidest, inner));
                           if ((begin += kWidest) >= inner) begin = 0, ++outer;
                         }
                       });
}

// Calls `body(along, across)` for each element of some lines, in the order of memory.
template <class Body>
void for_each_element(int64_t length, int64_t begin, int64_t end, const Body& body) {
  if (end - begin == 1) {
    for (int64_t along = 0; along < length; ++along) body(along, begin);
  } else {
    for (int64_t along = 0; along < length; ++along)
      for (int64_t across = begin; across < end; ++across) body(along, across);
  }
}

// The results have the shape that `sizes` gives, which need not be that of the lines.
template <class T>
T* allocate_as(const Output<T>& output, const Tensor<int64_t>& sizes, int64_t count) {
  const Shape shape(sizes.data, sizes.data + sizes.count());
  require(element_count(shape) == count, "the result's shape does not fit the input");
  return output.allocate(shape);
}

// One index of the outer axis of a view.
template <class T>
struct Plane {
  T operator()(int64_t along, int64_t across) const { return data[along * along_stride + across * across_stride]; }

  const T* data;
  int64_t along_stride, across_stride;
};

// All of them, with the strides looked up once.
template <class T>
class Planes {
 public:
  explicit Planes(const Strided<T>& x) : first_{x.data, x.stride(1), x.stride(2)}, stride_(x.stride(0)) {}
  Plane<T> operator[](int64_t outer) const {
    return {first_.data + outer * stride_, first_.along_stride, first_.across_stride};
  }

 private:
  Plane<T> first_;
  int64_t stride_;
};

}  // namespace ort_strategy

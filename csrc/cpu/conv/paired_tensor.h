#pragma once

#include "cpu/conv/images.h"
#include "cpu/gemm/pairs.h"

namespace ort_strategy {

// A tensor of pairs of bfloat16, which a convolution takes in place of one of floats.
class PairedTensor {
 public:
  // Pairs the neighbours along `axis`. If its length is odd, the last is paired with zeros.
  PairedTensor(Threads threads, const Tensor<void>& x, int64_t axis)
      : shape_(halved(x, axis)), memory_(is_in_place(x, axis) ? 0 : element_count(shape_)) {
    data_ = is_in_place(x, axis) ? static_cast<const float*>(x.data) : memory_.data();
    if (data_ != memory_.data() || x.count() == 0) return;
    const int64_t length = x.size(axis), inner = element_count({x.shape.begin() + axis + 1, x.shape.end()});
    if (inner == 1 && length % 2 == 0) {
      const HalfMatrix source = HalfMatrix::of(x.data, x.type, {0});
      for_each_vector_of(threads, 1, x.count() / 2,
                         [&](int64_t, int64_t at) { return source.pairs_along(0, 2 * at, x.count()); });
      return;
    }
    const HalfMatrix source = HalfMatrix::of(x.data, x.type, {inner});
    for_each_vector_of(threads, element_count(shape_) / inner, inner, [&](int64_t row, int64_t at) {
      const int64_t first = row / shape_[axis] * length, upper = first + row % shape_[axis] * 2;
      return source.pairs_across(upper, upper + 1, first + length, at, inner);
    });
  }

  Tensor<float> tensor() const { return {{Type::kFloat32, shape_}, data_}; }

 private:
  static Shape halved(const Tensor<void>& x, int64_t axis) {
    Shape shape = x.shape;
    shape[axis] = ceil_div(x.size(axis), 2);
    return shape;
  }

  static bool is_in_place(const Tensor<void>& x, int64_t axis) {
    return x.type == Type::kBfloat16 && axis + 1 == x.rank() && x.size(axis) % 2 == 0 &&
           reinterpret_cast<uintptr_t>(x.data) % sizeof(float) == 0;
  }

  // Fills the memory, as a matrix, with `make(row, column)`.
  void for_each_vector_of(Threads threads, int64_t height, int64_t width, const auto& make) const {
    constexpr int64_t kRun = 256 * kLanes;
    const int64_t runs = ceil_div(width, kRun);
    threads.parallel_for(height * runs, std::min(width, kRun), [&](int64_t begin, int64_t end) {
      for (int64_t run = begin; run < end; ++run) {
        const int64_t row = run / runs, first = run % runs * kRun;
        for_each_vector(std::min(kRun, width - first), [&](int64_t column, int64_t lanes) {
          store_lanes(&memory_[row * width + first + column], make(row, first + column), lanes);
        });
      }
    });
  }

  Shape shape_;
  Scratch<float> memory_;
  const float* data_;
};

}  // namespace ort_strategy

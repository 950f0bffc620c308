#include <functional>
#include <numeric>
#include <span>

#include "operator.h"

namespace ort_strategy {
namespace {

// The positions at which each row of a table was looked up, in ascending order.
class Lookups {
 public:
  Lookups(const Tensor<int64_t>& indices, int64_t rows) : ends_(rows + 1), positions_(indices.count()) {
    const int64_t count = indices.count();
    std::fill_n(ends_.data(), rows + 1, 0);
    for (int64_t i = 0; i < count; ++i) ++ends_[checked_index(indices.data[i], rows) + 1];
    std::partial_sum(ends_.data(), ends_.data() + rows, ends_.data());
    for (int64_t i = 0; i < count; ++i) positions_[ends_[indices.data[i]]++] = i;
  }

  std::span<const int64_t> of(int64_t row) const {
    return {positions_.data() + (row == 0 ? 0 : ends_[row - 1]), positions_.data() + ends_[row]};
  }

 private:
  Scratch<int64_t> ends_, positions_;
};

// The gradient of an embedding's table. One thread sums each row, in a fixed order, so no update is lost and runs
// agree.
struct EmbeddingGrad {
  int64_t padding_idx;  // Its row gets no gradient. -1 for none.

  explicit EmbeddingGrad(const Attributes& attributes) : padding_idx(attributes.get<int64_t>("padding_idx", -1)) {}

  // `gradient` has the shape of `indices` and then the width of the table.
  void operator()(Threads threads, Tensor<float> gradient, Tensor<int64_t> indices, Tensor<int64_t> table_rows,
                  Output<float> table_gradient) const {
    const int64_t rows = table_rows.scalar(), width = gradient.size(-1);
    require(gradient.count() == element_count({indices.count(), width}), "EmbeddingGrad needs a row for each index");
    require(rows < INT64_MAX, "a shape is negative or too large");
    float* const table = table_gradient.allocate({rows, width});
    const Lookups lookups(indices, rows);

    threads.parallel_for(rows, width + gradient.count() / std::max<int64_t>(rows, 1), [&](int64_t begin, int64_t end) {
      const Scratch<double> sums(width);
      for (int64_t row = begin; row < end; ++row) {
        float* const result = table + row * width;
        if (row == padding_idx || lookups.of(row).empty()) {
          std::fill_n(result, width, 0.0f);
          continue;
        }
        std::fill_n(sums.data(), width, 0.0);
        for (const int64_t position : lookups.of(row))
          std::transform(sums.data(), sums.data() + width, gradient.data + position * width, sums.data(), std::plus());
        std::copy_n(sums.data(), width, result);
      }
    });
  }
};

const Operator<EmbeddingGrad> embedding_grad("EmbeddingGrad");

}  // namespace
}  // namespace ort_strategy

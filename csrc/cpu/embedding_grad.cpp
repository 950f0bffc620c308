#include <functional>
#include <numeric>
#include <span>

#include "cpu/operator.h"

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

// The gradient of an embedding's table, plus any addend. One thread sums each row, in a fixed order, so no update is
// lost and runs agree.
struct EmbeddingGrad {
  // `gradient` has a row for each index. Or else `picks` says which of its rows each index gets.
  void operator()(Threads threads, Tensor<float> gradient, Tensor<int64_t> indices, Tensor<int64_t> table_rows,
                  std::optional<Tensor<float>> addend, std::optional<Tensor<int64_t>> picks,
                  Output<float> table_gradient) const {
    const int64_t rows = table_rows.scalar(), width = gradient.size(-1);
    const int64_t terms = element_count({indices.count(), width});
    require(picks ? picks->count() == indices.count() && gradient.rank() == 2 : gradient.count() == terms,
            "EmbeddingGrad needs a row for each index");
    require(rows < INT64_MAX, "a shape is negative or too large");
    require(!addend || addend->shape == Shape{rows, width}, "EmbeddingGrad's addend must have the table's shape");
    float* const table = table_gradient.allocate({rows, width});
    const Lookups lookups(indices, rows);

    threads.parallel_for(rows, width + terms / std::max<int64_t>(rows, 1), [&](int64_t begin, int64_t end) {
      const Scratch<double> sums(width);
      if (addend) {
        std::copy(addend->data + begin * width, addend->data + end * width, table + begin * width);
      } else {
        std::fill(table + begin * width, table + end * width, 0.0f);
      }
      for (int64_t row = begin; row < end; ++row) {
        float* const result = table + row * width;
        if (lookups.of(row).empty()) continue;
        std::fill_n(sums.data(), width, 0.0);
        for (const int64_t position : lookups.of(row)) {
          const int64_t term = picks ? checked_index(picks->data[position], gradient.size(0)) : position;
          std::transform(sums.data(), sums.data() + width, gradient.data + term * width, sums.data(), std::plus());
        }
        for (int64_t column = 0; column < width; ++column) result[column] += static_cast<float>(sums[column]);
      }
    });
  }
};

const Operator<EmbeddingGrad> embedding_grad("EmbeddingGrad");

}  // namespace
}  // namespace ort_strategy

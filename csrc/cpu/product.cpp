#include "gemm.h"
#include "operator.h"

namespace ort_strategy {
namespace {

// How far the matrix number `batch` of a stack is from its start. The stack may lack leading dimensions.
int64_t batch_offset(const Strided<float>& stack, const Shape& shape, int64_t batch) {
  int64_t offset = 0;
  for (int64_t axis = -3; axis >= -stack.rank(); --axis) {
    const int64_t size = shape.end()[axis];
    if (stack.size(axis) != 1) offset += batch % size * stack.stride(axis);
    batch /= size;
  }
  return offset;
}

// An axis of length one gets the stride that is quickest to read.
Matrix matrix_of(const Strided<float>& stack, const Shape& shape, int64_t batch) {
  const auto stride = [&](int64_t axis) { return stack.size(axis) == 1 ? 1 : stack.stride(axis); };
  return {stack.data + batch_offset(stack, shape, batch), {stride(-2)}, {stride(-1)}};
}

bool broadcasts_to(const Extent& operand, const Shape& shape) {
  if (operand.shape.size() > shape.size()) return false;
  return std::equal(operand.shape.rbegin(), operand.shape.rend(), shape.rbegin(),
                    [](int64_t size, int64_t wanted) { return size == wanted || size == 1; });
}

// The stride of an operand along an axis of the result that it is broadcast to.
int64_t broadcast_stride(const Strided<float>& operand, int64_t axis) {
  return -axis > operand.rank() || operand.size(axis) == 1 ? 0 : operand.stride(axis);
}

// The list, or nullptr if it leaves nothing out.
const int64_t* checked_picks(const Tensor<int64_t>& list, int64_t length) {
  int64_t previous = -1;
  for (const int64_t *pick = list.data, *end = pick + list.count(); pick != end; previous = *pick++) {
    require(checked_index(*pick, length) > previous, "Product's list of nonzero positions must ascend");
  }
  return list.count() == length ? nullptr : list.data;
}

// addend + a @ b, for matrices or equal stacks of them. The addend is broadcast.
//
// `nonzero_rows` lists the rows of `a` that can be nonzero, and `nonzero_depths` the positions along the contracted
// axis where both operands can be. Nothing else is read.
struct Product {
  void operator()(Threads threads, Strided<float> a, Strided<float> b, std::optional<Strided<float>> addend,
                  std::optional<Tensor<int64_t>> nonzero_rows, std::optional<Tensor<int64_t>> nonzero_depths,
                  Output<float> output) const {
    require(a.rank() >= 2 && a.rank() == b.rank() && a.size(-1) == b.size(-2) &&
                std::equal(a.shape.begin(), a.shape.end() - 2, b.shape.begin()),
            "Product's operands have shapes that cannot be multiplied");
    const int64_t height = a.size(-2), width = b.size(-1);
    Shape shape = a.shape;
    shape.back() = width;
    require(!addend || broadcasts_to(*addend, shape), "Product's addend does not broadcast to the result");
    const int64_t* rows = nonzero_rows ? checked_picks(*nonzero_rows, height) : nullptr;
    const int64_t* depths = nonzero_depths ? checked_picks(*nonzero_depths, a.size(-1)) : nullptr;
    const ProductSize size{nonzero_rows ? nonzero_rows->count() : height, width,
                           nonzero_depths ? nonzero_depths->count() : a.size(-1)};
    const int64_t count = element_count(shape);
    float* const data = output.allocate(shape);
    if (count == 0) return;

    const auto multiply_one = [&](Threads share, int64_t batch) {
      Matrix left = matrix_of(a, shape, batch), right = matrix_of(b, shape, batch);
      Result result{data + batch * height * width, {width}};
      if (addend) {
        const Matrix start{addend->data + batch_offset(*addend, shape, batch),
                           {broadcast_stride(*addend, -2)},
                           {broadcast_stride(*addend, -1)}};
        result = start_from(share, start, result, height, width);
      }
      if (size.rows < height) write_unlisted_rows(share, *nonzero_rows, result, height, width);
      left.rows.picks = result.rows.picks = result.addend_rows.picks = rows;
      left.columns.picks = right.rows.picks = depths;
      gemm(share, size, left, right, result);
    };

    // Whole matrices are the cheapest tasks, where there are enough of them to go round.
    const int64_t batches = count / (height * width);
    if (batches >= 4 * threads.count() || batches % threads.count() == 0 ||
        threads.for_work(size.work()).count() == 1) {
      threads.parallel_for(batches, size.work(), [&](int64_t begin, int64_t end) {
        for (int64_t batch = begin; batch < end; ++batch) multiply_one(Threads{}, batch);
      });
    } else {
      for (int64_t batch = 0; batch < batches; ++batch) multiply_one(threads, batch);
    }
  }

  // Tiles read an addend with contiguous rows in place. Any other is first copied to the result.
  static Result start_from(Threads threads, Matrix addend, Result result, int64_t height, int64_t width) {
    if (addend.columns.contiguous() || width == 1) return {result.data, result.rows, addend.data, addend.rows};
    threads.parallel_for(height, width, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        for (int64_t column = 0; column < width; ++column)
          result.row(row)[column] = addend.row(row)[addend.columns[column]];
      }
    });
    return result.accumulating();
  }

  static void write_unlisted_rows(Threads threads, const Tensor<int64_t>& list, Result result, int64_t height,
                                  int64_t width) {
    if (result.addend == result.data) return;
    const int64_t* const last = list.data + list.count();
    threads.for_work((height - list.count()) * width).parallel_for(height, width, [&](int64_t begin, int64_t end) {
      const int64_t* listed = std::lower_bound(list.data, last, begin);
      for (int64_t row = begin; row < end; ++row) {
        if (listed != last && *listed == row) {
          ++listed;
        } else if (result.addend) {
          std::copy_n(result.addend_row(row), width, result.row(row));
        } else {
          std::fill_n(result.row(row), width, 0.0f);
        }
      }
    });
  }
};

const Operator<Product> product("Product");

}  // namespace
}  // namespace ort_strategy

#include "cpu/gemm/gemm.h"
#include "cpu/operator.h"

namespace ort_strategy {
namespace {

// How far the matrix number `batch` of a stack is from its start. The stack may lack leading dimensions.
int64_t batch_offset(const auto& stack, const Shape& shape, int64_t batch) {
  int64_t offset = 0;
  for (int64_t axis = -3; axis >= -stack.rank(); --axis) {
    const int64_t size = shape.end()[axis];
    if (stack.size(axis) != 1) offset += batch % size * stack.stride(axis);
    batch /= size;
  }
  return offset;
}

// An axis of length one gets the stride that is quickest to read.
HalfMatrix matrix_of(const Strided<void>& stack, const Shape& shape, int64_t batch) {
  const auto stride = [&](int64_t axis) { return stack.size(axis) == 1 ? 1 : stack.stride(axis); };
  HalfMatrix matrix = HalfMatrix::of(stack.data, stack.type, {stride(-2)}, {stride(-1)});
  matrix.data += batch_offset(stack, shape, batch) * matrix.element_size;
  return matrix;
}

Matrix in_float32(HalfMatrix matrix) {
  require(matrix.element_size == sizeof(float), "the operands of a float32 product must be float32");
  return {reinterpret_cast<const float*>(matrix.data), matrix.rows, matrix.columns};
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

// The positions along an axis that a mask keeps. Without a mask, all of them.
class Selection {
 public:
  Selection(const std::optional<Tensor<bool>>& mask, int64_t length) : positions_(mask ? length : 0), length_(length) {
    require(!mask || mask->shape == Shape{length}, "Product's mask does not have the length of its axis");
    count_ = mask ? 0 : length;
    for (int64_t position = 0; mask && position < length; ++position) {
      positions_[count_] = position;
      count_ += mask->data[position];
    }
  }

  int64_t count() const { return count_; }
  const int64_t* picks() const { return count_ < length_ ? positions_.data() : nullptr; }

 private:
  Scratch<int64_t> positions_;
  int64_t length_, count_;
};

// addend + a @ b, for matrices or equal stacks of them. The addend is broadcast.
//
// `nonzero_rows` marks the rows of `a` that can be nonzero, and `nonzero_depths` the positions along the contracted
// axis where both operands can be. Nothing else is read. With `reshaped`, the result has that shape instead of its own.
// With the attribute `bfloat16`, the operands are multiplied in that precision, whichever they are stored in.
struct Product {
  bool bfloat16;
  explicit Product(const Attributes& attributes) : bfloat16(attributes.get<int64_t>("bfloat16", 0)) {}

  void operator()(Threads threads, Strided<void> a, Strided<void> b, std::optional<Strided<float>> addend,
                  std::optional<Tensor<bool>> nonzero_rows, std::optional<Tensor<bool>> nonzero_depths,
                  std::optional<Tensor<int64_t>> reshaped, Output<float> output) const {
    require(a.rank() >= 2 && a.rank() == b.rank() && a.size(-1) == b.size(-2) &&
                std::equal(a.shape.begin(), a.shape.end() - 2, b.shape.begin()),
            "Product's operands have shapes that cannot be multiplied");
    const int64_t height = a.size(-2), width = b.size(-1);
    Shape shape = a.shape;
    shape.back() = width;
    require(!addend || broadcasts_to(*addend, shape), "Product's addend does not broadcast to the result");
    const Selection rows(nonzero_rows, height), depths(nonzero_depths, a.size(-1));
    const ProductSize size{rows.count(), width, depths.count()};
    const int64_t count = element_count(shape);
    const Shape result_shape = reshaped ? Shape(reshaped->data, reshaped->data + reshaped->count()) : shape;
    require(element_count(result_shape) == count, "Product's result cannot take the shape it is given");
    float* const data = output.allocate(result_shape);
    if (count == 0) return;

    const auto multiply_one = [&](Threads share, int64_t batch) {
      HalfMatrix left = matrix_of(a, shape, batch), right = matrix_of(b, shape, batch);
      Result result{data + batch * height * width, {width}};
      if (addend) {
        const Matrix start{addend->data + batch_offset(*addend, shape, batch),
                           {broadcast_stride(*addend, -2)},
                           {broadcast_stride(*addend, -1)}};
        result = start_from(share, start, result, height, width);
      }
      if (size.rows < height) write_skipped_rows(share, nonzero_rows->data, result, height, width);
      left.rows.picks = result.rows.picks = result.addend_rows.picks = rows.picks();
      left.columns.picks = right.rows.picks = depths.picks();
      if (bfloat16) {
        gemm(share, size, left, right, result);
      } else if (is_worth_skipping_zeros(size, in_float32(left))) {
        sparse_gemm(share, size, in_float32(left), in_float32(right), result);
      } else {
        gemm(share, size, in_float32(left), in_float32(right), result);
      }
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

  static void write_skipped_rows(Threads threads, const bool* nonzero, Result result, int64_t height, int64_t width) {
    if (result.addend == result.data) return;
    threads.parallel_for(height, width, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        if (nonzero[row]) continue;
        if (result.addend) {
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

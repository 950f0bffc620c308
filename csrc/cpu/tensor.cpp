#include "cpu/tensor.h"

namespace ort_strategy {

int64_t element_size(Type type) {
  switch (type) {
    case Type::kBool:
    case Type::kInt8:
    case Type::kUint8:
      return 1;
    case Type::kBfloat16:
    case Type::kFloat16:
    case Type::kInt16:
      return 2;
    case Type::kFloat32:
    case Type::kInt32:
      return 4;
    case Type::kFloat64:
    case Type::kInt64:
      return 8;
    default:
      fail("an input has an element type that the kernels do not know");
  }
}

int64_t element_count(const Shape& shape) {
  int64_t count = 1;
  for (const int64_t size : shape) {
    require(size >= 0 && !__builtin_mul_overflow(count, size, &count), "a shape is negative or too large");
  }
  return count;
}

Strided<void> view_of(const Tensor<void>& buffer, const Tensor<void>* layout) {
  if (!layout) {
    Shape strides(buffer.shape.size(), 1);
    for (int64_t axis = buffer.rank() - 1; axis > 0; --axis) strides[axis - 1] = strides[axis] * buffer.shape[axis];
    return {buffer, buffer.data, std::move(strides)};
  }
  require(layout->type == Type::kInt64 && layout->rank() == 1 && layout->count() % 2 == 1,
          "a layout must be the int64 vector [offset, sizes..., strides...]");
  const int64_t rank = layout->count() / 2;
  const int64_t* sizes = static_cast<const int64_t*>(layout->data) + 1;
  const int64_t offset = sizes[-1];
  Strided<void> view{{buffer.type, Shape(sizes, sizes + rank)}, buffer.data, Shape(sizes + rank, sizes + 2 * rank)};
  if (view.count() == 0) {
    view.strides.assign(rank, 0);  // So that no kernel computes an address outside the buffer.
    return view;
  }

  int64_t first = offset, last = offset;
  bool overflow = false;
  for (int64_t axis = 0; axis < rank; ++axis) {
    int64_t reach;
    overflow |= __builtin_mul_overflow(view.shape[axis] - 1, view.strides[axis], &reach);
    int64_t& bound = reach < 0 ? first : last;
    overflow |= __builtin_add_overflow(bound, reach, &bound);
  }
  require(!overflow && first >= 0 && last < buffer.count(), "a layout reaches outside its buffer");
  view.data = static_cast<const char*>(buffer.data) + offset * element_size(buffer.type);
  return view;
}

}  // namespace ort_strategy

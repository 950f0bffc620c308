// What a kernel reads and writes.
#pragma once

#include <cstdint>
#include <type_traits>
#include <vector>

#include "ort/abi.h"
#include "ort/errors.h"

namespace ort_strategy {

using abi::Type;
using Shape = std::vector<int64_t>;

template <class T>
constexpr Type type_of() {
  if constexpr (std::is_same_v<T, float>)
    return Type::kFloat32;
  else if constexpr (std::is_same_v<T, double>)
    return Type::kFloat64;
  else if constexpr (std::is_same_v<T, int64_t>)
    return Type::kInt64;
  else if constexpr (std::is_same_v<T, int32_t>)
    return Type::kInt32;
  else if constexpr (std::is_same_v<T, uint8_t>)
    return Type::kUint8;
  else if constexpr (std::is_same_v<T, uint16_t>)
    return Type::kBfloat16;
  else if constexpr (std::is_same_v<T, bool>)
    return Type::kBool;
  else {
    static_assert(std::is_void_v<T>, "not an element type");
    return Type::kAny;
  }
}

int64_t element_size(Type type);
int64_t element_count(const Shape& shape);

// What every input has.
struct Extent {
  Type type;
  Shape shape;

  int64_t rank() const { return static_cast<int64_t>(shape.size()); }
  int64_t count() const { return element_count(shape); }
  // A negative axis counts from the end.
  int64_t size(int64_t axis) const { return shape[position(axis)]; }

 protected:
  size_t position(int64_t axis) const {
    require(-rank() <= axis && axis < rank(), "an input has too few dimensions");
    return axis < 0 ? axis + rank() : axis;
  }
};

// A contiguous input. With T = void it may have any element type.
template <class T>
struct Tensor : Extent {
  const T* data;

  auto scalar() const {
    require(count() == 1, "an input must have exactly one element");
    return *data;
  }
};

// A view, given to the node as two inputs: a buffer of any shape, and an int64 layout [offset, sizes..., strides...]
// counted in elements. Without a layout the view is the buffer itself. Every element is known to lie in the buffer.
template <class T>
struct Strided : Extent {
  const T* data;  // The offset is already applied.
  Shape strides;

  int64_t stride(int64_t axis) const { return strides[position(axis)]; }
};

// An output, always contiguous. The kernel allocates it once it knows the shape.
template <class T>
class Output {
 public:
  Output(abi::KernelContext* context, size_t index) : context_(context), index_(index) {}
  // An output of any type names the one that it will write, which must be the one that the graph declares.
  T* allocate(const Shape& shape, Type type = type_of<T>()) const;

 private:
  abi::KernelContext* context_;
  size_t index_;
};

// An output that the node may leave out, in which case `allocate` gives nullptr.
template <class T>
struct OptionalOutput : Output<T> {
  using Output<T>::Output;
};

// All the remaining inputs or outputs, each of any type. The graph must declare the types of such outputs.
using Inputs = std::vector<Tensor<void>>;
using Outputs = std::vector<Output<void>>;

void* allocate_output(abi::KernelContext* context, size_t index, const Shape& shape, Type type);

template <class T>
T* Output<T>::allocate(const Shape& shape, Type type) const {
  return static_cast<T*>(allocate_output(context_, index_, shape, std::is_void_v<T> ? type : Type::kAny));
}

// The view that `layout` describes, or the whole buffer if it is nullptr.
Strided<void> view_of(const Tensor<void>& buffer, const Tensor<void>* layout);

}  // namespace ort_strategy

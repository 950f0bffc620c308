#include "cpu/operator.h"

namespace ort_strategy {
namespace {

Tensor<void> tensor_of(const abi::Value* value) {
  Tensor<void> tensor{{Type::kAny, {}}, nullptr};
  if (!value) return tensor;

  struct Description {
    abi::TypeAndShape* info = nullptr;
    ~Description() { abi::ReleaseTensorTypeAndShapeInfo(info); }
  } description;
  size_t rank;
  check(abi::GetTensorTypeAndShape(value, &description.info));
  check(abi::GetTensorElementType(description.info, &tensor.type));
  check(abi::GetDimensionsCount(description.info, &rank));
  tensor.shape.resize(rank);
  if (rank > 0) check(abi::GetDimensions(description.info, tensor.shape.data(), rank));
  tensor.data = data_of(value);
  return tensor;
}

}  // namespace

void* allocate_output(abi::KernelContext* context, size_t index, const Shape& shape, Type type) {
  if (index >= count_of(abi::KernelContext_GetOutputCount, context)) return nullptr;
  abi::Value* value;
  check(abi::KernelContext_GetOutput(context, index, shape.data(), shape.size(), &value));
  if (!value) return nullptr;
  require(type == Type::kAny || tensor_of(value).type == type, "an output is declared with the wrong element type");
  return data_of(value);
}

namespace binding {

Tensor<void> Call::next_tensor() {
  const size_t index = input_++;
  const abi::Value* value = nullptr;
  if (index < count_of(abi::KernelContext_GetInputCount, context_)) {
    check(abi::KernelContext_GetInput(context_, index, &value));
  }
  return tensor_of(value);
}

Strided<void> Call::next_view() {
  const Tensor<void> buffer = next_tensor(), layout = next_tensor();
  return view_of(buffer, buffer.type == Type::kAny || layout.type == Type::kAny ? nullptr : &layout);
}

Inputs Call::remaining_inputs() {
  Inputs inputs;
  for (const size_t count = count_of(abi::KernelContext_GetInputCount, context_); input_ < count;) {
    inputs.push_back(next_tensor());
  }
  return inputs;
}

Outputs Call::remaining_outputs() {
  Outputs outputs;
  for (const size_t count = count_of(abi::KernelContext_GetOutputCount, context_); output_ < count;) {
    outputs.push_back(next_output<Output<void>>());
  }
  return outputs;
}

}  // namespace binding

const Domain kDomain{"ort_strategy", "CPUExecutionProvider"};

}  // namespace ort_strategy

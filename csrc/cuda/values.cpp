#include "cuda/values.h"

namespace ort_strategy::cuda {
namespace {

// No processor maps an address with this bit.
constexpr uintptr_t kNotMemory = uintptr_t{1} << 54;

// The tensor for the output that this thread is asking ONNX Runtime to allocate.
thread_local torch::Tensor* offered = nullptr;

void* allocate(abi::Allocator*, size_t) noexcept {
  if (!offered) return nullptr;
  return reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(std::exchange(offered, nullptr)->release()) | kNotMemory);
}

torch::Handle handle_at(void* address) {
  return reinterpret_cast<torch::Handle>(reinterpret_cast<uintptr_t>(address) & ~kNotMemory);
}

void release(abi::Allocator*, void* address) noexcept { torch::Tensor{handle_at(address)}; }

void* input_of(abi::KernelContext* context, size_t index) {
  const abi::Value* value;
  check(abi::KernelContext_GetInput(context, index, &value));
  return data_of(value);
}

void set_output(abi::KernelContext* context, size_t index, torch::Tensor tensor) {
  abi::Value* value;
  offered = &tensor;
  abi::Status* const status = abi::KernelContext_GetOutput(context, index, nullptr, 0, &value);
  offered = nullptr;
  check(status);
  require(!tensor.get(), "ONNX Runtime reused a value instead of allocating one");
}

}  // namespace

abi::Allocator allocator_of_values(const abi::MemoryInfo* (*info)(const abi::Allocator*)) {
  return {.version = abi::kProviderVersion, .Alloc = allocate, .Free = release, .Info = info, .Reserve = allocate};
}

void TableNode::declare(Signature& signature) {
  signature.inputs.push_back({abi::Type::kInt64, abi::Arity::kRequired, abi::Memory::kHost});
  signature.add_input(abi::Type::kAny, abi::Arity::kVariadic);
  signature.add_output(abi::Type::kAny, abi::Arity::kVariadic);
}

void TableNode::run(abi::KernelContext* context) const {
  const auto* table = static_cast<const int64_t*>(input_of(context, 0));
  Record record(table + table[record_]);
  const size_t count = count_of(abi::KernelContext_GetInputCount, context);
  std::vector<torch::Tensor> inputs;
  inputs.reserve(count);
  for (size_t i = 1; i < count; ++i) inputs.push_back(torch::Tensor::sharing(handle_at(input_of(context, i))));

  std::vector<torch::Tensor> outputs = compute(record, std::move(inputs));
  require(outputs.size() == count_of(abi::KernelContext_GetOutputCount, context), "a record does not fit its node");
  for (size_t i = 0; i < outputs.size(); ++i) set_output(context, i, std::move(outputs[i]));
}

void pack(Record& record, torch::Tensor& tensor) {
  const int64_t dtype = record.take(), count = record.take();
  if (dtype < 0) return;
  require(tensor.count() == count, "a tensor has another size than it was traced with");
  tensor = std::move(tensor).packed(dtype);
}

}  // namespace ort_strategy::cuda

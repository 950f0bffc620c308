#include "torch/call.h"

#include <algorithm>
#include <memory>

#include "ort/errors.h"

namespace ort_strategy::torch {
namespace {

Boxed box(void* pointer) { return reinterpret_cast<Boxed>(pointer); }
Boxed box(const Tensor& tensor) { return box(Tensor::sharing(tensor.get()).release()); }
Boxed box_some(Boxed value) { return box(new Boxed(value)); }
Boxed unbox_some(Boxed some) { return *std::unique_ptr<Boxed>(reinterpret_cast<Boxed*>(some)); }
Tensor unbox_tensor(Boxed value) { return Tensor(reinterpret_cast<Handle>(value)); }

Boxed box_list(size_t count, const auto& box_item) {
  List list;
  check(shim().torch_new_list_reserve_size(count, &list));
  for (size_t i = 0; i < count; ++i) check(shim().torch_list_push_back(list, box_item(i)));
  return box(list);
}

Boxed take_argument(Record& record, const std::vector<Tensor>& operands) {
  switch (static_cast<Tag>(record.take())) {
    case Tag::kBits:
      return record.take();
    case Tag::kOperand:
      return box(operands.at(record.take()));
    case Tag::kSome:
      return box_some(take_argument(record, operands));
    case Tag::kList:
      return box_list(record.take(), [&](size_t) { return take_argument(record, operands); });
  }
  fail("a call's record has an unknown tag");
}

Tensor take_operand(Record& record, const std::vector<Tensor>& inputs) {
  const Tensor& input = inputs.at(record.take());
  const int64_t rank = record.take();
  if (rank < 0) return Tensor::sharing(input.get());
  const int64_t offset = record.take();
  const Sizes sizes = record.take(rank), strides = record.take(rank);
  return input.view(offset, sizes, strides);
}

std::vector<Tensor> call_in_python(int64_t call, const std::vector<Tensor>& operands) {
  const auto box_operand = [&](size_t i) { return operands[i].is_defined() ? box_some(box(operands[i])) : 0; };
  Boxed stack[] = {static_cast<Boxed>(call), box_list(operands.size(), box_operand)};
  check(shim().torch_call_dispatcher("ort_strategy::call", "", stack, kBoxingVersion));
  require(stack[0] != 0, "one of torch's operators failed");

  const std::unique_ptr<ListHandle, int32_t (*)(List)> list(reinterpret_cast<List>(unbox_some(stack[0])),
                                                            shim().torch_delete_list);
  size_t count;
  check(shim().torch_list_size(list.get(), &count));
  std::vector<Tensor> results;
  results.reserve(count);
  for (size_t i = 0; i < count; ++i) {
    Boxed item;
    check(shim().torch_list_get_item(list.get(), i, &item));
    results.push_back(item ? unbox_tensor(unbox_some(item)) : Tensor::undefined());
  }
  return results;
}

}  // namespace

Call::Call(const Attributes& attributes)
    : name_(attributes.get<std::string>("operator", "")), overload_(attributes.get<std::string>("overload_name", "")) {}

std::vector<Tensor> Call::operator()(Record& record, const std::vector<Tensor>& inputs) const {
  const int64_t call = record.take();
  std::vector<Tensor> operands;
  for (int64_t left = record.take(); left > 0; --left) operands.push_back(take_operand(record, inputs));
  const int64_t result_count = record.take(), argument_count = record.take();
  if (argument_count < 0) return call_in_python(call, operands);

  std::vector<Boxed> stack(std::max(argument_count, result_count));
  std::generate_n(stack.begin(), argument_count, [&] { return take_argument(record, operands); });
  if (shim().torch_call_dispatcher(name_.c_str(), overload_.c_str(), stack.data(), kBoxingVersion) != 0)
    return call_in_python(call, operands);
  std::vector<Tensor> results;
  for (int64_t i = 0; i < result_count; ++i) results.push_back(unbox_tensor(stack[i]));
  return results;
}

}  // namespace ort_strategy::torch

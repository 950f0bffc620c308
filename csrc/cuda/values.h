// The values of the provider's sessions. Each is one of torch's tensors, of any device, dtype and strides.
//
// ONNX Runtime sees a scalar whose address stands for the tensor, and it frees that address after the value's last
// use. The address is not a valid one, so the process would fault if anything else took it for memory.
#pragma once

#include "ort/custom_op.h"
#include "ort/provider_abi.h"
#include "torch/record.h"
#include "torch/tensor.h"

namespace ort_strategy::cuda {

abi::Allocator allocator_of_values(const abi::MemoryInfo* (*info)(const abi::Allocator*));

// A node whose first input is the table of its session's records, on the host. Its other inputs and its outputs are
// values. The table starts with the position of each record, and the attribute `record` says which is the node's.
class TableNode : public AnyNode {
 public:
  explicit TableNode(const Attributes& attributes) : record_(attributes.get<int64_t>("record")) {}

  static void declare(Signature& signature);
  void run(abi::KernelContext* context) const final;

 private:
  // Gives a tensor for each output.
  virtual std::vector<torch::Tensor> compute(Record& record, std::vector<torch::Tensor> inputs) const = 0;

  int64_t record_;
};

// Takes a dtype and a count of elements from the record, and packs `tensor` to be read by its address. A dtype of -1
// leaves it as it is.
void pack(Record& record, torch::Tensor& tensor);

}  // namespace ort_strategy::cuda

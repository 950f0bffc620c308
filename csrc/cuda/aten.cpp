// One of torch's operators, on the provider's values.
//
// The record has what `pack` takes for each input, then the call as torch/call.h describes it, then the count of
// outputs, and for each the position of its result and what `pack` takes.
#include "cuda/values.h"
#include "torch/call.h"

namespace ort_strategy::cuda {
namespace {

class Aten : public TableNode {
 public:
  explicit Aten(const Attributes& attributes) : TableNode(attributes), call_(attributes) {}

 private:
  std::vector<torch::Tensor> compute(Record& record, std::vector<torch::Tensor> inputs) const override {
    for (torch::Tensor& input : inputs) pack(record, input);
    std::vector<torch::Tensor> results = call_(record, inputs), outputs;
    for (int64_t left = record.take(); left > 0; --left) {
      outputs.push_back(std::move(results.at(record.take())));
      pack(record, outputs.back());
    }
    return outputs;
  }

  torch::Call call_;
};

// A session's first and last nodes are calls too: Python gives its arguments, and takes its results.
const bool registered = [] {
  for (const char* name : {"Aten", "Arguments", "Results"}) register_operator<Aten>(name);
  return true;
}();

}  // namespace
}  // namespace ort_strategy::cuda

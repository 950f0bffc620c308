// One of torch's operators on ONNX Runtime's memory, so that it need not end a session.
//
// The record has each input's dtype, then the call as torch/call.h describes it, then for each output the position of
// its result and its dtype.
#include "cpu/operator.h"
#include "torch/call.h"

namespace ort_strategy {
namespace {

struct Aten {
  torch::Call call;

  explicit Aten(const Attributes& attributes) : call(attributes) {}

  void operator()(Threads, Tensor<int64_t> numbers, Inputs inputs, Outputs outputs) const {
    Record record(numbers.data);
    std::vector<torch::Tensor> borrowed;
    for (const Tensor<void>& x : inputs) borrowed.push_back(torch::Tensor::borrowing(x.data, x.shape, record.take()));
    const std::vector<torch::Tensor> results = call(record, borrowed);
    for (const Output<void>& output : outputs) {
      const torch::Tensor& result = results.at(record.take());
      const Shape shape(result.sizes().begin(), result.sizes().end());
      torch::Tensor::borrowing(output.allocate(shape), shape, record.take()).copy_from(result);
    }
  }
};

const Operator<Aten> aten("Aten");

}  // namespace
}  // namespace ort_strategy

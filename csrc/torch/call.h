// Calls one of torch's operators from inside a session. ort_strategy/backends/aten/records.py writes its record:
//
//   the number under which Python knows the call
//   the count of operands, and for each: the input that it is or views; the rank of the view, or -1 for the input
//       itself; the view's offset, sizes and strides
//   the count of results
//   the count of arguments, or -1 if the C interface cannot pass them; each argument as a Tag and what follows it
//
// The C interface loses an operator's error. So a call that fails is made again in Python, which keeps it.
#pragma once

#include <string>
#include <vector>

#include "ort/attributes.h"
#include "torch/record.h"
#include "torch/tensor.h"

namespace ort_strategy::torch {

enum class Tag : int64_t {
  kBits,     // The argument as it is boxed. Zero also stands for None.
  kOperand,  // Its position.
  kSome,     // An optional argument that is given: that argument.
  kList,     // A count, and that many arguments.
};

class Call {
 public:
  explicit Call(const Attributes& attributes);

  // Gives the flattened results.
  std::vector<Tensor> operator()(Record& record, const std::vector<Tensor>& inputs) const;

 private:
  std::string name_, overload_;
};

}  // namespace ort_strategy::torch

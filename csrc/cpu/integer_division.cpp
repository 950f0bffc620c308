#include "cpu/operator.h"

namespace ort_strategy {
namespace {

// Python's `x // y` or `x % y`. `y` has one element, or as many as `x`.
struct IntegerDivision {
  bool gives_remainder;

  explicit IntegerDivision(const Attributes& attributes) : gives_remainder(attributes.get<int64_t>("remainder", 0)) {}

  void operator()(Threads threads, Tensor<int64_t> x, Tensor<int64_t> y, Output<int64_t> output) const {
    require(y.count() == 1 || y.shape == x.shape, "IntegerDivision takes one divisor, or one for each element");
    const int64_t step = y.count() != 1;
    int64_t* const results = output.allocate(x.shape);
    threads.parallel_for(x.count(), 8, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) results[i] = divide(x.data[i], y.data[i * step]);
    });
  }

  int64_t divide(int64_t a, int64_t b) const {
    require(b != 0, "integer division by zero");
    // The processor traps on INT64_MIN / -1.
    if (b == -1) return gives_remainder ? 0 : static_cast<int64_t>(0 - static_cast<uint64_t>(a));
    const int64_t quotient = a / b, rest = a % b;
    const bool rounded_up = rest != 0 && (rest < 0) != (b < 0);
    return gives_remainder ? rest + rounded_up * b : quotient - rounded_up;
  }
};

const Operator<IntegerDivision> integer_division("IntegerDivision");

}  // namespace
}  // namespace ort_strategy

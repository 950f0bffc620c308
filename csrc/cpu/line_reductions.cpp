// The reductions that row programs, which compute in float32, cannot do.
#include "cpu/lines.h"

namespace ort_strategy {
namespace {

// `Total` is unsigned for integers, whose sums wrap round.
template <class T, class Total>
struct SumAlong {
  void operator()(Threads threads, Tensor<T> x, Tensor<int64_t> sizes, Output<T> output) const {
    const int64_t length = x.size(1), inner = x.size(-1);
    T* const y = allocate_as(output, sizes, x.size(0) * inner);
    for_each_lines(threads, x, [&](int64_t outer, int64_t begin, int64_t end) {
      const T* const terms = x.data + outer * length * inner;
      Total* const totals = reinterpret_cast<Total*>(y + outer * inner);
      if (inner == 1) {
        Total total = 0;
        for (int64_t along = 0; along < length; ++along) total += terms[along];
        *totals = total;
        return;
      }
      std::fill(totals + begin, totals + end, Total{0});
      for_each_element(length, begin, end,
                       [=](int64_t along, int64_t across) { totals[across] += terms[along * inner + across]; });
    });
  }
};

// The first position of each line that holds its `extreme`, or else a NaN.
struct FindAlong {
  void operator()(Threads threads, Strided<float> x, Tensor<float> extreme, Output<int64_t> output) const {
    const int64_t length = x.size(1), inner = x.size(-1);
    require(extreme.count() == x.size(0) * inner, "FindAlong needs a value for each line");
    int64_t* const y = output.allocate({x.size(0), inner});
    for_each_lines(threads, x, [&](int64_t outer, int64_t begin, int64_t end) {
      const Plane line = Planes(x)[outer];
      const float* const wanted = extreme.data + outer * inner;
      int64_t* const found = y + outer * inner;
      const auto holds = [=](int64_t along, int64_t across) {
        const float value = line(along, across);
        return value == wanted[across] || value != value;
      };
      if (end - begin == 1) {
        int64_t along = 0;
        while (along + 1 < length && !holds(along, begin)) ++along;
        found[begin] = along;
        return;
      }
      std::fill(found + begin, found + end, 0);
      for (int64_t along = length - 1; along >= 0; --along)
        for (int64_t across = begin; across < end; ++across)
          if (holds(along, across)) found[across] = along;
    });
  }
};

const Operator<SumAlong<int64_t, uint64_t>> integer_sum("IntegerSumAlong");
const Operator<SumAlong<double, double>> double_sum("DoubleSumAlong");
const Operator<FindAlong> find_along("FindAlong");

}  // namespace
}  // namespace ort_strategy

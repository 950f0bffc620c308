// The products of a mixture of experts. The rows of an operand are sorted by group, and `ends` says where each ends.
#include "cpu/gemm/gemm.h"
#include "cpu/operator.h"

namespace ort_strategy {
namespace {

Matrix matrix_at(const Strided<float>& x, int64_t offset) { return {x.data + offset, {x.stride(-2)}, {x.stride(-1)}}; }

void check_ends(const Tensor<int64_t>& ends, int64_t rows) {
  const int64_t count = ends.count();
  require(
      count == 0 || (std::is_sorted(ends.data, ends.data + count) && ends.data[0] >= 0 && ends.data[count - 1] <= rows),
      "the ends of the groups must rise, and lie among the rows");
}

// Calls `body(threads, group, first_row, rows)`. Whole groups are the cheapest tasks, if there are enough to go round.
template <class Body>
void for_each_group(Threads threads, const Tensor<int64_t>& ends, const Body& body) {
  const auto begin = [&](int64_t group) { return group ? ends.data[group - 1] : 0; };
  const auto rows = [&](int64_t group) { return ends.data[group] - begin(group); };
  const auto is_small = [&](int64_t group) { return 4 * threads.count() * rows(group) <= begin(ends.count()); };
  threads.for_each(ends.count(), [&](int64_t group) {
    if (is_small(group)) body(Threads{}, group, begin(group), rows(group));
  });
  for (int64_t group = 0; group < ends.count(); ++group) {
    if (!is_small(group)) body(threads, group, begin(group), rows(group));
  }
}

// Each row of `a` times its group's matrix of the stack `b`. Rows in no group give zeros.
struct GroupedProduct {
  void operator()(Threads threads, Strided<float> a, Strided<float> b, Tensor<int64_t> ends,
                  Output<float> output) const {
    require(a.rank() == 2 && b.rank() == 3 && a.size(1) == b.size(1) && ends.count() == b.size(0),
            "GroupedProduct's operands have shapes that cannot be multiplied");
    check_ends(ends, a.size(0));
    const int64_t width = b.size(2), grouped = ends.count() ? ends.data[ends.count() - 1] : 0;
    float* const data = output.allocate({a.size(0), width});
    for_each_group(threads, ends, [&](Threads share, int64_t group, int64_t first, int64_t rows) {
      gemm(share, {rows, width, a.size(1)}, matrix_at(a, first * a.stride(0)), matrix_at(b, group * b.stride(0)),
           {data + first * width, {width}});
    });
    std::fill(data + grouped * width, data + a.size(0) * width, 0.0f);
  }
};

// For each group, the transpose of its rows of `a` times its rows of `b`.
struct GroupedOuterProduct {
  void operator()(Threads threads, Strided<float> a, Strided<float> b, Tensor<int64_t> ends,
                  Output<float> output) const {
    require(a.rank() == 2 && b.rank() == 2 && a.size(0) == b.size(0), "GroupedOuterProduct needs equally many rows");
    check_ends(ends, a.size(0));
    const int64_t height = a.size(1), width = b.size(1);
    float* const data = output.allocate({ends.count(), height, width});
    for_each_group(threads, ends, [&](Threads share, int64_t group, int64_t first, int64_t rows) {
      gemm(share, {height, width, rows}, matrix_at(a, first * a.stride(0)).transposed(),
           matrix_at(b, first * b.stride(0)), {data + group * height * width, {width}});
    });
  }
};

const Operator<GroupedProduct> grouped_product("GroupedProduct");
const Operator<GroupedOuterProduct> grouped_outer_product("GroupedOuterProduct");

}  // namespace
}  // namespace ort_strategy

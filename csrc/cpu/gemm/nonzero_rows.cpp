#include "cpu/gemm/matrix.h"
#include "cpu/operator.h"

namespace ort_strategy {
namespace {

// For each row of a matrix, whether it holds anything but zeros.
struct NonzeroRows {
  void operator()(Threads threads, Strided<void> matrix, Output<bool> output) const {
    require(matrix.rank() == 2, "NonzeroRows takes a matrix");
    if (matrix.type == Type::kBfloat16) return find(threads, matrix, static_cast<const uint16_t*>(matrix.data), output);
    require(matrix.type == Type::kFloat32, "NonzeroRows takes float32 or bfloat16");
    find(threads, matrix, static_cast<const float*>(matrix.data), output);
  }

  static void find(Threads threads, const Strided<void>& matrix, const auto* data, Output<bool> output) {
    const int64_t height = matrix.size(0), width = matrix.size(1);
    const int64_t row_stride = matrix.stride(0), column_stride = matrix.stride(1);

    // The first element settles nearly every row of a dense matrix, without waking a thread.
    bool* const nonzero = output.allocate({height});
    int64_t unsettled = 0;
    for (int64_t row = 0; row < height; ++row) {
      nonzero[row] = any_nonzero(data + row * row_stride, std::min<int64_t>(width, 1), 1);
      unsettled += !nonzero[row];
    }
    threads.for_work(unsettled * width).parallel_for(height, width, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        if (!nonzero[row]) nonzero[row] = any_nonzero(data + row * row_stride, width, column_stride);
      }
    });
  }
};

const Operator<NonzeroRows> nonzero_rows("NonzeroRows");

}  // namespace
}  // namespace ort_strategy

#include "cpu/gemm/matrix.h"
#include "cpu/operator.h"

namespace ort_strategy {
namespace {

// For each row of a matrix, whether it holds anything but zeros.
struct NonzeroRows {
  void operator()(Threads threads, Strided<float> matrix, Output<bool> output) const {
    require(matrix.rank() == 2, "NonzeroRows takes a matrix");
    const int64_t height = matrix.size(0), width = matrix.size(1);
    const int64_t row_stride = matrix.stride(0), column_stride = matrix.stride(1);

    // The first element settles nearly every row of a dense matrix, without waking a thread.
    bool* const nonzero = output.allocate({height});
    int64_t unsettled = 0;
    for (int64_t row = 0; row < height; ++row) {
      nonzero[row] = width > 0 && matrix.data[row * row_stride] != 0;
      unsettled += !nonzero[row];
    }
    threads.for_work(unsettled * width).parallel_for(height, width, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        if (!nonzero[row]) nonzero[row] = any_nonzero(matrix.data + row * row_stride, width, column_stride);
      }
    });
  }
};

const Operator<NonzeroRows> nonzero_rows("NonzeroRows");

}  // namespace
}  // namespace ort_strategy

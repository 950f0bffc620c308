#include "matrix.h"
#include "operator.h"

namespace ort_strategy {
namespace {

// The ascending indices of the rows of a matrix that hold anything but zeros.
struct NonzeroRows {
  void operator()(Threads threads, Strided<float> matrix, Output<int64_t> rows) const {
    require(matrix.rank() == 2, "NonzeroRows takes a matrix");
    const int64_t height = matrix.size(0), width = matrix.size(1);
    const int64_t row_stride = matrix.stride(0), column_stride = matrix.stride(1);

    // The first element settles nearly every row of a dense matrix, without waking a thread.
    Scratch<bool> nonzero(height);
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

    int64_t* next = rows.allocate({std::count(nonzero.data(), nonzero.data() + height, true)});
    for (int64_t row = 0; row < height; ++row) {
      if (nonzero[row]) *next++ = row;
    }
  }
};

const Operator<NonzeroRows> nonzero_rows("NonzeroRows");

}  // namespace
}  // namespace ort_strategy

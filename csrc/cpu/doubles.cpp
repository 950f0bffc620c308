// The functions of float64 whose stock forms are far slower than torch's.
#include <bit>
#include <cstring>
#include <limits>

#include "cpu/operator.h"
#include "cpu/simd.h"

namespace ort_strategy {
namespace {

using Doubles = double __attribute__((vector_size(sizeof(Floats))));
using Bits = uint64_t __attribute__((vector_size(sizeof(Floats))));
constexpr int64_t kDoubles = sizeof(Doubles) / sizeof(double);
constexpr double kLowest = -std::numeric_limits<double>::infinity();
constexpr int64_t kWorkPerElement = 4;

// Adding it rounds to an integer, which is then in the low bits.
constexpr double kRounder = 0x1.8p52;

Doubles power_of_two(Doubles n) { return std::bit_cast<Doubles>(std::bit_cast<Bits>(n + (kRounder + 1023)) << 52); }

[[gnu::always_inline]] inline Doubles exponential(Doubles x) {
  constexpr double kLog2E = 0x1.71547652b82fep0, kLn2High = 0x1.62e42fee00000p-1, kLn2Low = 0x1.a39ef35793c76p-33;
  x = x < -746 ? Doubles{} - 746 : x > 710 ? Doubles{} + 710 : x;
  const Doubles n = (x * kLog2E + kRounder) - kRounder, rest = (x - n * kLn2High) - n * kLn2Low;
  Doubles series = Doubles{};
  double factorial = 6227020800;
#pragma GCC unroll 14
  for (int power = 13; power >= 0; factorial /= std::max(power--, 1)) series = series * rest + 1 / factorial;
  // Two factors reach the results that are subnormal or infinite.
  const Doubles half = (n * 0.5 + kRounder) - kRounder;
  return series * power_of_two(half) * power_of_two(n - half);
}

// Calls `body(at, lanes)` for each vector of a run, of which only the last may be partial.
template <class Body>
[[gnu::always_inline]] inline void for_each_doubles(int64_t begin, int64_t end, const Body& body) {
  for (; begin + kDoubles <= end; begin += kDoubles) body(begin, kDoubles);
  if (begin < end) body(begin, end - begin);
}

[[gnu::always_inline]] inline Doubles read(const double* from, int64_t lanes, double filler = 0) {
  Doubles x = Doubles{} + filler;
  std::memcpy(&x, from, lanes * sizeof(double));
  return x;
}

[[gnu::always_inline]] inline void write(double* to, Doubles x, int64_t lanes) {
  std::memcpy(to, &x, lanes * sizeof(double));
}

double total_of(Doubles x) {
  double total = 0;
  for (int lane = 0; lane < kDoubles; ++lane) total += x[lane];
  return total;
}

// Calls `body(begin, end)` for each run of elements along the last axis.
template <class Body>
void for_each_row(Threads threads, const Extent& x, const Body& body) {
  const int64_t width = x.size(-1);
  threads.parallel_for(width ? x.count() / width : 0, width * kWorkPerElement, [&](int64_t first, int64_t last) {
    for (int64_t row = first; row < last; ++row) body(row * width, (row + 1) * width);
  });
}

struct DoubleExp {
  void operator()(Threads threads, Tensor<double> x, Output<double> output) const {
    double* const y = output.allocate(x.shape);
    threads.parallel_for(x.count(), kWorkPerElement, [&](int64_t begin, int64_t end) {
      for_each_doubles(begin, end,
                       [&](int64_t at, int64_t lanes) { write(y + at, exponential(read(x.data + at, lanes)), lanes); });
    });
  }
};

// Along the last axis. A NaN that the maximum passes over still reaches the sum.
struct DoubleSoftmax {
  void operator()(Threads threads, Tensor<double> x, Output<double> output) const {
    double* const y = output.allocate(x.shape);
    for_each_row(threads, x, [&](int64_t begin, int64_t end) {
      Doubles maxima = Doubles{} + kLowest, sums = {};
      for_each_doubles(begin, end, [&](int64_t at, int64_t lanes) {
        const Doubles values = read(x.data + at, lanes, kLowest);
        maxima = values > maxima ? values : maxima;
      });
      double maximum = kLowest;
      for (int lane = 0; lane < kDoubles; ++lane) maximum = std::max<double>(maximum, maxima[lane]);
      for_each_doubles(begin, end, [&](int64_t at, int64_t lanes) {
        const Doubles powers = exponential(read(x.data + at, lanes, kLowest) - maximum);
        write(y + at, powers, lanes);
        sums += powers;
      });
      const double scale = 1 / total_of(sums);
      for (int64_t at = begin; at < end; ++at) y[at] *= scale;
    });
  }
};

struct DoubleSoftmaxGradient {
  void operator()(Threads threads, Tensor<double> gradient, Tensor<double> y, Output<double> output) const {
    require(gradient.shape == y.shape, "DoubleSoftmaxGradient needs a gradient for each result");
    double* const result = output.allocate(y.shape);
    for_each_row(threads, y, [&](int64_t begin, int64_t end) {
      Doubles sums = {};
      for_each_doubles(begin, end, [&](int64_t at, int64_t lanes) {
        sums += read(gradient.data + at, lanes) * read(y.data + at, lanes);
      });
      const double mean = total_of(sums);
      for (int64_t at = begin; at < end; ++at) result[at] = y.data[at] * (gradient.data[at] - mean);
    });
  }
};

const Operator<DoubleExp> double_exp("DoubleExp");
const Operator<DoubleSoftmax> double_softmax("DoubleSoftmax");
const Operator<DoubleSoftmaxGradient> double_softmax_gradient("DoubleSoftmaxGradient");

}  // namespace
}  // namespace ort_strategy

#include "cpu/loss/cross_entropy.h"

#include "cpu/vector_math.h"

namespace ort_strategy {
namespace {

// The sum of `term` over a row, in which `term(padding)` is zero. Blocks keep the sum of a long row accurate.
template <class Term>
double sum_over(const float* row, int64_t length, float padding, const Term& term) {
  constexpr int64_t kBlock = 64 * kLanes;
  double total = 0;
  for (int64_t i = 0; i < length;) {
    const int64_t end = std::min(i + kBlock, length);
    Floats sums{};
    for (; i + kLanes <= end; i += kLanes) sums += term(load(row + i));
    if (i < end) sums += term(load_partial(row + i, end - i, padding));
    total += horizontal_sum(sums);
    i = end;
  }
  return total;
}

// The loss of each row of logits, zero where its label is ignored, and what the gradient needs to know of the row.
struct CrossEntropy {
  CrossEntropyRule rule;
  explicit CrossEntropy(const Attributes& attributes) : rule(attributes) {}

  void operator()(Threads threads, Tensor<float> logits, Tensor<int64_t> labels, Output<float> losses_output,
                  Output<float> normalisers_output) const {
    require(logits.rank() == 2 && labels.shape == Shape{logits.size(0)}, "CrossEntropy needs one label for each row");
    const int64_t rows = logits.size(0), classes = logits.size(1);
    float* losses = losses_output.allocate({rows});
    auto* normalisers = reinterpret_cast<Normaliser*>(normalisers_output.allocate({rows, 2}));
    threads.parallel_for(rows, 2 * classes, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        const float* x = logits.data + row * classes;
        const bool counts = rule.counts(labels.data[row], classes);
        normalisers[row] = counts ? rule.normalise(x, classes) : Normaliser{};
        losses[row] = counts ? rule.loss(x, classes, labels.data[row], normalisers[row]) : 0;
      }
    });
  }
};

// The gradient of the logits, given that of each row's loss.
struct CrossEntropyGradient {
  CrossEntropyRule rule;
  explicit CrossEntropyGradient(const Attributes& attributes) : rule(attributes) {}

  void operator()(Threads threads, Tensor<float> scales, Tensor<float> logits, Tensor<int64_t> labels,
                  Tensor<float> normalisers, Output<float> output) const {
    const int64_t rows = logits.size(0), classes = logits.size(1);
    require(logits.rank() == 2 && labels.shape == Shape{rows} && scales.shape == Shape{rows} &&
                normalisers.shape == Shape{rows, 2},
            "CrossEntropyGradient needs one scale, label and normaliser for each row");
    float* gradient = output.allocate(logits.shape);
    threads.parallel_for(rows, 2 * classes, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        if (rule.counts(labels.data[row], classes)) {
          const Normaliser normaliser = reinterpret_cast<const Normaliser*>(normalisers.data)[row];
          rule.gradient(logits.data + row * classes, classes, labels.data[row], normaliser, scales.data[row], 0,
                        classes, gradient + row * classes);
        } else {
          std::fill_n(gradient + row * classes, classes, 0.0f);
        }
      }
    });
  }
};

const Operator<CrossEntropy> cross_entropy("CrossEntropy");
const Operator<CrossEntropyGradient> cross_entropy_gradient("CrossEntropyGradient");

}  // namespace

Normaliser CrossEntropyRule::normalise(const float* logits, int64_t classes) {
  // A NaN may be missed here: it reaches the sum.
  Floats peaks = load_partial(logits + classes / kLanes * kLanes, classes % kLanes, -kInfinity);
  for (int64_t i = 0; i + kLanes <= classes; i += kLanes) {
    const Floats x = load(logits + i);
    peaks = x > peaks ? x : peaks;
  }
  const float peak = horizontal_max(peaks);
  const double sum = sum_over(logits, classes, -kInfinity, [&](Floats x) { return exp_nonpositive(x - peak); });
  return {peak, static_cast<float>(std::log(sum))};
}

float CrossEntropyRule::loss(const float* logits, int64_t classes, int64_t label, Normaliser normaliser) const {
  const auto [peak, log_sum] = normaliser;
  const float sharp = log_sum - (logits[label] - peak);
  if (smoothing_ == 0) return sharp;
  const double mean = sum_over(logits, classes, peak, [&](Floats x) { return x - normaliser.peak; }) / classes;
  return (1 - smoothing_) * sharp + smoothing_ * (log_sum - mean);
}

void CrossEntropyRule::gradient(const float* logits, int64_t classes, int64_t label, Normaliser normaliser, float scale,
                                int64_t first, int64_t count, float* result) const {
  const float spread = smoothing_ / classes;
  const auto derivative = [&](Floats x, float target) {
    return (exp_nonpositive(x - normaliser.peak - normaliser.log_sum) - target) * scale;
  };
  const float* x = logits + first;
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) store(result + i, derivative(load(x + i), spread));
  store_partial(result + i, derivative(load_partial(x + i, count - i, -kInfinity), spread), count - i);
  if (first <= label && label < first + count) {
    result[label - first] = derivative(splat(logits[label]), spread + (1 - smoothing_))[0];
  }
}

}  // namespace ort_strategy

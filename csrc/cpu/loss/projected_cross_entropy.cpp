// Cross-entropy together with the projection that makes its logits: logits = features @ weight.T + bias.
// The gradient of the logits only ever exists in pieces, and rows whose label is ignored are never multiplied.
#include "cpu/gemm/gemm.h"
#include "cpu/loss/cross_entropy.h"

namespace ort_strategy {
namespace {

constexpr int64_t kPieceFloats = 1 << 20;  // A piece of the logits' gradient should stay in the last-level cache,
constexpr int64_t kLeastClasses = 384;     // but be wide and
constexpr int64_t kLeastRows = 512;        // tall enough to repay the packing of the other operand.

Matrix matrix_of(const Strided<float>& view) { return {view.data, {view.stride(0)}, {view.stride(1)}}; }

// The gradients that the node asks for; the others are nullptr.
struct Gradients {
  float *features, *weight, *bias;
};

// The attribute `wanted`: a flag for each of the three gradients. The output of one that is not wanted is empty.
class Wanted {
 public:
  explicit Wanted(const Attributes& attributes) : flags_(attributes.get<std::vector<int64_t>>("wanted")) {
    require(flags_.size() == 3, "a projected loss needs a flag for each of its three gradients");
  }

  float* allocate(int gradient, Output<float> output, const Shape& shape) const {
    float* data = output.allocate(flags_[gradient] ? shape : Shape{0});
    return flags_[gradient] ? data : nullptr;
  }

 private:
  std::vector<int64_t> flags_;
};

// The operands of one run, and the rows that count.
class Projection {
 public:
  Projection(const CrossEntropyRule& rule, Threads threads, const Strided<float>& features,
             const Strided<float>& weight, const Tensor<int64_t>& labels)
      : rows(features.size(0)),
        classes(weight.size(0)),
        width(features.size(1)),
        rule_(rule),
        threads_(threads),
        features_(matrix_of(features)),
        weight_(matrix_of(weight)),
        labels_(labels.data),
        counted_(labels.count()) {
    require(features.rank() == 2 && weight.shape == Shape{classes, width} && labels.shape == Shape{rows},
            "a projected loss needs features [rows, width], a weight [classes, width] and labels [rows]");
    for (int64_t row = 0; row < rows; ++row) {
      if (rule.counts(labels_[row], classes)) counted_[count++] = row;
    }
  }

  const int64_t rows, classes, width;
  int64_t count = 0;  // Of the rows that count. `first` and `height` below are positions among those.

  const int64_t* counted() const { return counted_.data(); }

  // Allocates the gradients, and writes the parts of them that no product will.
  Gradients allocate(const Wanted& wanted, Output<float> features, Output<float> weight, Output<float> bias) const {
    const Gradients gradients{wanted.allocate(0, features, {rows, width}), wanted.allocate(1, weight, {classes, width}),
                              wanted.allocate(2, bias, {classes})};
    for (int64_t row = 0; gradients.features && row < rows; ++row) {
      if (!rule_.counts(labels_[row], classes)) std::fill_n(gradients.features + row * width, width, 0.0f);
    }
    if (gradients.weight && count == 0) std::fill_n(gradients.weight, classes * width, 0.0f);
    if (gradients.bias) std::fill_n(gradients.bias, classes, 0.0f);
    return gradients;
  }

  void project(int64_t first, int64_t height, const float* bias, float* logits) const {
    gemm(threads_, {height, classes, width}, picked_features(first), weight_.transposed(), {logits, {classes}, bias});
  }

  // Adds the share of some rows to the gradients. `normalisers` and any `scales` have an entry for every row.
  void backpropagate(int64_t first, int64_t height, Matrix logits, const float* scales, const Normaliser* normalisers,
                     Gradients gradients) const {
    if (height == 0) return;
    const int64_t pieces = ceil_div(classes, std::max(kLeastClasses, kPieceFloats / height));
    const int64_t step = round_up(ceil_div(classes, pieces), kTileColumns);
    const int64_t stride = step + 16;  // Off a power of two, where rows would compete for the same cache sets.
    const Scratch<float> memory(height * stride);
    const Matrix piece{memory.data(), {stride}};

    for (int64_t start = 0; start < classes; start += step) {
      const int64_t length = std::min(step, classes - start);
      threads_.parallel_for(height, 2 * length, [&](int64_t begin, int64_t end) {
        for (int64_t i = begin; i < end; ++i) {
          const int64_t row = counted_[first + i];
          rule_.gradient(logits.row(i), classes, labels_[row], normalisers[row], scales ? scales[row] : 1, start,
                         length, memory.data() + i * stride);
        }
      });
      if (gradients.features) {
        const Result result{gradients.features, {width, counted() + first}};
        gemm(threads_, {height, width, length}, piece, weight_.from(start, 0), result.accumulating(start > 0));
      }
      if (gradients.weight) {
        const Result result{gradients.weight + start * width, {width}};
        gemm(threads_, {length, width, height}, piece.transposed(), picked_features(first),
             result.accumulating(first > 0));
      }
      if (gradients.bias) add_column_sums(piece, height, length, gradients.bias + start);
    }
  }

 private:
  Matrix picked_features(int64_t first) const {
    return {features_.data, {features_.rows.stride, counted() + first}, features_.columns};
  }

  void add_column_sums(Matrix piece, int64_t height, int64_t length, float* sums) const {
    constexpr int64_t kRowsPerSum = 64;  // Short runs keep the sum of many rows accurate.
    threads_.parallel_for(ceil_div(length, kLanes), height * kLanes, [&](int64_t begin, int64_t end) {
      for (int64_t top = 0; top < height; top += kRowsPerSum) {
        const int64_t bottom = std::min(top + kRowsPerSum, height);
        for (int64_t column = begin * kLanes; column < end * kLanes; column += kLanes) {
          const int64_t lanes = std::min<int64_t>(kLanes, length - column);
          Floats sum{};
          for (int64_t row = top; row < bottom; ++row) sum += load_partial(piece.row(row) + column, lanes);
          store_partial(sums + column, sum + load_partial(sums + column, lanes), lanes);
        }
      }
    });
  }

  const CrossEntropyRule& rule_;
  Threads threads_;
  Matrix features_, weight_;
  const int64_t* labels_;
  Scratch<int64_t> counted_;
};

// For logits that were kept: the gradients of the projection's operands, given that of each row's loss.
struct ProjectedCrossEntropyGradient {
  CrossEntropyRule rule;
  Wanted wanted;
  explicit ProjectedCrossEntropyGradient(const Attributes& attributes) : rule(attributes), wanted(attributes) {}

  void operator()(Threads threads, Tensor<float> scales, Tensor<float> logits, Tensor<int64_t> labels,
                  Tensor<float> normalisers, Strided<float> features, Strided<float> weight,
                  Output<float> features_gradient, Output<float> weight_gradient, Output<float> bias_gradient) const {
    const Projection projection(rule, threads, features, weight, labels);
    const int64_t rows = projection.rows;
    require(scales.shape == Shape{rows} && logits.shape == Shape{rows, projection.classes} &&
                normalisers.shape == Shape{rows, 2},
            "ProjectedCrossEntropyGradient needs a scale, logits and a normaliser for each row");
    projection.backpropagate(0, projection.count, {logits.data, {projection.classes, projection.counted()}},
                             scales.data, reinterpret_cast<const Normaliser*>(normalisers.data),
                             projection.allocate(wanted, features_gradient, weight_gradient, bias_gradient));
  }
};

// For logits that nothing else needs: each row's loss, and the gradients of the sum of the losses times any `scales`.
// A band of logits is made, used and dropped at a time.
struct ProjectedCrossEntropy {
  CrossEntropyRule rule;
  Wanted wanted;
  explicit ProjectedCrossEntropy(const Attributes& attributes) : rule(attributes), wanted(attributes) {}

  void operator()(Threads threads, Strided<float> features, Strided<float> weight, std::optional<Tensor<float>> bias,
                  Tensor<int64_t> labels, std::optional<Tensor<float>> scales, Output<float> losses_output,
                  Output<float> features_gradient, Output<float> weight_gradient, Output<float> bias_gradient) const {
    const Projection projection(rule, threads, features, weight, labels);
    const int64_t rows = projection.rows, classes = projection.classes, count = projection.count;
    require((!bias || bias->shape == Shape{classes}) && (!scales || scales->shape == Shape{rows}),
            "ProjectedCrossEntropy needs a bias for each class and a scale for each row");
    float* losses = losses_output.allocate({rows});
    std::fill_n(losses, rows, 0.0f);
    const Gradients gradients = projection.allocate(wanted, features_gradient, weight_gradient, bias_gradient);
    const bool differentiates = gradients.features || gradients.weight || gradients.bias;
    if (count == 0) return;

    const int64_t step = ceil_div(count, ceil_div(count, std::max(kLeastRows, kPieceFloats / classes)));
    const Scratch<float> logits(step * classes);
    const Scratch<Normaliser> normalisers(rows);
    for (int64_t first = 0; first < count; first += step) {
      const int64_t height = std::min(step, count - first);
      projection.project(first, height, bias ? bias->data : nullptr, logits.data());
      threads.parallel_for(height, 2 * classes, [&](int64_t begin, int64_t end) {
        for (int64_t i = begin; i < end; ++i) {
          const int64_t row = projection.counted()[first + i];
          normalisers[row] = rule.normalise(&logits[i * classes], classes);
          losses[row] = rule.loss(&logits[i * classes], classes, labels.data[row], normalisers[row]);
        }
      });
      if (differentiates) {
        projection.backpropagate(first, height, {logits.data(), {classes}}, scales ? scales->data : nullptr,
                                 normalisers.data(), gradients);
      }
    }
  }
};

const Operator<ProjectedCrossEntropy> projected_cross_entropy("ProjectedCrossEntropy");
const Operator<ProjectedCrossEntropyGradient> projected_cross_entropy_gradient("ProjectedCrossEntropyGradient");

}  // namespace
}  // namespace ort_strategy

// Cross-entropy, one row of logits at a time.
#pragma once

#include <cstdint>

#include "cpu/operator.h"

namespace ort_strategy {

// log softmax(x) = (x - peak) - log_sum. Adding the two up first would cost large logits their precision.
struct Normaliser {
  float peak, log_sum;
};

class CrossEntropyRule {
 public:
  explicit CrossEntropyRule(const Attributes& attributes)
      : ignore_index_(attributes.get<int64_t>("ignore_index", -100)),
        smoothing_(attributes.get<float>("label_smoothing", 0.0f)) {}

  // False for a row that is ignored. A label that is no class throws.
  bool counts(int64_t label, int64_t classes) const {
    if (label == ignore_index_) return false;
    checked_index(label, classes);
    return true;
  }

  static Normaliser normalise(const float* logits, int64_t classes);
  float loss(const float* logits, int64_t classes, int64_t label, Normaliser normaliser) const;

  // Writes `scale` times the derivative of the loss by the `count` logits from `first` on.
  void gradient(const float* logits, int64_t classes, int64_t label, Normaliser normaliser, float scale, int64_t first,
                int64_t count, float* result) const;

 private:
  int64_t ignore_index_;
  float smoothing_;
};

}  // namespace ort_strategy

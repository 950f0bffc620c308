// What convolution and pooling share. Their tensors are channels-last: [batch, one to three spatial sizes, channels].
#pragma once

#include <array>

#include "cpu/operator.h"
#include "cpu/simd.h"

namespace ort_strategy {

// One number for each of depth, height and width. Tensors with fewer dimensions lack the first ones.
using Spatial = std::array<int64_t, 3>;

inline int64_t volume(const Spatial& sizes) { return sizes[0] * sizes[1] * sizes[2]; }

inline Spatial spatial(const int64_t* values, int64_t count, int64_t least, int64_t missing) {
  require(count <= 3, "an image has at most three spatial dimensions");
  Spatial result{missing, missing, missing};
  std::copy_n(values, count, result.end() - count);
  for (int64_t i = 0; i < count; ++i)
    require(least <= values[i] && values[i] <= INT32_MAX, "a size, stride, padding or dilation is out of range");
  return result;
}

inline Spatial spatial(const Attributes& attributes, const char* name, int64_t least) {
  const auto values = attributes.get<Shape>(name, {});
  return spatial(values.data(), std::ssize(values), least, least);
}

// The place of the `index`th point of a grid, counted along its last axis first.
inline Spatial point_of(int64_t index, const Spatial& sizes) {
  return {index / sizes[2] / sizes[1], index / sizes[2] % sizes[1], index % sizes[2]};
}

inline Shape shape_in(const Tensor<int64_t>& sizes) { return {sizes.data, sizes.data + sizes.count()}; }

// Calls `visit(channel, lanes)` for each vector of channels. Only the last call's `lanes` is not a constant.
[[gnu::always_inline, gnu::flatten]] inline void for_each_vector(int64_t channels, const auto& visit) {
  int64_t channel = 0;
  for (; channel + kLanes <= channels; channel += kLanes) visit(channel, kLanes);
  if (channel < channels) visit(channel, channels - channel);
}

inline Floats load_lanes(const float* source, int64_t lanes) {
  return lanes == kLanes ? load(source) : load_partial(source, lanes);
}

inline void store_lanes(float* target, Floats value, int64_t lanes) {
  lanes == kLanes ? store(target, value) : store_partial(target, value, lanes);
}

struct Images {
  int64_t batch, channels;
  Spatial size;

  explicit Images(const Shape& shape) {
    require(shape.size() >= 3, "an image needs a batch, a spatial dimension and channels");
    element_count(shape);  // Throws if a size is negative or the product overflows.
    batch = shape.front();
    channels = shape.back();
    size = spatial(&shape[1], std::ssize(shape) - 2, 0, 1);
  }

  int64_t pixels() const { return batch * volume(size); }
  int64_t count() const { return pixels() * channels; }
};

// How a window moves over an image.
struct Sliding {
  Spatial stride, padding, dilation;

  explicit Sliding(const Attributes& attributes)
      : stride(spatial(attributes, "stride", 1)),
        padding(spatial(attributes, "padding", 0)),
        dilation(spatial(attributes, "dilation", 1)) {}
};

}  // namespace ort_strategy

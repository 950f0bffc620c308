// Max and average pooling of channels-last images. Without a `kernel`, the windows are those of adaptive pooling.
#include <limits>

#include "cpu/conv/images.h"

namespace ort_strategy {
namespace {

struct Pooling {
  Sliding sliding;
  bool adaptive, counts_padding;
  Spatial kernel;
  int64_t divisor;  // Of an average, in place of the size of its window. 0 for none.

  explicit Pooling(const Attributes& attributes)
      : sliding(attributes),
        adaptive(attributes.get<Shape>("kernel", {}).empty()),
        counts_padding(attributes.get<int64_t>("counts_padding", 0)),
        kernel(spatial(attributes, "kernel", 1)),
        divisor(attributes.get<int64_t>("divisor", 0)) {}
};

Images checked_pooled(const Shape& image, const Shape& pooled) {
  const Images before(image), after(pooled);
  require(image.size() == pooled.size() && before.batch == after.batch && before.channels == after.channels,
          "pooling keeps the rank, the batch and the channels");
  require(element_count({before.size[0], before.size[1], before.size[2]}) <= INT32_MAX,
          "an image is too large to pool");
  return after;
}

// The pixels of an image that one pooled pixel covers.
struct Window {
  Spatial begin, end, step, size;
  float divisor;

  Window(const Pooling& pooling, const Spatial& image, const Spatial& pooled, const Spatial& at)
      : step(pooling.sliding.dilation), size(image) {
    int64_t count = 1;
    for (int axis = 0; axis < 3; ++axis) {
      int64_t &first = begin[axis], &last = end[axis];
      const int64_t padding = pooling.sliding.padding[axis];
      if (pooling.adaptive) {
        first = at[axis] * size[axis] / pooled[axis];
        last = ceil_div((at[axis] + 1) * size[axis], pooled[axis]);
      } else {
        first = at[axis] * pooling.sliding.stride[axis] - padding;
        last = std::min(first + (pooling.kernel[axis] - 1) * step[axis] + 1, size[axis] + padding);
      }
      const int64_t padded = last - first;
      if (first < 0) first += round_up(-first, step[axis]);
      last = std::min(last, size[axis]);
      count *= pooling.counts_padding ? padded : last - first;
    }
    divisor = pooling.divisor ? pooling.divisor : count;
  }

  int32_t first() const { return (begin[0] * size[1] + begin[1]) * size[2] + begin[2]; }

  template <class Visit>
  void for_each(const Visit& visit) const {
    for (int64_t z = begin[0]; z < end[0]; z += step[0])
      for (int64_t y = begin[1]; y < end[1]; y += step[1])
        for (int64_t x = begin[2]; x < end[2]; x += step[2]) visit((z * size[1] + y) * size[2] + x);
  }
};

// Calls `pool(window, from, to, lanes)` for each vector of the result, with the offsets of its channels in the first
// pixel of its image and in the result.
template <class Pool>
void for_each_pooled(Threads threads, const Pooling& pooling, const Images& x, const Images& y, const Pool& pool) {
  if (y.count() == 0) return;
  const int64_t lines = y.batch * y.size[0] * y.size[1];
  threads.parallel_for(lines, (x.count() + y.count()) / lines, [&](int64_t begin, int64_t end) {
    for (int64_t line = begin; line < end; ++line) {
      const auto [image, z, row] = point_of(line, {y.batch, y.size[0], y.size[1]});
      for (int64_t column = 0; column < y.size[2]; ++column) {
        const Window window(pooling, x.size, y.size, {z, row, column});
        const int64_t from = image * volume(x.size) * x.channels, to = (line * y.size[2] + column) * y.channels;
        for_each_vector(y.channels,
                        [&](int64_t channel, int64_t lanes) { pool(window, from + channel, to + channel, lanes); });
      }
    }
  });
}

// Calls `spread(pixel, gradients, image, count)` for each pooled pixel, with the offset of `count` of its channels and
// their place in the first pixel of the zeroed result. Windows overlap, so tasks split only the batch and the channels.
template <class Spread>
void spread_gradient(Threads threads, const Images& x, const Images& y, float* result, const Spread& spread) {
  if (x.count() == 0) return;
  const int64_t width = round_up(ceil_div(x.channels, ceil_div(threads.count(), x.batch)), 16);
  const int64_t parts = ceil_div(x.channels, width), pixels = volume(x.size);
  threads.parallel_for(x.batch * parts, pixels * width, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t image = task / parts, channel = task % parts * width, count = std::min(width, x.channels - channel);
      float* const target = result + image * pixels * x.channels + channel;
      if (parts == 1) std::fill_n(target, pixels * count, 0.0f);
      for (int64_t pixel = 0; parts > 1 && pixel < pixels; ++pixel)
        std::fill_n(target + pixel * x.channels, count, 0.0f);
      for (int64_t pixel = 0; pixel < volume(y.size); ++pixel)
        spread(pixel, (image * volume(y.size) + pixel) * y.channels + channel, target, count);
    }
  });
}

// As in torch, an index counts the pixels of one image, and names the first maximum or the last NaN.
struct MaxPool : Pooling {
  using Pooling::Pooling;

  void operator()(Threads threads, Tensor<int64_t> pooled_shape, Tensor<float> x, Output<float> maxima,
                  Output<int64_t> indices) const {
    const Shape shape = shape_in(pooled_shape);
    const Images images(x.shape), pooled = checked_pooled(x.shape, shape);
    float* const values = maxima.allocate(shape);
    int64_t* const places = indices.allocate(shape);
    for_each_pooled(threads, *this, images, pooled, [&](const Window& window, int64_t from, int64_t to, int64_t lanes) {
      Floats best = splat(-std::numeric_limits<float>::infinity());
      Ints place = Ints{} + window.first();
      window.for_each([&](int64_t pixel) {
        const Floats value = load_lanes(x.data + from + pixel * images.channels, lanes);
        const Ints wins = (value > best) | (value != value);
        best = wins ? value : best;
        place = wins ? Ints{} + static_cast<int32_t>(pixel) : place;
      });
      store_lanes(values + to, best, lanes);
      const auto wide = __builtin_convertvector(place, Vector<int64_t>);
      std::memcpy(places + to, &wide, lanes * sizeof *places);
    });
  }
};

struct MaxPoolGrad {
  void operator()(Threads threads, Tensor<int64_t> image_shape, Tensor<float> gradient, Tensor<int64_t> indices,
                  Output<float> result) const {
    const Shape shape = shape_in(image_shape);
    const Images images(shape), pooled = checked_pooled(shape, gradient.shape);
    require(indices.shape == gradient.shape, "MaxPoolGrad needs an index for each gradient");
    const int64_t pixels = volume(images.size), channels = images.channels;
    spread_gradient(threads, images, pooled, result.allocate(shape),
                    [&](int64_t, int64_t at, float* image, int64_t count) {
                      for (int64_t i = 0; i < count; ++i)
                        image[checked_index(indices.data[at + i], pixels) * channels + i] += gradient.data[at + i];
                    });
  }
};

struct AveragePool : Pooling {
  using Pooling::Pooling;

  void operator()(Threads threads, Tensor<int64_t> pooled_shape, Tensor<float> x, Output<float> result) const {
    const Shape shape = shape_in(pooled_shape);
    const Images images(x.shape), pooled = checked_pooled(x.shape, shape);
    float* const averages = result.allocate(shape);
    for_each_pooled(threads, *this, images, pooled, [&](const Window& window, int64_t from, int64_t to, int64_t lanes) {
      Floats sum{};
      window.for_each([&](int64_t pixel) { sum += load_lanes(x.data + from + pixel * images.channels, lanes); });
      store_lanes(averages + to, sum / window.divisor, lanes);
    });
  }
};

struct AveragePoolGrad : Pooling {
  using Pooling::Pooling;

  void operator()(Threads threads, Tensor<int64_t> image_shape, Tensor<float> gradient, Output<float> result) const {
    const Shape shape = shape_in(image_shape);
    const Images images(shape), pooled = checked_pooled(shape, gradient.shape);
    const auto spread = [&](int64_t pooled_pixel, int64_t at, float* image, int64_t count) {
      const Window window(*this, images.size, pooled.size, point_of(pooled_pixel, pooled.size));
      for_each_vector(count, [&](int64_t channel, int64_t lanes) {
        const Floats part = load_lanes(gradient.data + at + channel, lanes) / window.divisor;
        window.for_each([&](int64_t pixel) {
          float* const sum = image + pixel * images.channels + channel;
          store_lanes(sum, load_lanes(sum, lanes) + part, lanes);
        });
      });
    };
    spread_gradient(threads, images, pooled, result.allocate(shape), spread);
  }
};

const Operator<MaxPool> max_pool("MaxPool");
const Operator<MaxPoolGrad> max_pool_grad("MaxPoolGrad");
const Operator<AveragePool> average_pool("AveragePool");
const Operator<AveragePoolGrad> average_pool_grad("AveragePoolGrad");

}  // namespace
}  // namespace ort_strategy

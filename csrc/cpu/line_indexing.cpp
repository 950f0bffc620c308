// Reading and writing single elements at positions along an axis.
#include "cpu/lines.h"

namespace ort_strategy {
namespace {

struct Positions {
  bool may_be_negative;

  explicit Positions(const Attributes& attributes) : may_be_negative(attributes.get<int64_t>("may_be_negative", 0)) {}

  int64_t checked(int64_t index, int64_t length) const {
    return checked_index(index < 0 && may_be_negative ? index + length : index, length);
  }
};

void require_lines(const Extent& x, const Extent& index) {
  require(x.rank() == 3 && index.rank() == 3 && x.size(0) >= index.size(0) && x.size(2) == index.size(2),
          "each line of positions needs a line of the input");
}

struct GatherAlong : Positions {
  using Positions::Positions;

  void operator()(Threads threads, Strided<float> x, Strided<int64_t> index, Tensor<int64_t> sizes,
                  Output<float> output) const {
    require_lines(x, index);
    const int64_t length = x.size(1), count = index.size(1), inner = x.size(2);
    float* const y = allocate_as(output, sizes, index.count());
    const Planes sources(x);
    const Planes indices(index);
    for_each_lines(threads, index, [=, this](int64_t outer, int64_t begin, int64_t end) {
      const Plane source = sources[outer];
      const Plane positions = indices[outer];
      float* const result = y + outer * count * inner;
      for_each_element(count, begin, end, [=, this](int64_t along, int64_t across) {
        result[along * inner + across] = source(checked(positions(along, across), length), across);
      });
    });
  }
};

// One thread writes each line, in order. So no update is lost, and of two at one position the later wins.
struct ScatterAlong : Positions {
  bool adds;

  explicit ScatterAlong(const Attributes& attributes)
      : Positions(attributes), adds(attributes.get<int64_t>("adds", 0)) {}

  void operator()(Threads threads, Strided<float> x, Strided<int64_t> index, Strided<float> values,
                  Tensor<int64_t> sizes, Output<float> output) const {
    require_lines(x, index);
    require(values.shape == index.shape, "ScatterAlong needs a value for each position");
    const int64_t length = x.size(1), count = index.size(1), inner = x.size(2);
    float* const y = allocate_as(output, sizes, x.count());
    const Planes sources(x), all_updates(values);
    const Planes indices(index);
    for_each_lines(threads, x, [&](int64_t outer, int64_t begin, int64_t end) {
      const Plane source = sources[outer];
      float* const result = y + outer * length * inner;
      if (inner == 1 && source.along_stride == 0) {
        std::fill_n(result, length, length ? *source.data : 0.0f);
      } else {
        for_each_element(length, begin, end, [=](int64_t along, int64_t across) {
          result[along * inner + across] = source(along, across);
        });
      }
      if (outer >= index.size(0)) return;
      const Plane updates = all_updates[outer];
      const Plane positions = indices[outer];
      for_each_element(count, begin, end, [=, this](int64_t along, int64_t across) {
        float& target = result[checked(positions(along, across), length) * inner + across];
        target = adds ? target + updates(along, across) : updates(along, across);
      });
    });
  }
};

const Operator<GatherAlong> gather_along("GatherAlong");
const Operator<ScatterAlong> scatter_along("ScatterAlong");

}  // namespace
}  // namespace ort_strategy

// Convolutions of channels-last images in one to three dimensions, as gathered products. The input's gradient is the
// transposed convolution, and the reverse.
#include "cpu/conv/convolution_plan.h"
#include "cpu/conv/paired_tensor.h"
#include "cpu/conv/winograd.h"
#include "cpu/gemm/gathered_product.h"

namespace ort_strategy {
namespace {

constexpr int64_t kPixelsAtOnce = 16 * kTileRows;  // Their sums and a block of the filters stay in cache together.

// How a sum over source channels and taps is cut up.
struct Summation {
  int64_t block;
  bool chained;  // Each block goes on from the last, rather than start from zero.
};

// The order of torch's x86 kernels. A result that differs in its last bit can flip a ReLU or a maximum, which moves
// gradients by far more than rounding does.
Summation summation(const ConvolutionPlan& plan, const Phase& phase) {
  constexpr int64_t kFitsInCache = 4608 / kTileColumns;
  if (kLanes == 16 && phase.taps > 1 && !plan.depthwise) return {kLanes * phase.taps, false};
  if (kLanes < 16 && plan.taps == 1 && !plan.transposed) return {128, false};
  return {kFitsInCache, true};
}

// `product` covers the whole depth of a phase.
void multiply_in_blocks(const ConvolutionPlan& plan, const Phase& phase, GatheredProduct product) {
  const auto [block, chained] = summation(plan, phase);
  product.chained = !plan.transposed && (chained || plan.taps == 1);
  for (int64_t left = product.size.depth;; left -= block) {
    product.size.depth = std::min(block, left);
    multiply(product);
    if (left <= block) return;
    product.steps += block;
    product.panel += block * round_up(product.size.columns, kLanes);
    product.accumulates = true;
    product.chained = chained;
  }
}

void write_bfloat16(const float* sums, int64_t count, void* image, int64_t offset) {
  for_each_vector(count, [&](int64_t column, int64_t lanes) {
    const Halves halves = narrow(load(sums + column));
    std::memcpy(static_cast<uint16_t*>(image) + offset + column, &halves, lanes * sizeof(uint16_t));
  });
}

struct Convolution {
  Sliding sliding;
  bool transposed;
  bool is_gradient;  // No activation follows it, so it may round in any order.

  explicit Convolution(const Attributes& attributes)
      : sliding(attributes),
        transposed(attributes.get<int64_t>("transposed", 0)),
        is_gradient(attributes.get<int64_t>("gradient", 0)) {}

  void operator()(Threads threads, Tensor<int64_t> result_shape, Tensor<float> x, Tensor<float> filters,
                  std::optional<Tensor<float>> bias, Output<float> result) const {
    convolve(threads, shape_in(result_shape), x, filters, bias, result);
  }

  // A result of uint16_t is bfloat16. Each element of `x` and of `filters` then holds two source channels.
  template <class T>
  void convolve(Threads threads, const Shape& shape, const Tensor<float>& x, const Tensor<float>& filters,
                const std::optional<Tensor<float>>& bias, Output<T> result) const {
    constexpr bool pairs = std::is_same_v<T, uint16_t>;
    const ConvolutionPlan plan(sliding, x.shape, filters.shape, shape, transposed);
    require(!pairs || !plan.depthwise, "a depthwise convolution has no pairs of channels");
    require(!bias || bias->count() == plan.target.channels, "a convolution needs one bias for each channel");
    T* const y = result.allocate(shape);
    if (plan.target.count() == 0) return;
    threads = threads.for_work(plan.work());
    const Scratch<float> packed(plan.packed_count());
    plan.pack(threads, filters.data, packed.data());
    if constexpr (!pairs) {
      if (is_gradient && transposed && !bias && winograd::suits(plan))
        return winograd::input_gradient(threads, plan, x.data, packed.data(), y);
    }

    // Tasks split the pixels, and the channels too where pixels are few.
    const int64_t phases = std::ssize(plan.phases), panels = std::ssize(plan.panels), most = plan.phases[0].pixels;
    const int64_t wanted = ceil_div(wanted_tasks(threads), phases);
    const int64_t bands = std::max(ceil_div(most, plan.pixels_per_band()), std::min(wanted, most / kPixelsAtOnce));
    const int64_t parts = std::min(panels, ceil_div(wanted, bands));
    threads.for_each(bands * phases * parts, [&](int64_t task) {
      const auto [band_index, phase_index, part] = point_of(task, {bands, phases, parts});
      const Phase& phase = plan.phases[phase_index];
      const auto [begin, end] = share(phase.pixels, bands, band_index, kTileRows);
      if (begin >= end) return;
      const Band band(plan, x.data, phase, begin, end - begin);
      const Scratch<int64_t> targets(end - begin);
      phase.targets.offsets(begin, end - begin, targets.data());
      // Sums are narrowed only once they are complete.
      const Scratch<float> sums(pairs * kPixelsAtOnce * kTileColumns);
      const EvenOffsets sum_rows(pairs * kPixelsAtOnce, kTileColumns);
      for (int64_t first = 0; first < end - begin; first += kPixelsAtOnce) {
        const int64_t count = std::min(kPixelsAtOnce, end - begin - first);
        for (const Panel& panel : plan.share_of_panels(parts, part)) {
          multiply_in_blocks(plan, phase,
                             {.size = {count, panel.columns, phase.taps * plan.depth},
                              .image = band.data() + panel.source_channel,
                              .rows = band.pixels() + first,
                              .steps = plan.steps.data() + phase.first_row,
                              .panel = packed.data() + panel.start + phase.first_row * panel.width,
                              .result = pairs ? sums.data() : reinterpret_cast<float*>(y) + panel.target_channel,
                              .result_rows = pairs ? sum_rows.data() : &targets[first],
                              .depthwise = plan.depthwise,
                              .bias = bias ? bias->data + panel.target_channel : nullptr,
                              .pairs = pairs});
          for (int64_t i = 0; pairs && i < count; ++i)
            write_bfloat16(&sums[i * kTileColumns], panel.columns, y, targets[first + i] + panel.target_channel);
        }
      }
    });
  }
};

struct ConvolutionFilterGrad {
  Sliding sliding;

  explicit ConvolutionFilterGrad(const Attributes& attributes) : sliding(attributes) {}

  void operator()(Threads threads, Tensor<int64_t> filters_shape, Tensor<float> x, Tensor<float> gradient,
                  Output<float> result) const {
    correlate(threads, shape_in(filters_shape), x, gradient, result, false);
  }

  // With `pairs`, each element of `x` and of `gradient` holds two images.
  void correlate(Threads threads, const Shape& shape, const Tensor<float>& x, const Tensor<float>& gradient,
                 Output<float> result, bool pairs) const {
    const ConvolutionPlan plan(sliding, x.shape, shape, gradient.shape, false);
    require(!pairs || !plan.depthwise, "a depthwise convolution takes no pairs");
    float* const filters = result.allocate(shape);
    const int64_t pixels = plan.target.pixels();
    if (pixels == 0) return std::fill(filters, filters + element_count(shape), 0.0f);
    threads = threads.for_work(plan.work());
    if (!pairs && winograd::suits(plan)) {
      const Scratch<float> packed(plan.packed_count());
      winograd::filter_gradient(threads, plan, x.data, gradient.data, packed.data());
      return plan.unpack(threads, packed.data(), 1, filters);
    }

    // Tasks split the pixels, each with sums of its own, and the filters too where those sums would be large.
    const int64_t copies = copies_of_sums(pixels, plan.packed_count());
    const int64_t parts = ceil_div(wanted_tasks(threads), copies);
    const Scratch<float> sums(copies * plan.packed_count());
    threads.for_each(copies * parts, [&](int64_t task) {
      const auto [begin, end] = share(pixels, copies, task / parts);
      const auto rows = share(std::ssize(plan.panels) * plan.rows(), parts, task % parts, kTileRows);
      const int64_t bands = ceil_div(end - begin, plan.pixels_per_band());
      for (int64_t index = 0; index < bands && rows.first < rows.second; ++index) {
        const auto [first, last] = share(end - begin, bands, index);
        const Band band(plan, x.data, plan.phases[0], begin + first, last - first);
        const Matrix gradients = Matrix{gradient.data, {plan.target.channels}}.from(begin + first, 0);
        add_band(plan, band, gradients, last - first, rows, &sums[task / parts * plan.packed_count()], index > 0,
                 pairs);
      }
    });
    plan.unpack(threads, sums.data(), copies, filters);
  }

  // `rows` is a range of the packed rows, counted through all panels.
  static void add_band(const ConvolutionPlan& plan, const Band& band, Matrix gradients, int64_t pixels,
                       std::pair<int64_t, int64_t> rows, float* sums, bool started, bool pairs) {
    constexpr int64_t kMostPixels = 192;
    PackedMatrix packed(kMostPixels, kTileColumns);
    const int64_t blocks = ceil_div(pixels, kMostPixels);
    for (int64_t block = 0; block < blocks; ++block) {
      const auto [begin, end] = share(pixels, blocks, block);
      for (int64_t at = rows.first, count; at < rows.second; at += count) {
        const Panel& panel = plan.panels[at / plan.rows()];
        const int64_t row = at % plan.rows();
        count = std::min(plan.rows() - row, rows.second - at);
        packed.pack(gradients.from(begin, panel.target_channel), end - begin, panel.columns);
        const EvenOffsets sum_rows(count, panel.width);
        multiply({{count, panel.width, end - begin},
                  band.data() + panel.source_channel,
                  &plan.steps[row],
                  band.pixels() + begin,
                  packed.panel(0),
                  sums + panel.start + row * panel.width,
                  sum_rows.data(),
                  started || block > 0,
                  plan.depthwise,
                  nullptr,
                  false,
                  pairs});
      }
    }
  }
};

// The same two in bfloat16, whether the operands are stored so or in float32. A group's source channels must be even.
struct HalfConvolution : Convolution {
  using Convolution::Convolution;

  void operator()(Threads threads, Tensor<int64_t> result_shape, Tensor<void> x, Tensor<void> filters,
                  std::optional<Tensor<float>> bias, Output<uint16_t> result) const {
    require(x.rank() > 2 && filters.rank() > 2, "a convolution's tensors have too few dimensions");
    const PairedTensor images(threads, x, x.rank() - 1), paired_filters(threads, filters, transposed ? 0 : 1);
    convolve(threads, shape_in(result_shape), images.tensor(), paired_filters.tensor(), bias, result);
  }
};

struct HalfConvolutionFilterGrad : ConvolutionFilterGrad {
  using ConvolutionFilterGrad::ConvolutionFilterGrad;

  void operator()(Threads threads, Tensor<int64_t> filters_shape, Tensor<void> x, Tensor<void> gradient,
                  Output<float> result) const {
    require(x.rank() > 2 && gradient.rank() > 2 && x.size(0) == gradient.size(0),
            "a convolution's images do not match");
    const PairedTensor images(threads, x, 0), gradients(threads, gradient, 0);
    correlate(threads, shape_in(filters_shape), images.tensor(), gradients.tensor(), result, true);
  }
};

const Operator<HalfConvolution> half_convolution("HalfConvolution");
const Operator<HalfConvolutionFilterGrad> half_convolution_filter_grad("HalfConvolutionFilterGrad");
const Operator<Convolution> convolution("Convolution");
const Operator<ConvolutionFilterGrad> convolution_filter_grad("ConvolutionFilterGrad");

}  // namespace
}  // namespace ort_strategy

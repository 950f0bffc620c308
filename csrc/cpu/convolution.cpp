// Convolutions of channels-last images in one to three dimensions, as gathered products. The input's gradient is the
// transposed convolution, and the reverse.
#include "convolution_plan.h"
#include "gathered_product.h"

namespace ort_strategy {
namespace {

constexpr int64_t kTasksPerThread = 4;
constexpr int64_t kPixelsAtOnce = 16 * kTileRows;  // Their sums and a block of the filters stay in cache together.

int64_t wanted_tasks(Threads threads) { return threads.count() == 1 ? 1 : threads.count() * kTasksPerThread; }

// The `index`th of `parts` nearly equal ranges that cover `total`, cut at multiples of `unit`.
std::pair<int64_t, int64_t> share(int64_t total, int64_t parts, int64_t index, int64_t unit = 1) {
  const int64_t units = ceil_div(total, unit);
  return {units * index / parts * unit, std::min(total, units * (index + 1) / parts * unit)};
}

// Sums in the order of torch's x86 kernels. A result that differs in its last bit can flip a ReLU or a maximum, which
// moves gradients by far more than rounding does.
void convolve(const ConvolutionPlan& plan, const Phase& phase, const Band& band, int64_t first, int64_t count,
              const Panel& panel, const float* packed, Result result) {
  const bool chained = kLanes < 16 || plan.taps == 1 || plan.depthwise;
  const int64_t depth = phase.taps * plan.depth, block = chained || phase.taps < 2 ? 288 : kLanes * phase.taps;
  for (int64_t done = 0; done < depth || done == 0; done += block) {
    const int64_t row = phase.first_row + done;
    multiply({{count, panel.columns, std::min(block, depth - done)}, band.data() + panel.source_channel,
              band.pixels() + first, plan.steps.data() + row, packed + panel.start + row * panel.width,
              result.from(first, panel.target_channel).accumulating(done > 0), plan.depthwise, chained});
  }
}

struct Convolution {
  Sliding sliding;
  bool transposed;

  explicit Convolution(const Attributes& attributes)
      : sliding(attributes), transposed(attributes.get<int64_t>("transposed", 0)) {}

  void operator()(Threads threads, Tensor<int64_t> result_shape, Tensor<float> x, Tensor<float> filters,
                  std::optional<Tensor<float>> bias, Output<float> result) const {
    const Shape shape = shape_in(result_shape);
    const ConvolutionPlan plan(sliding, x.shape, filters.shape, shape, transposed);
    require(!bias || bias->count() == plan.target.channels, "a convolution needs one bias for each channel");
    float* const y = result.allocate(shape);
    if (plan.target.count() == 0) return;
    threads = threads.for_work(plan.work());
    const Scratch<float> packed(plan.packed_count());
    plan.pack(threads, filters.data, packed.data());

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
      const Result rows{y, {1, targets.data()}, bias ? bias->data : nullptr};
      const auto [first_panel, last_panel] = share(panels, parts, part);
      for (int64_t first = 0; first < end - begin; first += kPixelsAtOnce) {
        const int64_t count = std::min(kPixelsAtOnce, end - begin - first);
        for (int64_t panel = first_panel; panel < last_panel; ++panel)
          convolve(plan, phase, band, first, count, plan.panels[panel], packed.data(), rows);
      }
    });
  }
};

struct ConvolutionFilterGrad {
  Sliding sliding;

  explicit ConvolutionFilterGrad(const Attributes& attributes) : sliding(attributes) {}

  void operator()(Threads threads, Tensor<int64_t> filters_shape, Tensor<float> x, Tensor<float> gradient,
                  Output<float> result) const {
    const Shape shape = shape_in(filters_shape);
    const ConvolutionPlan plan(sliding, x.shape, shape, gradient.shape, false);
    float* const filters = result.allocate(shape);
    const int64_t pixels = plan.target.pixels();
    if (pixels == 0) return std::fill(filters, filters + element_count(shape), 0.0f);
    threads = threads.for_work(plan.work());

    // Tasks split the pixels, each with sums of its own, and the filters too where those sums would be large.
    constexpr int64_t kFewestPixels = 512, kMostSums = 1 << 20;
    const int64_t affordable = std::min(pixels / kFewestPixels, kMostSums / plan.packed_count());
    const int64_t copies = std::clamp<int64_t>(affordable, 1, wanted_tasks(threads));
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
        add_band(plan, band, gradients, last - first, rows, &sums[task / parts * plan.packed_count()], index > 0);
      }
    });
    plan.unpack(threads, sums.data(), copies, filters);
  }

  // `rows` is a range of the packed rows, counted through all panels.
  static void add_band(const ConvolutionPlan& plan, const Band& band, Matrix gradients, int64_t pixels,
                       std::pair<int64_t, int64_t> rows, float* sums, bool started) {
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
        const Result result{sums + panel.start + row * panel.width, {panel.width}};
        multiply({{count, panel.width, end - begin}, band.data() + panel.source_channel, &plan.steps[row],
                  band.pixels() + begin, packed.panel(0), result.accumulating(started || block > 0), plan.depthwise,
                  false});
      }
    }
  }
};

const Operator<Convolution> convolution("Convolution");
const Operator<ConvolutionFilterGrad> convolution_filter_grad("ConvolutionFilterGrad");

}  // namespace
}  // namespace ort_strategy

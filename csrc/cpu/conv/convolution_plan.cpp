#include "cpu/conv/convolution_plan.h"

namespace ort_strategy {
namespace {

Spatial strides_of(const Spatial& size, int64_t channels) {
  return {size[1] * size[2] * channels, size[2] * channels, channels};
}

}  // namespace

void Lattice::offsets(int64_t first, int64_t count, int64_t* result) const {
  while (count > 0) {
    const Spatial at = point_of(first % volume(size), size);
    const int64_t line = origin + first / volume(size) * image_step + at[0] * steps[0] + at[1] * steps[1];
    const int64_t length = std::min(count, size[2] - at[2]);
    for (int64_t x = at[2]; x < at[2] + length; ++x) *result++ = line + x * steps[2];
    first += length;
    count -= length;
  }
}

ConvolutionPlan::ConvolutionPlan(const Sliding& settings, const Shape& source_shape, const Shape& filters,
                                 const Shape& target_shape, bool is_transposed)
    : sliding(settings), source(source_shape), target(target_shape), transposed(is_transposed) {
  require(filters.size() == source_shape.size() && filters.size() == target_shape.size(),
          "a convolution's tensors differ in rank");
  require(source.batch == target.batch, "a convolution's tensors differ in batch size");
  window = spatial(&filters[2], std::ssize(filters) - 2, 1, 1);
  const int64_t inputs = (transposed ? target : source).channels, outputs = (transposed ? source : target).channels;
  require(element_count(filters) > 0, "a convolution's filters are empty");
  int64_t groups = inputs / filters[1];
  require(groups > 0 && inputs % filters[1] == 0 && outputs == filters[0] && outputs % groups == 0,
          "a convolution's filters do not fit its channels");
  taps = volume(window);
  depth = source.channels / groups;
  depthwise = groups == inputs && groups == outputs;
  if (depthwise) groups = 1;
  columns_ = target.channels / groups;

  Spatial phase_counts{1, 1, 1};
  for (int axis = 0; axis < 3; ++axis) {
    const int64_t stride = sliding.stride[axis], padding = sliding.padding[axis], last = target.size[axis] - 1;
    const int64_t span = (window[axis] - 1) * sliding.dilation[axis];
    margin[axis] = transposed ? std::max<int64_t>(span - padding, 0) / stride : padding;
    const int64_t furthest = transposed ? (last + padding) / stride : last * stride + span - padding;
    padded[axis] = margin[axis] + std::max(source.size[axis], furthest + 1);
    if (transposed) phase_counts[axis] = std::min(stride, target.size[axis]);
  }
  element_count({source.batch + 1, padded[0], padded[1], padded[2], source.channels, INT16_MAX});  // Offsets must fit.

  rows_.resize(depth * taps, -1);
  for (int64_t phase = 0; phase < volume(phase_counts); ++phase) add_phase(point_of(phase, phase_counts));
  for (int64_t group = 0; group < groups; ++group) {
    for (int64_t column = 0; column < columns_; column += kTileColumns) {
      const int64_t count = std::min<int64_t>(kTileColumns, columns_ - column);
      panels.push_back({depthwise ? column : group * depth, group * columns_ + column, count, packed_count(),
                        round_up(count, kLanes)});
    }
  }
}

void ConvolutionPlan::add_phase(const Spatial& first) {
  const Spatial from = strides_of(padded, source.channels), to = strides_of(target.size, target.channels);
  Phase phase{{{}, {}, 0, from[0] * padded[0]}, {{}, {}, 0, to[0] * target.size[0]}, 0, 0, rows()};
  for (int axis = 0; axis < 3; ++axis) {
    const int64_t gap = transposed ? sliding.stride[axis] : 1;
    phase.sources.size[axis] = phase.targets.size[axis] = ceil_div(target.size[axis] - first[axis], gap);
    phase.sources.steps[axis] = from[axis] * (transposed ? 1 : std::min(sliding.stride[axis], padded[axis]));
    phase.targets.steps[axis] = to[axis] * std::min(gap, target.size[axis]);
    phase.targets.origin += to[axis] * first[axis];
  }
  phase.pixels = target.batch * volume(phase.targets.size);

  std::vector<std::pair<int64_t, int64_t>> used;  // Each tap that meets a source pixel, and the offset of that pixel.
  for (int64_t tap = 0; tap < taps; ++tap) {
    const Spatial at = point_of(tap, window);
    int64_t offset = 0;
    bool meets = true;
    for (int axis = 0; axis < 3; ++axis) {
      const int64_t along = at[axis] * sliding.dilation[axis], back = first[axis] + sliding.padding[axis] - along;
      const int64_t stride = sliding.stride[axis], nearest = transposed ? back / stride : -back;
      const int64_t furthest = nearest + (phase.sources.size[axis] - 1) * (transposed ? 1 : stride);
      meets &= (!transposed || back % stride == 0) && furthest >= 0 && nearest < source.size[axis];
      offset += from[axis] * (nearest + margin[axis]);
    }
    if (!meets) continue;
    used.emplace_back(tap, offset);
    reach = std::max(reach, offset + source.channels);
  }
  phase.taps = std::ssize(used);
  for (int64_t block = 0; block < depth; block += kLanes) {
    for (const auto& [tap, offset] : used) {
      for (int64_t channel = block; channel < std::min(block + kLanes, depth); ++channel) {
        rows_[channel * taps + tap] = rows();
        steps.push_back(offset + channel);
      }
    }
  }
  phases.push_back(phase);
}

std::span<const Panel> ConvolutionPlan::share_of_panels(int64_t parts, int64_t index) const {
  const auto [begin, end] = share(std::ssize(panels), parts, index);
  return std::span(panels).subspan(begin, end - begin);
}

int64_t ConvolutionPlan::work() const {
  const int64_t multiply_adds = target.pixels() * packed_count() / std::max<int64_t>(std::ssize(phases), 1);
  return multiply_adds / 16 + target.count();
}

int64_t ConvolutionPlan::pixels_per_band() const {
  constexpr int64_t kFewest = 32 * kTileRows;
  // Neighbouring bands overlap by the reach of a pixel.
  const int64_t per_pixel = volume(padded) * source.channels / std::max<int64_t>(volume(phases[0].sources.size), 1);
  return std::max(kFewest, 3 * reach / std::max<int64_t>(per_pixel, 1));
}

// Calls `visit(at, lane_stride, lanes, count, place)` for pieces of the filters. A piece is `lanes` runs of `count`
// elements, and `place(i)` is where the vector of their ith elements is packed, or -1 if no phase uses it.
template <class Visit>
void ConvolutionPlan::for_each_square(Threads threads, const Visit& visit) const {
  const int64_t run = transposed ? taps : depth * taps, runs = transposed ? depth : 1;
  threads.parallel_for(std::ssize(panels) * kTileVectors, depth * taps * kLanes, [&](int64_t begin, int64_t end) {
    for (int64_t vector = begin; vector < end; ++vector) {
      const Panel& panel = panels[vector / kTileVectors];
      const int64_t column = vector % kTileVectors * kLanes, channel = panel.target_channel + column;
      if (column >= panel.columns) continue;
      const int64_t lanes = std::min<int64_t>(kLanes, panel.columns - column);
      const int64_t start = (channel / columns_ * runs * columns_ + channel % columns_) * run;
      for (int64_t outer = 0; outer < runs; ++outer) {
        for (int64_t inner = 0; inner < run; inner += kLanes) {
          const int64_t* rows = &rows_[outer * run + inner];
          visit(start + outer * columns_ * run + inner, run, lanes, std::min<int64_t>(kLanes, run - inner),
                [&](int i) { return rows[i] >= 0 ? panel.start + rows[i] * panel.width + column : -1; });
        }
      }
    }
  });
}

void ConvolutionPlan::pack(Threads threads, const float* filters, float* packed) const {
  for_each_square(threads, [&](int64_t at, int64_t lane_stride, int64_t lanes, int64_t count, const auto& place) {
    Floats square[kLanes];
    if (lane_stride == 1) {
      square[0] = load_partial(filters + at, lanes);
    } else {
      for (int i = 0; i < kLanes; ++i)
        square[i] = i < lanes ? load_lanes(filters + at + i * lane_stride, count) : Floats{};
      transpose(square);
    }
    for (int i = 0; i < count; ++i)
      if (place(i) >= 0) store(packed + place(i), square[i]);
  });
}

void ConvolutionPlan::unpack(Threads threads, const float* packed, int64_t copies, float* filters) const {
  const int64_t copy_stride = packed_count();
  for_each_square(threads, [&](int64_t at, int64_t lane_stride, int64_t lanes, int64_t count, const auto& place) {
    Floats square[kLanes] = {};
    for (int i = 0; i < count; ++i)
      for (int64_t copy = 0; copy < copies && place(i) >= 0; ++copy)
        square[i] += load(packed + copy * copy_stride + place(i));
    transpose(square);
    for (int i = 0; i < lanes; ++i) store_lanes(filters + at + i * lane_stride, square[i], count);
  });
}

// Fills in the pixels and the part of the padded source that they read. Returns how much memory a copy takes, if any.
int64_t Band::locate(const ConvolutionPlan& plan, const Phase& phase, int64_t first, int64_t count) {
  phase.sources.offsets(first, count, pixels_.data());
  const bool overreads = plan.depthwise && plan.source.channels % kLanes != 0;
  if (phase.taps == 0 || (plan.padded == plan.source.size && !overreads)) return 0;
  begin_ = pixels_[0];
  end_ = pixels_[count - 1] + plan.reach;
  for (int64_t i = 0; i < count; ++i) pixels_[i] -= begin_;
  return end_ - begin_ + kLanes;
}

Band::Band(const ConvolutionPlan& plan, const float* source, const Phase& phase, int64_t first, int64_t count)
    : pixels_(count), copy_(locate(plan, phase, first, count)), data_(begin_ < end_ ? copy_.data() : source) {
  if (begin_ == end_) return;
  const Images& images = plan.source;
  const int64_t line = plan.padded[2] * images.channels, length = images.size[2] * images.channels;
  float* written = copy_.data();
  for (int64_t index = begin_ / line; index * line < end_; ++index) {
    const auto [image, padded_z, padded_y] = point_of(index, {0, plan.padded[0], plan.padded[1]});
    const int64_t z = padded_z - plan.margin[0], y = padded_y - plan.margin[1];
    if (image >= images.batch || z < 0 || z >= images.size[0] || y < 0 || y >= images.size[1]) continue;
    const int64_t start = index * line + plan.margin[2] * images.channels;
    const int64_t from = std::max(start, begin_), to = std::min(start + length, end_);
    if (from >= to) continue;
    const float* const pixels = source + ((image * images.size[0] + z) * images.size[1] + y) * length;
    std::fill(written, &copy_[from - begin_], 0.0f);
    written = std::copy_n(pixels + (from - start), to - from, &copy_[from - begin_]);
  }
  std::fill(written, copy_.data() + (end_ - begin_ + kLanes), 0.0f);
}

}  // namespace ort_strategy

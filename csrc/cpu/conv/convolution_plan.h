// Where a convolution reads and writes, as the tables of offsets that a gathered product takes.
#pragma once

#include <span>

#include "cpu/conv/images.h"
#include "cpu/gemm/gemm.h"

namespace ort_strategy {

// Several for each thread, so that one that wakes late holds up little.
inline int64_t wanted_tasks(Threads threads) { return threads.count() == 1 ? 1 : threads.count() * 4; }

// The `index`th of `parts` nearly equal ranges that cover `total`, cut at multiples of `unit`.
inline std::pair<int64_t, int64_t> share(int64_t total, int64_t parts, int64_t index, int64_t unit = 1) {
  const int64_t units = ceil_div(total, unit);
  return {units * index / parts * unit, std::min(total, units * (index + 1) / parts * unit)};
}

// How many ranges of pixels get `count` sums of their own for the filters' gradient. Threads have no say in it, so
// they do not change the result.
inline int64_t copies_of_sums(int64_t pixels, int64_t count) {
  constexpr int64_t kFewestPixels = 512, kMostSums = 1 << 20, kMostCopies = 16;
  return std::bit_floor<uint64_t>(
      std::clamp<int64_t>(std::min(pixels / kFewestPixels, kMostSums / std::max<int64_t>(count, 1)), 1, kMostCopies));
}

// The offsets of the pixels of a batch of evenly spaced grids, in ascending order.
struct Lattice {
  Spatial size, steps;
  int64_t origin, image_step;

  void offsets(int64_t first, int64_t count, int64_t* result) const;
};

// Target pixels that use the same taps of the filters. Only a strided transposed convolution has several phases.
struct Phase {
  Lattice sources, targets;
  int64_t pixels, taps;
  int64_t first_row;  // Of the packed filters.
};

// Up to kTileColumns target channels of one group. Packed, their filters are a matrix with a row for each step.
struct Panel {
  int64_t source_channel, target_channel, columns;
  int64_t start, width;  // Its place in the packed filters, and the length of its rows there.
};

struct ConvolutionPlan {
  // The filters have torch's shape: [target channels, source channels of a group, taps...], or the reverse if
  // transposed. Whatever a window covers outside the source counts as zero.
  ConvolutionPlan(const Sliding& sliding, const Shape& source, const Shape& filters, const Shape& target,
                  bool transposed);

  int64_t packed_count() const { return panels.empty() ? 0 : panels.back().start + panels.back().width * rows(); }
  int64_t rows() const { return std::ssize(steps); }
  // The packed row of a source channel and tap, or -1 if no phase uses that tap.
  int64_t row_of(int64_t channel, int64_t tap) const { return rows_[channel * taps + tap]; }
  std::span<const Panel> share_of_panels(int64_t parts, int64_t index) const;
  // In the unit of `Threads`.
  int64_t work() const;
  // How many pixels make it worth copying a band of the source.
  int64_t pixels_per_band() const;

  void pack(Threads threads, const float* filters, float* packed) const;
  // Adds up `copies` sets of packed filters that lie end to end.
  void unpack(Threads threads, const float* packed, int64_t copies, float* filters) const;

  Sliding sliding;
  Images source, target;
  Spatial window;
  bool transposed, depthwise;
  int64_t taps, depth;     // `depth` is the number of source channels that one target channel reads.
  Spatial margin, padded;  // The zeros before the source, and its size with the zeros on both sides.
  std::vector<Phase> phases;
  std::vector<Panel> panels;
  std::vector<int64_t> steps;  // For each packed row, the offset from a pixel. Blocks of kLanes channels go tap by tap.
  int64_t reach = 0;           // A pixel reads this many elements of the padded source, first to last.

 private:
  void add_phase(const Spatial& first);
  template <class Visit>
  void for_each_square(Threads threads, const Visit& visit) const;

  int64_t columns_;  // The target channels of a group.
  std::vector<int64_t> rows_;
};

// The part of the padded source that a run of a phase's pixels reads. It is a copy only where it has to be.
class Band {
 public:
  Band(const ConvolutionPlan& plan, const float* source, const Phase& phase, int64_t first, int64_t count);

  const float* data() const { return data_; }
  const int64_t* pixels() const { return pixels_.data(); }

 private:
  int64_t locate(const ConvolutionPlan& plan, const Phase& phase, int64_t first, int64_t count);

  Scratch<int64_t> pixels_;
  int64_t begin_ = 0, end_ = 0;  // What is copied of the padded source.
  Scratch<float> copy_;
  const float* data_;
};

}  // namespace ort_strategy

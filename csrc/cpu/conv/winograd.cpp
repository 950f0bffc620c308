#include "cpu/conv/winograd.h"

#include "cpu/gemm/gathered_product.h"

namespace ort_strategy::winograd {
namespace {

constexpr int kPoints = 16;  // Of a transformed tile. Each has a matrix product of its own.

template <size_t kLength>
using Line = std::array<Floats, kLength>;

// The transforms along one axis. The filters' gradient takes the transposes of the last two.
constexpr auto kFromInputs = [](Line<4> d) { return Line<4>{d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]}; };
constexpr auto kFromTaps = [](Line<3> g) {
  return Line<4>{g[0], (g[0] + g[2] + g[1]) * 0.5f, (g[0] + g[2] - g[1]) * 0.5f, g[2]};
};
constexpr auto kToOutputs = [](Line<4> m) { return Line<2>{m[0] + m[1] + m[2], m[1] - m[2] - m[3]}; };
constexpr auto kToTaps = [](Line<4> u) {
  return Line<3>{u[0] + (u[1] + u[2]) * 0.5f, (u[1] - u[2]) * 0.5f, (u[1] + u[2]) * 0.5f + u[3]};
};
constexpr auto kFromOutputs = [](Line<2> y) { return Line<4>{y[0], y[0] + y[1], y[0] - y[1], -y[1]}; };

// Applies `along` to both axes of a square, whose elements `read` and `write` count row by row.
template <int kSide>
[[gnu::always_inline]] inline void transform(const auto& along, const auto& read, const auto& write) {
  constexpr int kNewSide = std::tuple_size_v<decltype(along(Line<kSide>{}))>;
  Line<kSide> columns[kNewSide];
#pragma GCC unroll 4
  for (int i = 0; i < kSide; ++i) {
    Line<kSide> row;
#pragma GCC unroll 4
    for (int j = 0; j < kSide; ++j) row[j] = read(i * kSide + j);
    const auto new_row = along(row);
#pragma GCC unroll 4
    for (int j = 0; j < kNewSide; ++j) columns[j][i] = new_row[j];
  }
#pragma GCC unroll 4
  for (int j = 0; j < kNewSide; ++j) {
    const auto column = along(columns[j]);
#pragma GCC unroll 4
    for (int i = 0; i < kNewSide; ++i) write(i * kNewSide + j, column[i]);
  }
}

// Rows and planes lie an odd number of cache lines apart, so that they do not compete for one set.
int64_t staggered(int64_t count) { return (ceil_div(count, 16) | 1) * 16; }

// One matrix for each point.
struct Planes {
  explicit Planes(int64_t count) : stride(staggered(count)), memory(kPoints * stride) {}
  float* operator[](int point) const { return memory.data() + point * stride; }

  const int64_t stride;
  const Scratch<float> memory;
};

// The tiles of 2x2 pixels that cover the target, counted along each line first.
class Tiles {
 public:
  explicit Tiles(const ConvolutionPlan& plan)
      : plan_(plan),
        grid_{plan.target.batch, ceil_div(plan.target.size[1], 2), ceil_div(plan.target.size[2], 2)},
        zeros_(std::max(plan.source.channels, plan.target.channels)) {}

  int64_t count() const { return volume(grid_); }
  const float* zeros() const { return zeros_.data(); }
  int64_t source_row() const { return staggered(plan_.source.channels); }

  // A tile's pixels in the target, with `outside` for those beyond its edge.
  template <class T>
  std::array<T*, 4> targets(int64_t tile, T* data, T* outside) const {
    return square<2>(tile, plan_.target, {}, data, outside);
  }

  // Gives `planes` a row for each tile from `begin` to `end`, with `channels` channels from the one at `data` on.
  void transform_sources(const float* data, int64_t channels, int64_t begin, int64_t end, const Planes& planes) const {
    Spatial before = plan_.sliding.padding;
    if (plan_.transposed) before = {0, 2 - before[1], 2 - before[2]};
    const int64_t stride = planes.stride;
    for (int64_t tile = begin; tile < end; ++tile) {
      const auto pixels = square<4>(tile, plan_.source, before, data, zeros());
      float* const row = planes[0] + (tile - begin) * source_row();
      for_each_vector(channels, [&](int64_t channel, int64_t lanes) {
        transform<4>(
            kFromInputs, [&](int i) { return load_lanes(pixels[i] + channel, lanes); },
            [&](int point, Floats value) { store(row + point * stride + channel, value); });
      });
    }
  }

 private:
  template <int kSide, class T>
  std::array<T*, kSide * kSide> square(int64_t tile, const Images& images, Spatial before, T* data, T* outside) const {
    const auto [image, row, column] = point_of(tile, grid_);
    const auto [_, height, width] = images.size;
    std::array<T*, kSide * kSide> pixels;
#pragma GCC unroll 16
    for (int i = 0; i < kSide * kSide; ++i) {
      const int64_t y = 2 * row - before[1] + i / kSide, x = 2 * column - before[2] + i % kSide;
      const bool inside = 0 <= y && y < height && 0 <= x && x < width;
      pixels[i] = inside ? data + ((image * height + y) * width + x) * images.channels : outside;
    }
    return pixels;
  }

  const ConvolutionPlan& plan_;
  const Spatial grid_;
  const std::vector<float> zeros_;
};

// Transformed filters are laid out as packed ones, with a row for each point and source channel.
int64_t transformed_count(const ConvolutionPlan& plan) { return plan.packed_count() / plan.taps * kPoints; }

int64_t transformed_at(const ConvolutionPlan& plan, const Panel& panel, int point) {
  return (panel.target_channel * kPoints + point * panel.width) * plan.depth;
}

// Calls `visit(tap_at, point_at)` for each vector of filters, with where it lies when packed and when transformed.
void for_each_filter_vector(Threads threads, const ConvolutionPlan& plan, const auto& visit) {
  threads.parallel_for(std::ssize(plan.panels) * plan.depth, kTileColumns * kPoints, [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) {
      const Panel panel = plan.panels[index / plan.depth];
      const int64_t channel = index % plan.depth, point_stride = panel.width * plan.depth;
      const int64_t first = transformed_at(plan, panel, 0) + channel * panel.width;
      for (int64_t column = 0; column < panel.width; column += kLanes) {
        visit([&](int tap) { return panel.start + plan.row_of(channel, tap) * panel.width + column; },
              [&](int point) { return first + point * point_stride + column; });
      }
    }
  });
}

}  // namespace

bool suits(const ConvolutionPlan& plan) {
  constexpr Spatial kOnes{1, 1, 1};
  const int64_t channels = std::min(plan.source.channels, plan.target.channels);
  const auto [slices, height, width] = plan.target.size;
  return plan.window == Spatial{1, 3, 3} && plan.sliding.stride == kOnes && plan.sliding.dilation == kOnes &&
         plan.rows() == plan.depth * plan.taps && slices == 1 && plan.padded[0] == 1 &&
         plan.depth == plan.source.channels && channels >= 16 && std::min(height, width) >= 4 &&
         16 * height * width >= channels;
}

void input_gradient(Threads threads, const ConvolutionPlan& plan, const float* gradient, const float* packed,
                    float* result) {
  const Scratch<float> filters(transformed_count(plan));
  for_each_filter_vector(threads, plan, [&](const auto& tap_at, const auto& point_at) {
    transform<3>(
        kFromTaps, [&](int tap) { return load(packed + tap_at(8 - tap)); },
        [&](int point, Floats value) { store(&filters[point_at(point)], value); });
  });

  constexpr int64_t kMostTiles = 8 * kTileRows;
  const Tiles tiles(plan);
  const EvenOffsets rows(kMostTiles, tiles.source_row()), steps(plan.depth, 1), sum_rows(kMostTiles, kTileColumns);
  const int64_t blocks = ceil_div(tiles.count(), kMostTiles), panels = std::ssize(plan.panels);
  const int64_t parts = std::min(panels, ceil_div(wanted_tasks(threads), blocks));
  threads.for_each(blocks * parts, [&](int64_t task) {
    const auto [begin, end] = share(tiles.count(), blocks, task / parts, kTileRows);
    const Planes sources(kMostTiles * tiles.source_row()), sums(kMostTiles * kTileColumns);
    const Scratch<float> discarded(plan.target.channels);
    const Scratch<std::array<float*, 4>> targets(kMostTiles);
    for (int64_t tile = begin; tile < end; ++tile)
      targets[tile - begin] = tiles.targets(tile, result, discarded.data());
    tiles.transform_sources(gradient, plan.depth, begin, end, sources);

    for (const Panel& panel : plan.share_of_panels(parts, task % parts)) {
      for (int point = 0; point < kPoints; ++point) {
        multiply({{end - begin, panel.width, plan.depth},
                  sources[point],
                  rows.data(),
                  steps.data(),
                  &filters[transformed_at(plan, panel, point)],
                  sums[point],
                  sum_rows.data()});
      }
      const int64_t stride = sums.stride, first = panel.target_channel;
      for (int64_t tile = 0; tile < end - begin; ++tile) {
        const float* const row = sums[0] + tile * kTileColumns;
        const auto pixels = targets[tile];
        for_each_vector(panel.columns, [&](int64_t column, int64_t lanes) {
          transform<4>(
              kToOutputs, [&](int point) { return load(row + point * stride + column); },
              [&](int i, Floats value) { store_lanes(pixels[i] + first + column, value, lanes); });
        });
      }
    }
  });
}

void filter_gradient(Threads threads, const ConvolutionPlan& plan, const float* x, const float* gradient,
                     float* packed) {
  constexpr int64_t kMostTiles = 64;
  const Tiles tiles(plan);
  const EvenOffsets rows(plan.depth, 1), steps(kMostTiles, tiles.source_row());
  const int64_t count = transformed_count(plan), copies = copies_of_sums(plan.target.pixels(), count);
  const int64_t parts = std::min<int64_t>(std::ssize(plan.panels), ceil_div(wanted_tasks(threads), 2 * copies));
  const Scratch<float> sums(copies * count);
  // Where those tasks are too few, they split the source channels as well.
  const int64_t slices = std::min(ceil_div(threads.count(), copies * parts), ceil_div(plan.depth, kLanes));
  threads.for_each(copies * parts * slices, [&](int64_t index) {
    const int64_t task = index / slices;
    const auto [first_channel, last_channel] = share(plan.depth, slices, index % slices, kLanes);
    const int64_t channels = last_channel - first_channel;
    const auto [first_tile, last_tile] = share(tiles.count(), copies, task / parts);
    const int64_t blocks = ceil_div(last_tile - first_tile, kMostTiles);
    const Planes sources(kMostTiles * tiles.source_row()), gradients(kMostTiles * kTileColumns);
    const Scratch<std::array<const float*, 4>> targets(kMostTiles);
    for (int64_t block = 0; block < blocks; ++block) {
      const auto [begin, end] = share(last_tile - first_tile, blocks, block);
      for (int64_t i = begin; i < end; ++i) targets[i - begin] = tiles.targets(first_tile + i, gradient, tiles.zeros());
      tiles.transform_sources(x + first_channel, channels, first_tile + begin, first_tile + end, sources);

      for (const Panel& panel : plan.share_of_panels(parts, task % parts)) {
        const int64_t stride = gradients.stride, first = panel.target_channel;
        for (int64_t tile = 0; tile < end - begin; ++tile) {
          float* const row = gradients[0] + tile * panel.width;
          const auto pixels = targets[tile];
          for_each_vector(panel.columns, [&](int64_t column, int64_t lanes) {
            transform<2>(
                kFromOutputs, [&](int i) { return load_lanes(pixels[i] + first + column, lanes); },
                [&](int point, Floats value) { store(row + point * stride + column, value); });
          });
        }
        const EvenOffsets sum_rows(plan.depth, panel.width);
        for (int point = 0; point < kPoints; ++point) {
          float* const sum =
              &sums[task / parts * count + transformed_at(plan, panel, point)] + first_channel * panel.width;
          multiply({{channels, panel.width, end - begin},
                    sources[point],
                    rows.data(),
                    steps.data(),
                    gradients[point],
                    sum,
                    sum_rows.data(),
                    block > 0});
        }
      }
    }
  });

  for_each_filter_vector(threads, plan, [&](const auto& tap_at, const auto& point_at) {
    const auto total = [&](int point) {
      Floats sum{};
      for (int64_t copy = 0; copy < copies; ++copy) sum += load(&sums[copy * count + point_at(point)]);
      return sum;
    };
    transform<4>(kToTaps, total, [&](int tap, Floats value) { store(packed + tap_at(tap), value); });
  });
}

}  // namespace ort_strategy::winograd

// The statistics of batch normalisation, for tensors with the channels last.
#include <cmath>

#include "cpu/operator.h"
#include "cpu/simd.h"

namespace ort_strategy {
namespace {

constexpr int64_t kMostBlocks = 128, kPixelsAtOnce = 32;

// The sums over all pixels of `term(value, channel)`, in float64 and in an order that threads do not change.
template <class Term>
std::vector<double> channel_sums(Threads threads, const float* x, int64_t pixels, int64_t channels, const Term& term) {
  const int64_t blocks = std::clamp<int64_t>(pixels / kPixelsAtOnce, 1, kMostBlocks), width = round_up(channels, 16);
  std::vector<double> sums(blocks * width);
  threads.for_work(pixels * channels).for_each(blocks, [&](int64_t block) {
    const int64_t end = pixels * (block + 1) / blocks;
    for (int64_t first = pixels * block / blocks; first < end; first += kPixelsAtOnce) {
      const int64_t count = std::min(kPixelsAtOnce, end - first);
      for (int64_t channel = 0; channel < channels; channel += 16) {
        const float* row = x + first * channels + channel;
        double partial[16] = {};
        const auto add_rows = [&](int64_t lanes) __attribute__((always_inline)) {
          for (int64_t i = 0; i < count; ++i, row += channels)
            for (int64_t lane = 0; lane < lanes; ++lane) partial[lane] += term(row[lane], channel + lane);
        };
        channels - channel >= 16 ? add_rows(16) : add_rows(channels - channel);
        for (int lane = 0; lane < 16; ++lane) sums[block * width + channel + lane] += partial[lane];
      }
    }
  });
  for (int64_t block = 1; block < blocks; ++block)
    for (int64_t channel = 0; channel < channels; ++channel) sums[channel] += sums[block * width + channel];
  return sums;
}

// Rounds where torch rounds, for the reason that convolution.cpp gives.
struct ChannelMoments {
  void operator()(Threads threads, Tensor<float> x, Tensor<double> epsilon, Output<float> means,
                  Output<float> inverse_deviations, Output<float> variances) const {
    const int64_t channels = x.size(-1), pixels = x.count() / std::max<int64_t>(channels, 1);
    float* const mean = means.allocate({channels});
    float* const scale = inverse_deviations.allocate({channels});
    float* const variance = variances.allocate({channels});

    const auto sums = channel_sums(threads, x.data, pixels, channels, [](float value, int64_t) { return value; });
    for (int64_t i = 0; i < channels; ++i) mean[i] = sums[i] / pixels;
    const auto squares = channel_sums(threads, x.data, pixels, channels, [mean](float value, int64_t channel) {
      return (value - mean[channel]) * (value - mean[channel]);
    });
    for (int64_t i = 0; i < channels; ++i) {
      variance[i] = static_cast<float>(squares[i]) / pixels;
      scale[i] = 1 / std::sqrt(variance[i] + epsilon.scalar());
    }
  }
};

const Operator<ChannelMoments> channel_moments("ChannelMoments");

}  // namespace
}  // namespace ort_strategy

// A program touches memory in its first and last instructions and computes in between, so the hardware's prefetcher
// would lie idle for most of each tile. This fetches the next tile a share at a time, between the instructions.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>

namespace ort_strategy {

// A tensor that is read or written from front to back.
struct Stream {
  const void* data;
  int64_t element_size;
};

class TilePrefetcher {
 public:
  // Of every stream, the elements from `begin` to `end`, over as many calls of `step` as there are `steps`.
  TilePrefetcher(std::span<const Stream> streams, int64_t begin, int64_t end, int64_t steps)
      : streams_(streams), next_(begin), end_(end), share_((end - begin) / std::max<int64_t>(steps, 1) + 1) {}

  void step() {
    const int64_t stop = std::min(next_ + share_, end_);
    for (const auto [data, size] : streams_) {
      for (int64_t byte = next_ * size; byte < stop * size; byte += kLine)
        __builtin_prefetch(static_cast<const char*>(data) + byte, 0, kSecondLevel);
    }
    next_ = stop;
  }

 private:
  static constexpr int kLine = 64, kSecondLevel = 2;

  std::span<const Stream> streams_;
  int64_t next_, end_, share_;
};

}  // namespace ort_strategy

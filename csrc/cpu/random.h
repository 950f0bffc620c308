// The counter-based generator behind dropout.
#pragma once

#include <cstdint>

#include "cpu/simd.h"

namespace ort_strategy {

// Whether an element is kept is a pure function of the seed, the element's index and `p`. So a mask is the same on
// every instruction set and thread count, and backward draws it again instead of saving it.
class DropoutMask {
 public:
  // `p` is the probability of dropping an element, from 0 to 1.
  DropoutMask(uint64_t seed, float p)
      : key_(scramble(seed)), last_dropped_(static_cast<int32_t>(static_cast<int64_t>(p * 0x1p31) - 1)) {}

  // The mask of the kept elements among `index`, `index + 1`, ... `index + kLanes - 1`. Any `index` will do.
  Ints keep(uint64_t index) const {
    const auto start = static_cast<uint32_t>(index);
    const Bits low = start + reinterpret_cast<Bits>(lane_indices());
    // The second half of the key takes in the high half of the index, which is one more in lanes that wrapped.
    const uint32_t salt = static_cast<uint32_t>(key_ >> 32) + static_cast<uint32_t>(index >> 32) * kSaltStep;
    const Bits salts = salt + (reinterpret_cast<Bits>(low < start) & kSaltStep);
    // Three rounds of xorshift and multiply, with constants known to give full avalanche.
    Bits x = low ^ static_cast<uint32_t>(key_);
    x = (x ^ (x >> 17)) * 0xed5ad4bbu + salts;
    x = (x ^ (x >> 11)) * 0xac4c1b51u;
    x = (x ^ (x >> 15)) * 0x31848babu;
    return reinterpret_cast<Ints>(x >> 1) > last_dropped_;
  }

 private:
  static constexpr uint32_t kSaltStep = 0x9e3779b9u;

  // SplitMix64's output function, so that neighbouring seeds give unrelated keys.
  static uint64_t scramble(uint64_t seed) {
    seed += 0x9e3779b97f4a7c15u;
    seed = (seed ^ (seed >> 30)) * 0xbf58476d1ce4e5b9u;
    seed = (seed ^ (seed >> 27)) * 0x94d049bb133111ebu;
    return seed ^ (seed >> 31);
  }

  uint64_t key_;
  int32_t last_dropped_;  // Of the 2^31 equally likely draws, those up to this one drop their element.
};

}  // namespace ort_strategy

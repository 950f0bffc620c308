// What a node is to do in one call, as a run of numbers that Python has worked out from that call's sizes.
#pragma once

#include <cstdint>
#include <span>

namespace ort_strategy {

class Record {
 public:
  explicit Record(const int64_t* first) : next_(first) {}

  int64_t take() { return *next_++; }

  std::span<const int64_t> take(int64_t count) {
    next_ += count;
    return {next_ - count, next_};
  }

 private:
  const int64_t* next_;
};

}  // namespace ort_strategy

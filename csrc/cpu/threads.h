#pragma once

#include <algorithm>
#include <cstdint>

#include "ort/abi.h"

namespace ort_strategy {

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t multiple) { return ceil_div(a, multiple) * multiple; }

// The threads that a node may use. `Threads{}` is the calling thread alone, which is what code inside a task must use.
// An exception thrown by a task is rethrown to the caller.
class Threads {
 public:
  // Work is counted in floats that pass through a cheap vectorised loop. Less than this is not worth a hand-over.
  static constexpr int64_t kWorkPerTask = 1 << 14;

  Threads() = default;
  // The pool of the session that runs the node.
  static Threads of_session(const abi::KernelContext* context, int64_t count) { return {context, count, count}; }
  // Torch's own OpenMP team, or else the calling thread alone.
  static Threads of_torch(int64_t count);

  int64_t count() const { return count_; }

  // As many of the threads as this much work can keep busy.
  Threads for_work(int64_t work) const {
    return {context_, pool_size_, std::clamp<int64_t>(work / kWorkPerTask, 1, count_)};
  }

  // Calls `body(task)` for each task in [0, tasks). A thread takes another task whenever it is free.
  template <class Body>
  void for_each(int64_t tasks, const Body& body) const {
    run(tasks, [](const void* closure, int64_t task) { (*static_cast<const Body*>(closure))(task); }, &body);
  }

  // Calls `body(begin, end)` on ranges that together cover [0, items).
  template <class Body>
  void parallel_for(int64_t items, int64_t work_per_item, const Body& body) const {
    constexpr int64_t kRangesPerThread = 4;  // So that a thread that wakes late holds up little.
    const int64_t most = count_ == 1 ? 1 : count_ * kRangesPerThread;
    const int64_t ranges = std::min(items, std::clamp<int64_t>(items * work_per_item / kWorkPerTask, 1, most));
    for_each(ranges, [&](int64_t range) { body(items * range / ranges, items * (range + 1) / ranges); });
  }

 private:
  Threads(const abi::KernelContext* context, int64_t pool_size, int64_t count)
      : context_(context), pool_size_(pool_size), count_(count) {}

  void run(int64_t tasks, void (*call)(const void*, int64_t), const void* closure) const;

  const abi::KernelContext* context_ = nullptr;  // Only for a session's pool.
  int64_t pool_size_ = 1, count_ = 1;
};

}  // namespace ort_strategy

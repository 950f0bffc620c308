#include "cpu/threads.h"

#include <atomic>
#include <exception>
#include <thread>

#include "ort/errors.h"
#include "platform/cores.h"

namespace ort_strategy {
namespace {

// GOMP_parallel, which is what `#pragma omp parallel` calls. Every thread of the team runs `body`.
using StartTeam = void (*)(void (*body)(void*), void* argument, unsigned threads, unsigned flags);

// torch_parallel_for, of torch's C interface, for an OpenMP runtime without that function. It returns 0 for success.
using StartLoop = int32_t (*)(int64_t begin, int64_t end, int64_t grain, void (*body)(int64_t, int64_t, void*), void*);

std::atomic<StartTeam> start_team = nullptr;
std::atomic<StartLoop> start_loop = nullptr;

// Tasks that several threads share out among themselves.
class Tasks {
 public:
  Tasks(int64_t count, void (*call)(const void*, int64_t), const void* closure)
      : count_(count), call_(call), closure_(closure) {}

  static void join(void* tasks) noexcept { static_cast<Tasks*>(tasks)->work(); }

  void rethrow() const {
    if (error_) std::rethrow_exception(error_);
  }

 private:
  void work() noexcept {
    if (std::this_thread::get_id() != caller_) leave_core(callers_core_);
    try {
      for (int64_t task = next_++; task < count_ && !failed_; task = next_++) call_(closure_, task);
    } catch (...) {
      if (!failed_.exchange(true)) error_ = std::current_exception();
    }
  }

  const int64_t count_;
  void (*const call_)(const void*, int64_t);
  const void* const closure_;
  const std::thread::id caller_ = std::this_thread::get_id();
  const int callers_core_ = current_core();
  std::atomic<int64_t> next_ = 0;
  std::atomic<bool> failed_ = false;
  std::exception_ptr error_;
};

}  // namespace

Threads Threads::of_torch(int64_t count) {
  return start_team.load() || start_loop.load() ? Threads(nullptr, count, count) : Threads();
}

void Threads::run(int64_t count, void (*call)(const void*, int64_t), const void* closure) const {
  const int64_t workers = std::min(count, count_);
  if (workers <= 1) {
    for (int64_t task = 0; task < count; ++task) call(closure, task);
    return;
  }
  Tasks tasks(count, call, closure);
  if (context_) {
    const auto join = [](void* shared, size_t) { Tasks::join(shared); };
    check(abi::KernelContext_ParallelFor(context_, join, workers, 0, &tasks));
  } else if (const StartLoop start = start_loop) {
    const auto join = [](int64_t, int64_t, void* shared) { Tasks::join(shared); };
    require(start(0, workers, 1, join, &tasks) == 0, "torch could not start its threads");
  } else {
    // Always the whole team: OpenMP ends the threads that a smaller one leaves out, and must then start them again.
    start_team.load()(Tasks::join, &tasks, pool_size_, 0);
  }
  tasks.rethrow();
}

// Python lends one of the two, and takes it away in a forked child, which has no team.
ORT_STRATEGY_EXPORT void ort_strategy_lend_team(StartTeam start) { start_team = start; }
ORT_STRATEGY_EXPORT void ort_strategy_lend_loop(StartLoop start) { start_loop = start; }

}  // namespace ort_strategy

// Keeps a worker from sharing a core with the thread that woke it.
//
// Workers sleep between runs, and Linux often wakes a thread on the core of its waker, above all in a virtual machine.
// The two then take turns until the scheduler's next tick, which is longer than many a whole run.
#pragma once

#ifdef __linux__
#include <sched.h>
#endif

namespace ort_strategy {

#ifdef __linux__

inline int current_core() { return sched_getcpu(); }

// Moves the calling thread to any other core that it may use. Its affinity is afterwards what it was.
inline void leave_core(int core) {
  cpu_set_t allowed;
  if (core < 0 || current_core() != core || sched_getaffinity(0, sizeof allowed, &allowed) != 0) return;
  cpu_set_t others = allowed;
  CPU_CLR(core, &others);
  if (sched_setaffinity(0, sizeof others, &others) == 0) sched_setaffinity(0, sizeof allowed, &allowed);
}

#else

inline int current_core() { return -1; }
inline void leave_core(int) {}

#endif

}  // namespace ort_strategy

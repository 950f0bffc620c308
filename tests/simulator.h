// CUDA's built-in names for a host's compiler, so that a generated kernel runs from the very same source.
//
// The threads of a block are fibers, which take turns from one barrier to the next.
#pragma once

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <ucontext.h>

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(threads)
#define __shared__ static

using Float16 = _Float16;

namespace {

struct Position {
  unsigned x, y;
} threadIdx, blockIdx, blockDim, gridDim;

inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }

using Kernel = void (*)(void** parameters);

constexpr unsigned kMostThreads = 1024, kStackBytes = 1 << 17;

struct Fiber {
  void* resume[5];
  char* stack;
  unsigned barriers, shuffles;
  bool is_done;
} fibers[kMostThreads], *current;

void* scheduler[5];
Kernel kernel;
void** parameters;

[[noreturn]] void refuse(const char* why) {
  fprintf(stderr, "simulator: %s\n", why);
  abort();
}

// These switch stacks with no system call, which swapcontext would make millions of times.
[[gnu::noinline, gnu::no_sanitize_address]] void jump(void** to) { __builtin_longjmp(to, 1); }
[[gnu::noinline, gnu::no_sanitize_address]] void pass(void** from, void** to) {
  if (!__builtin_setjmp(from)) jump(to);
}

[[gnu::no_sanitize_address]] void live() {
  for (;;) {
    pass(current->resume, scheduler);
    kernel(parameters);
    current->is_done = true;
  }
}

[[gnu::noinline, gnu::no_sanitize_address]] void start(Fiber& fiber) {
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = {.ss_sp = fiber.stack = static_cast<char*>(malloc(kStackBytes)), .ss_size = kStackBytes};
  makecontext(&context, live, 0);
  current = &fiber;
  if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

inline void __syncthreads() {
  ++current->barriers;
  pass(current->resume, scheduler);
}

inline float __shfl_xor_sync(unsigned mask, float x, unsigned distance) {
  static float offered[2][kMostThreads];
  if (mask != 0xffffffffu || blockDim.x * blockDim.y % 32 != 0) refuse("a shuffle names a thread that does not exist");
  const unsigned thread = current - fibers, turn = current->shuffles++ % 2;
  offered[turn][thread] = x;
  pass(current->resume, scheduler);
  return offered[turn][thread ^ distance];
}

// Turns go forwards in one block and backwards in the next, so that a missing barrier shows in either direction.
void run_block(bool backwards) {
  const unsigned threads = blockDim.x * blockDim.y;
  for (unsigned i = 0; i < threads; ++i) {
    if (!fibers[i].stack) start(fibers[i]);
    fibers[i].barriers = fibers[i].shuffles = fibers[i].is_done = 0;
  }
  while (!fibers[0].is_done) {
    for (unsigned turn = 0; turn < threads; ++turn) {
      const unsigned i = backwards ? threads - 1 - turn : turn;
      current = &fibers[i];
      threadIdx = {i % blockDim.x, i / blockDim.x};
      pass(scheduler, current->resume);
    }
    for (unsigned i = 1; i < threads; ++i)
      if (fibers[i].barriers != fibers[0].barriers || fibers[i].is_done != fibers[0].is_done)
        refuse("the threads of a block do not meet at one barrier");
  }
}

// Takes an argument from where cuLaunchKernel is told to find it.
struct Argument {
  void* address;

  template <class T>
  operator T() const {
    T value;
    __builtin_memcpy(&value, address, sizeof value);
    return value;
  }
};

inline void run_grid(Kernel to_run, Position grid, Position block, void** given) {
  if (!grid.x || !grid.y || grid.y > 65535 || !block.x || !block.y || block.x * block.y > kMostThreads)
    refuse("CUDA would not take the shape of this launch");
  kernel = to_run, parameters = given, gridDim = grid, blockDim = block;
  for (blockIdx.y = 0; blockIdx.y < grid.y; ++blockIdx.y)
    for (blockIdx.x = 0; blockIdx.x < grid.x; ++blockIdx.x) run_block((blockIdx.x + blockIdx.y) % 2);
}

}  // namespace

// A kernel's handle is a function of this type.
using Launcher = void(unsigned, unsigned, unsigned, unsigned, void**);

extern "C" int launch_kernel(Launcher* handle, unsigned grid_x, unsigned grid_y, unsigned, unsigned block_x,
                             unsigned block_y, unsigned, unsigned, void*, void** given, void**) {
  handle(grid_x, grid_y, block_x, block_y, given);
  return 0;
}

extern "C" int current_stream(int, void** stream) {
  *stream = nullptr;
  return 0;
}

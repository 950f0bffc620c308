// The C functions of torch and CUDA that the extension calls. They are found at run time, so building needs neither.
#pragma once

#include <cstdint>

namespace ort_strategy::cuda {

using Stream = struct StreamHandle*;
using Event = struct EventHandle*;

inline constexpr Stream kDefaultStream = nullptr;
inline constexpr unsigned kEventDisableTiming = 2;

// Those that return a number return 0 for success.
struct Symbols {
  int32_t (*aoti_torch_cuda_caching_allocator_raw_alloc)(uint64_t bytes, void** block);
  int32_t (*aoti_torch_cuda_caching_allocator_raw_delete)(void* block);
  int32_t (*aoti_torch_get_current_cuda_stream)(int32_t device, Stream* stream);

  int (*cudaEventCreateWithFlags)(Event*, unsigned flags);
  int (*cudaEventDestroy)(Event);
  int (*cudaEventRecord)(Event, Stream);
  int (*cudaStreamWaitEvent)(Stream, Event, unsigned flags);
  int (*cudaStreamSynchronize)(Stream);
  const char* (*cudaGetErrorString)(int status);
};

// Looks in a library that is already loaded, and in those it depends on, so the CUDA runtime is torch's own.
// Throws std::runtime_error.
Symbols find_symbols(const char* library);

}  // namespace ort_strategy::cuda

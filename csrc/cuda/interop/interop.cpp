// Lends torch's caching allocator to ONNX Runtime, and orders ONNX Runtime's work with torch's current stream.
// ort_strategy/backends/onnx/interop.py is the other side of these functions.

#include <cstdio>
#include <memory>
#include <optional>
#include <stdexcept>
#include <utility>

#include "cuda/interop/symbols.h"
#include "platform/export.h"

namespace ort_strategy::cuda {
namespace {

std::optional<Symbols> connected;
thread_local size_t refused_bytes = 0;

const Symbols& api() {
  if (!connected) throw std::runtime_error("the extension is not connected to torch");
  return *connected;
}

// Null if `body` succeeds. Otherwise what went wrong, valid until this thread's next failure.
template <class Body>
const char* failure_of(Body body) noexcept {
  thread_local char message[256];
  try {
    body();
    return nullptr;
  } catch (const std::exception& error) {
    std::snprintf(message, sizeof message, "%s", error.what());
    return message;
  } catch (...) {
    return "an unknown exception";
  }
}

void check(int status) {
  if (status != 0) throw std::runtime_error(api().cudaGetErrorString(status));
}

Stream current_stream(int device) {
  Stream stream;
  if (api().aoti_torch_get_current_cuda_stream(device, &stream) != 0) {
    throw std::runtime_error("torch has no stream on this device");
  }
  return stream;
}

// Work that is put on `later` from now on waits for all that is on `earlier` now. The host does not wait.
void order(Stream earlier, Stream later) {
  if (earlier == later) return;
  Event event;
  check(api().cudaEventCreateWithFlags(&event, kEventDisableTiming));
  // CUDA keeps a destroyed event until the waits on it are over.
  const std::unique_ptr<EventHandle, int (*)(Event)> owner(event, api().cudaEventDestroy);
  check(api().cudaEventRecord(event, earlier));
  check(api().cudaStreamWaitEvent(later, event, 0));
}

}  // namespace

ORT_STRATEGY_EXPORT const char* ort_strategy_cuda_connect(const char* torch_library) noexcept {
  return failure_of([&] { connected = find_symbols(torch_library); });
}

// ONNX Runtime's gpu_external_alloc. The block belongs to the calling thread's device and current stream.
ORT_STRATEGY_EXPORT void* ort_strategy_cuda_allocate(size_t bytes) noexcept {
  void* block = nullptr;
  int status = 1;
  failure_of([&] { status = api().aoti_torch_cuda_caching_allocator_raw_alloc(bytes, &block); });
  if (status == 0) return block;
  refused_bytes = bytes;
  return nullptr;
}

// ONNX Runtime's gpu_external_free. It is called from destructors, so a failure has nowhere to go.
ORT_STRATEGY_EXPORT void ort_strategy_cuda_release(void* block) noexcept {
  if (block) failure_of([&] { api().aoti_torch_cuda_caching_allocator_raw_delete(block); });
}

// The size of the last block that this thread was refused, once. ONNX Runtime's own error does not tell.
ORT_STRATEGY_EXPORT size_t ort_strategy_cuda_take_refused_bytes() noexcept { return std::exchange(refused_bytes, 0); }

// Given an external allocator, ONNX Runtime's built-in provider works on the default stream. A run goes between
// these two, which also makes it safe for torch to reuse at once a block that ONNX Runtime has released.
ORT_STRATEGY_EXPORT const char* ort_strategy_cuda_follow_torch(int device) noexcept {
  return failure_of([&] { order(current_stream(device), kDefaultStream); });
}

ORT_STRATEGY_EXPORT const char* ort_strategy_cuda_precede_torch(int device) noexcept {
  return failure_of([&] { order(kDefaultStream, current_stream(device)); });
}

// For a provider whose stream is unknown.
ORT_STRATEGY_EXPORT const char* ort_strategy_cuda_wait_for_torch(int device) noexcept {
  return failure_of([&] { check(api().cudaStreamSynchronize(current_stream(device))); });
}

}  // namespace ort_strategy::cuda

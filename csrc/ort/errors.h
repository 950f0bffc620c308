// Kernels report bad input by throwing. The exception reaches Python as the error of the session's run.
#pragma once

#include <cstdint>
#include <exception>
#include <new>

#include "ort/abi.h"

namespace ort_strategy {

// Throws if a call of ONNX Runtime failed.
void check(abi::Status* status);

[[noreturn]] void fail(const char* message);
[[noreturn]] void fail_index(int64_t index, int64_t size);

inline void require(bool condition, const char* message) {
  if (!condition) [[unlikely]]
    fail(message);
}

// Returns `index` if it is in [0, size). Python raises IndexError otherwise.
inline int64_t checked_index(int64_t index, int64_t size) {
  if (index < 0 || index >= size) [[unlikely]]
    fail_index(index, size);
  return index;
}

// No exception may cross the C ABI.
template <class Body>
abi::Status* as_status(const Body& body) noexcept {
  try {
    body();
    return nullptr;
  } catch (const std::bad_alloc&) {
    return abi::CreateStatus(abi::kFail, "Failed to allocate memory in a native kernel");
  } catch (const std::exception& error) {
    return abi::CreateStatus(abi::kFail, error.what());
  } catch (...) {
    return abi::CreateStatus(abi::kFail, "an unknown exception");
  }
}

}  // namespace ort_strategy

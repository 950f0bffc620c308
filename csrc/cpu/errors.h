// Kernels report bad input by throwing. The exception reaches Python as the error of the session's run.
#pragma once

#include <cstdint>

#include "ort_abi.h"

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

}  // namespace ort_strategy

#pragma once

#include <cstddef>
#include <cstdint>

namespace ort_strategy {

// Uninitialised memory on a cache-line boundary. Each thread keeps the blocks it has used, so that a steady step
// neither allocates nor faults pages in.
class ScratchBlock {
 public:
  ScratchBlock(int64_t count, size_t element_size);
  ScratchBlock(const ScratchBlock&) = delete;
  ScratchBlock& operator=(const ScratchBlock&) = delete;
  ~ScratchBlock();

 protected:
  void* memory_;
  size_t bytes_;
};

template <class T>
class Scratch : ScratchBlock {
 public:
  explicit Scratch(int64_t count) : ScratchBlock(count, sizeof(T)) {}
  T* data() const { return static_cast<T*>(memory_); }
  T& operator[](int64_t index) const { return data()[index]; }
};

}  // namespace ort_strategy

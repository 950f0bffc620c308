// A reference to one of torch's tensors.
#pragma once

#include <span>
#include <utility>

#include "torch/shim.h"

namespace ort_strategy::torch {

using Sizes = std::span<const int64_t>;

struct Device {
  int32_t type, index;

  bool operator==(const Device&) const = default;
};

inline constexpr Device kHost{0, -1};

class Tensor {
 public:
  // Takes the handle over.
  explicit Tensor(Handle handle) : handle_(handle) {}
  Tensor(Tensor&& other) noexcept : handle_(other.release()) {}
  Tensor& operator=(Tensor other) noexcept {
    std::swap(handle_, other.handle_);
    return *this;
  }
  ~Tensor() {
    if (handle_) shim().aoti_torch_delete_tensor_object(handle_);
  }

  // What Python sees as None.
  static Tensor undefined();
  // Another reference to the tensor of `handle`.
  static Tensor sharing(Handle handle);
  // Contiguous, from torch's allocator.
  static Tensor empty(Sizes sizes, int32_t dtype, Device device);
  // Contiguous, on host memory that it does not own.
  static Tensor borrowing(const void* data, Sizes sizes, int32_t dtype);

  Handle get() const { return handle_; }
  Handle release() { return std::exchange(handle_, nullptr); }

  bool is_defined() const { return ask(shim().aoti_torch_is_defined); }
  int64_t count() const { return ask(shim().aoti_torch_get_numel); }
  void* data() const { return ask(shim().aoti_torch_get_data_ptr); }
  Sizes sizes() const;
  Device device() const;

  // Itself if it is contiguous, of `dtype` and aligned for the widest loads. Otherwise a copy that is.
  Tensor packed(int32_t dtype) &&;
  // `offset` counts from this tensor's first element.
  Tensor view(int64_t offset, Sizes sizes, Sizes strides) const;
  void copy_from(const Tensor& source) const;

 private:
  template <class T>
  T ask(int32_t (*getter)(Handle, T*)) const {
    T value;
    check(getter(handle_, &value));
    return value;
  }

  Handle handle_;
};

}  // namespace ort_strategy::torch

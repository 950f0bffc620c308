#include "torch/tensor.h"

#include <algorithm>
#include <stdexcept>
#include <string>
#include <vector>

namespace ort_strategy::torch {
namespace {

constexpr uintptr_t kAlignment = 16;

std::vector<int64_t> contiguous_strides(Sizes sizes) {
  std::vector<int64_t> strides(sizes.size(), 1);
  for (size_t dim = sizes.size(); dim > 1; --dim)
    strides[dim - 2] = strides[dim - 1] * std::max<int64_t>(sizes[dim - 1], 1);
  return strides;
}

}  // namespace

Tensor Tensor::undefined() {
  Handle handle;
  check(shim().aoti_torch_new_uninitialized_tensor(&handle));
  return Tensor(handle);
}

Tensor Tensor::sharing(Handle handle) {
  Handle other;
  check(shim().aoti_torch_new_tensor_handle(handle, &other));
  return Tensor(other);
}

Tensor Tensor::empty(Sizes sizes, int32_t dtype, Device device) {
  Handle handle;
  const std::vector<int64_t> strides = contiguous_strides(sizes);
  if (shim().aoti_torch_empty_strided(std::ssize(sizes), sizes.data(), strides.data(), dtype, device.type, device.index,
                                      &handle) != 0) {
    // The shim does not say why it failed. Python looks for these words.
    const int64_t count = sizes.empty() ? 1 : sizes[0] * strides[0];
    throw std::runtime_error("Failed to allocate a tensor of " + std::to_string(count) + " elements");
  }
  return Tensor(handle);
}

Tensor Tensor::borrowing(const void* data, Sizes sizes, int32_t dtype) {
  Handle handle;
  const std::vector<int64_t> strides = contiguous_strides(sizes);
  check(shim().aoti_torch_create_tensor_from_blob(const_cast<void*>(data), std::ssize(sizes), sizes.data(),
                                                  strides.data(), 0, dtype, kHost.type, kHost.index, &handle));
  return Tensor(handle);
}

Sizes Tensor::sizes() const {
  return {ask(shim().aoti_torch_get_sizes), static_cast<size_t>(ask(shim().aoti_torch_get_dim))};
}

Device Tensor::device() const {
  return {ask(shim().aoti_torch_get_device_type), ask(shim().aoti_torch_get_device_index)};
}

Tensor Tensor::packed(int32_t dtype) && {
  if (ask(shim().aoti_torch_is_contiguous) && ask(shim().aoti_torch_get_dtype) == dtype &&
      reinterpret_cast<uintptr_t>(data()) % kAlignment == 0)
    return std::move(*this);
  Tensor copy = empty(sizes(), dtype, device());
  copy.copy_from(*this);
  return copy;
}

Tensor Tensor::view(int64_t offset, Sizes sizes, Sizes strides) const {
  Handle handle;
  check(
      shim().aoti_torch__reinterpret_tensor(handle_, std::ssize(sizes), sizes.data(), strides.data(), offset, &handle));
  return Tensor(handle);
}

void Tensor::copy_from(const Tensor& source) const { check(shim().aoti_torch_copy_(handle_, source.handle_, 0)); }

}  // namespace ort_strategy::torch

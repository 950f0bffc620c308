// The functions of torch's stable C ABI that the nodes call. They are found at run time, so building needs no torch.
#pragma once

#include <cstddef>
#include <cstdint>

namespace ort_strategy::torch {

using Handle = struct TensorHandle*;
using List = struct ListHandle*;
// An argument or a result of an operator: the bits of a number, or a pointer that the receiver owns.
using Boxed = uint64_t;

// The release whose way of boxing we follow. Later ones keep to it when they are told.
inline constexpr uint64_t kBoxingVersion = uint64_t{2} << 56 | uint64_t{11} << 48;

// Each returns 0 for success.
#define ORT_STRATEGY_SHIM(X)                                                                               \
  X(aoti_torch__reinterpret_tensor, Handle, int64_t rank, const int64_t* sizes, const int64_t* strides,    \
    int64_t offset, Handle*)                                                                               \
  X(aoti_torch_copy_, Handle to, Handle from, int32_t non_blocking)                                        \
  X(aoti_torch_create_tensor_from_blob, void*, int64_t rank, const int64_t* sizes, const int64_t* strides, \
    int64_t offset, int32_t dtype, int32_t device_type, int32_t device_index, Handle*)                     \
  X(aoti_torch_delete_tensor_object, Handle)                                                               \
  X(aoti_torch_empty_strided, int64_t rank, const int64_t* sizes, const int64_t* strides, int32_t dtype,   \
    int32_t device_type, int32_t device_index, Handle*)                                                    \
  X(aoti_torch_get_data_ptr, Handle, void**)                                                               \
  X(aoti_torch_get_device_index, Handle, int32_t*)                                                         \
  X(aoti_torch_get_device_type, Handle, int32_t*)                                                          \
  X(aoti_torch_get_dim, Handle, int64_t*)                                                                  \
  X(aoti_torch_get_dtype, Handle, int32_t*)                                                                \
  X(aoti_torch_get_numel, Handle, int64_t*)                                                                \
  X(aoti_torch_get_sizes, Handle, int64_t**)                                                               \
  X(aoti_torch_is_contiguous, Handle, bool*)                                                               \
  X(aoti_torch_is_defined, Handle, bool*)                                                                  \
  X(aoti_torch_new_tensor_handle, Handle, Handle*)                                                         \
  X(aoti_torch_new_uninitialized_tensor, Handle*)                                                          \
  X(torch_call_dispatcher, const char* name, const char* overload, Boxed* stack, uint64_t version)         \
  X(torch_delete_list, List)                                                                               \
  X(torch_list_get_item, List, size_t, Boxed*)                                                             \
  X(torch_list_push_back, List, Boxed)                                                                     \
  X(torch_list_size, List, size_t*)                                                                        \
  X(torch_new_list_reserve_size, size_t, List*)

struct Shim {
#define DECLARE(name, ...) int32_t (*name)(__VA_ARGS__);
  ORT_STRATEGY_SHIM(DECLARE)
#undef DECLARE
};

// Throws unless ort_strategy_connect_torch has succeeded.
const Shim& shim();

// Throws if a function of the shim failed.
void check(int32_t status);

}  // namespace ort_strategy::torch

// The part of ONNX Runtime's C ABI that the kernels use. Its wheels carry no headers.
// tests/backends/test_abi.py checks every position here against the real header.
#pragma once

#include <cstddef>
#include <cstdint>

#include "platform/export.h"

namespace ort_strategy::abi {

// The oldest version with KernelContext_ParallelFor. A runtime refuses operators newer than itself.
inline constexpr uint32_t kVersion = 17;
inline constexpr int kFail = 1;  // An error code.

struct Api;
struct Domain;
struct KernelContext;
struct KernelInfo;
struct SessionOptions;
struct Status;
struct TypeAndShape;
struct Value;

// ONNX's numbers for element types.
enum class Type : int {
  kAny = 0,
  kFloat32 = 1,
  kUint8 = 2,
  kInt8 = 3,
  kInt16 = 5,
  kInt32 = 6,
  kInt64 = 7,
  kBool = 9,
  kFloat16 = 10,
  kFloat64 = 11,
  kBfloat16 = 16,
};

enum class Arity : int { kRequired = 0, kOptional = 1, kVariadic = 2 };

enum class Memory : int { kOfProvider = 0, kHost = -2 };

struct ApiBase {
  const Api* (*GetApi)(uint32_t version);
};

// The API is an append-only table of function pointers. This is the table of the runtime that loaded us.
inline const Api* table = nullptr;

// Every runtime that the package supports has kVersion, and gives the same table for any version that it has.
inline void connect(const ApiBase* base) {
  [[maybe_unused]] static const Api* const once = table = base->GetApi(kVersion);
}

template <size_t Position, class Signature, const Api*& Table = table>
struct Entry;

template <size_t Position, class Result, class... Parameters, const Api*& Table>
struct Entry<Position, Result(Parameters...), Table> {
  Result operator()(Parameters... arguments) const {
    return reinterpret_cast<Result (*const*)(Parameters...)>(Table)[Position](arguments...);
  }
};

inline constexpr Entry<0, Status*(int code, const char* message)> CreateStatus;
inline constexpr Entry<2, const char*(const Status*)> GetErrorMessage;
inline constexpr Entry<26, Status*(const char* name, Domain**)> CreateCustomOpDomain;
inline constexpr Entry<27, Status*(Domain*, const struct CustomOp*)> CustomOpDomain_Add;
inline constexpr Entry<28, Status*(SessionOptions*, Domain*)> AddCustomOpDomain;
inline constexpr Entry<51, Status*(const Value*, void**)> GetTensorMutableData;
inline constexpr Entry<60, Status*(const TypeAndShape*, Type*)> GetTensorElementType;
inline constexpr Entry<61, Status*(const TypeAndShape*, size_t*)> GetDimensionsCount;
inline constexpr Entry<62, Status*(const TypeAndShape*, int64_t*, size_t)> GetDimensions;
inline constexpr Entry<65, Status*(const Value*, TypeAndShape**)> GetTensorTypeAndShape;
inline constexpr Entry<85, Status*(const KernelInfo*, const char*, float*)> KernelInfoGetAttribute_float;
inline constexpr Entry<86, Status*(const KernelInfo*, const char*, int64_t*)> KernelInfoGetAttribute_int64;
inline constexpr Entry<87, Status*(const KernelInfo*, const char*, char*, size_t*)> KernelInfoGetAttribute_string;
inline constexpr Entry<88, Status*(const KernelContext*, size_t*)> KernelContext_GetInputCount;
inline constexpr Entry<89, Status*(const KernelContext*, size_t*)> KernelContext_GetOutputCount;
inline constexpr Entry<90, Status*(const KernelContext*, size_t, const Value**)> KernelContext_GetInput;
inline constexpr Entry<91, Status*(KernelContext*, size_t, const int64_t*, size_t, Value**)> KernelContext_GetOutput;
inline constexpr Entry<93, void(Status*)> ReleaseStatus;
inline constexpr Entry<99, void(TypeAndShape*)> ReleaseTensorTypeAndShapeInfo;
inline constexpr Entry<162, Status*(const KernelInfo*, const char*, float*, size_t*)> KernelInfoGetAttributeArray_float;
inline constexpr Entry<163, Status*(const KernelInfo*, const char*, int64_t*, size_t*)>
    KernelInfoGetAttributeArray_int64;
inline constexpr Entry<274, Status*(const KernelContext*, void (*)(void*, size_t), size_t tasks, size_t batches, void*)>
    KernelContext_ParallelFor;

// What the runtime calls on an operator, as of kVersion.
struct CustomOp {
  uint32_t version;
  void* CreateKernel;
  const char* (*GetName)(const CustomOp*);
  const char* (*GetExecutionProviderType)(const CustomOp*);
  Type (*GetInputType)(const CustomOp*, size_t);
  size_t (*GetInputTypeCount)(const CustomOp*);
  Type (*GetOutputType)(const CustomOp*, size_t);
  size_t (*GetOutputTypeCount)(const CustomOp*);
  void* KernelCompute;
  void (*KernelDestroy)(void* kernel);
  Arity (*GetInputCharacteristic)(const CustomOp*, size_t);
  Arity (*GetOutputCharacteristic)(const CustomOp*, size_t);
  int (*GetInputMemoryType)(const CustomOp*, size_t);
  int (*GetVariadicInputMinArity)(const CustomOp*);
  int (*GetVariadicInputHomogeneity)(const CustomOp*);
  int (*GetVariadicOutputMinArity)(const CustomOp*);
  int (*GetVariadicOutputHomogeneity)(const CustomOp*);
  Status* (*CreateKernelV2)(const CustomOp*, const Api*, const KernelInfo*, void** kernel);
  Status* (*KernelComputeV2)(void* kernel, KernelContext*);
  void* InferOutputShapeFn;
  int (*GetStartVersion)(const CustomOp*);
  int (*GetEndVersion)(const CustomOp*);
};

}  // namespace ort_strategy::abi

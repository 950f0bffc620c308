// The part of ONNX Runtime's C ABI that a plug-in execution provider uses.
// tests/backends/test_abi.py checks every position here against the real header.
#pragma once

#include "ort/abi.h"

namespace ort_strategy::abi {

// The oldest version that loads such a provider.
inline constexpr uint32_t kProviderVersion = 23;
inline constexpr int kHardwareCpu = 0, kMemoryOfGpu = 1, kDefaultMemory = 0, kDeviceAllocator = 0;

struct EpDevice;
struct EpFactory;
struct Graph;
struct GraphSupport;
struct HardwareDevice;
struct MemoryInfo;
struct Node;

inline constexpr Entry<307, int(const HardwareDevice*)> HardwareDevice_Type;
inline constexpr Entry<317, const Api*()> GetEpApi;
inline constexpr Entry<320, Status*(const char* name, int device_type, uint32_t vendor, int32_t device, int memory_type,
                                    size_t alignment, int allocator_type, MemoryInfo**)>
    CreateMemoryInfo_V2;
inline constexpr Entry<344, Status*(const Graph*, size_t*)> Graph_GetNumNodes;
inline constexpr Entry<345, Status*(const Graph*, const Node**, size_t)> Graph_GetNodes;
inline constexpr Entry<351, Status*(const Node*, const char**)> Node_GetDomain;

// What GetEpApi gives.
inline const Api* ep_table = nullptr;

inline constexpr Entry<0, Status*(EpFactory*, const HardwareDevice*, const void*, const void*, EpDevice**), ep_table>
    CreateEpDevice;
inline constexpr Entry<3, Status*(GraphSupport*, const Node*), ep_table> EpGraphSupportInfo_AddSingleNode;
inline constexpr Entry<5, Status*(EpDevice*, const MemoryInfo*), ep_table> EpDevice_AddAllocatorInfo;

// What the runtime calls on a provider, as of kProviderVersion. Members that start as null are optional. Each struct
// ends in room for those that later versions add, in case a runtime looks for one without asking for the version.

struct Allocator {
  uint32_t version;
  void* (*Alloc)(Allocator*, size_t bytes);
  void (*Free)(Allocator*, void*);
  const MemoryInfo* (*Info)(const Allocator*);
  void* (*Reserve)(Allocator*, size_t bytes);
  void* GetStats = nullptr;
  void* AllocOnStream = nullptr;
  void* later[32] = {};
};

struct Ep {
  uint32_t ort_version_supported;
  const char* (*GetName)(const Ep*);
  Status* (*GetCapability)(Ep*, const Graph*, GraphSupport*);
  Status* (*Compile)(Ep*, const Graph**, const Node**, size_t, void**, Node**);
  void (*ReleaseNodeComputeInfos)(Ep*, void**, size_t);
  void* later[32] = {};
};

struct EpFactory {
  uint32_t ort_version_supported;
  const char* (*GetName)(const EpFactory*);
  const char* (*GetVendor)(const EpFactory*);
  Status* (*GetSupportedDevices)(EpFactory*, const HardwareDevice* const*, size_t, EpDevice**, size_t, size_t*);
  Status* (*CreateEp)(EpFactory*, const HardwareDevice* const*, const void*, size_t, const void*, const void*, Ep**);
  void (*ReleaseEp)(EpFactory*, Ep*);
  uint32_t (*GetVendorId)(const EpFactory*);
  const char* (*GetVersion)(const EpFactory*);
  void* ValidateCompiledModelCompatibilityInfo = nullptr;
  Status* (*CreateAllocator)(EpFactory*, const MemoryInfo*, const void*, Allocator**);
  void (*ReleaseAllocator)(EpFactory*, Allocator*);
  Status* (*CreateDataTransfer)(EpFactory*, void**);
  bool (*IsStreamAware)(const EpFactory*);
  void* CreateSyncStreamForDevice = nullptr;
  void* later[32] = {};
};

}  // namespace ort_strategy::abi

// The package's own execution provider, which any ONNX Runtime from 1.23 on loads as a plug-in.
//
// It claims the nodes of its domain and owns their values. It has no stream and copies nothing: every node puts its
// work on torch's current stream, from the calling thread. So one provider serves every GPU.
#include <cstring>

#include "cuda/values.h"

namespace ort_strategy {

const Domain kDomain{"ort_strategy.cuda", "OrtStrategyExecutionProvider"};

namespace cuda {
namespace {

// No maker of devices has it, so ONNX Runtime never takes our values for another provider's memory.
constexpr uint32_t kVendor = 0x4f525453;

abi::MemoryInfo* memory = nullptr;
abi::Allocator allocator = allocator_of_values([](const abi::Allocator*) -> const abi::MemoryInfo* { return memory; });

void claim_nodes(const abi::Graph* graph, abi::GraphSupport* support) {
  size_t count;
  check(abi::Graph_GetNumNodes(graph, &count));
  std::vector<const abi::Node*> nodes(count);
  if (count > 0) check(abi::Graph_GetNodes(graph, nodes.data(), count));
  for (const abi::Node* node : nodes) {
    const char* domain;
    check(abi::Node_GetDomain(node, &domain));
    if (std::strcmp(domain, kDomain.name) == 0) check(abi::EpGraphSupportInfo_AddSingleNode(support, node));
  }
}

abi::Ep provider{
    .ort_version_supported = abi::kProviderVersion,
    .GetName = [](auto) { return kDomain.provider; },
    .GetCapability = [](auto, auto graph, auto support) { return as_status([&] { claim_nodes(graph, support); }); },
    .Compile = [](auto...) { return abi::CreateStatus(abi::kFail, "this provider fuses no nodes"); },
    .ReleaseNodeComputeInfos = [](auto...) {},
};

// A provider must name some hardware. ONNX Runtime finds the CPU everywhere, and GPUs only on some systems.
abi::Status* offer_device(abi::EpFactory* factory, const abi::HardwareDevice* const* hardware, size_t count,
                          abi::EpDevice** devices, size_t capacity, size_t* offered) noexcept {
  return as_status([&] {
    *offered = 0;
    for (const abi::HardwareDevice* each : std::span(hardware, count)) {
      if (capacity == 0 || abi::HardwareDevice_Type(each) != abi::kHardwareCpu) continue;
      check(abi::CreateEpDevice(factory, each, nullptr, nullptr, devices));
      check(abi::EpDevice_AddAllocatorInfo(*devices, memory));
      *offered = 1;
      return;
    }
  });
}

template <class T>
abi::Status* give(T** destination, std::type_identity_t<T*> value) noexcept {
  *destination = value;
  return nullptr;
}

abi::EpFactory factory{
    .ort_version_supported = abi::kProviderVersion,
    .GetName = [](auto) { return kDomain.provider; },
    .GetVendor = [](auto) { return "ort-strategy"; },
    .GetSupportedDevices = offer_device,
    .CreateEp = [](auto, auto, auto, auto, auto, auto, abi::Ep** result) { return give(result, &provider); },
    .ReleaseEp = [](auto...) {},
    .GetVendorId = [](auto) { return kVendor; },
    .GetVersion = [](auto) { return "1.0.0"; },
    .CreateAllocator = [](auto, auto, auto, abi::Allocator** result) { return give(result, &allocator); },
    .ReleaseAllocator = [](auto...) {},
    .CreateDataTransfer = [](auto, void** result) { return give(result, nullptr); },
    .IsStreamAware = [](auto) { return false; },
};

}  // namespace

// What onnxruntime.register_execution_provider_library calls.
ORT_STRATEGY_EXPORT abi::Status* CreateEpFactories(const char*, const abi::ApiBase* base, const void*,
                                                   abi::EpFactory** factories, size_t capacity, size_t* count) {
  abi::connect(base);
  return as_status([&] {
    require(base->GetApi(abi::kProviderVersion) && capacity > 0, "this ONNX Runtime cannot load the provider");
    abi::ep_table = abi::GetEpApi();
    if (!memory)
      check(abi::CreateMemoryInfo_V2(kDomain.name, abi::kMemoryOfGpu, kVendor, 0, abi::kDefaultMemory, 0,
                                     abi::kDeviceAllocator, &memory));
    *factories = &factory;
    *count = 1;
  });
}

ORT_STRATEGY_EXPORT abi::Status* ReleaseEpFactory(abi::EpFactory*) { return nullptr; }

}  // namespace cuda
}  // namespace ort_strategy

#include "ort/custom_op.h"

#include <climits>
#include <list>
#include <utility>

namespace ort_strategy {
namespace {

struct Registered : abi::CustomOp {
  const char* name;
  Signature signature;
  AnyNode* (*create)(const Attributes&);
};

const Registered& registered(const abi::CustomOp* op) { return *static_cast<const Registered*>(op); }

std::list<Registered>& registry() {
  static auto* const operators = new std::list<Registered>;  // Never destroyed: sessions may outlive static objects.
  return *operators;
}

using Op = const abi::CustomOp*;

constexpr abi::CustomOp kCallbacks{
    .version = abi::kVersion,
    .CreateKernel = nullptr,
    .GetName = [](Op op) { return registered(op).name; },
    .GetExecutionProviderType = [](Op) { return kDomain.provider; },
    .GetInputType = [](Op op, size_t index) { return registered(op).signature.inputs[index].type; },
    .GetInputTypeCount = [](Op op) { return registered(op).signature.inputs.size(); },
    .GetOutputType = [](Op op, size_t index) { return registered(op).signature.outputs[index].type; },
    .GetOutputTypeCount = [](Op op) { return registered(op).signature.outputs.size(); },
    .KernelCompute = nullptr,
    .KernelDestroy = [](void* node) { delete static_cast<AnyNode*>(node); },
    .GetInputCharacteristic = [](Op op, size_t index) { return registered(op).signature.inputs[index].arity; },
    .GetOutputCharacteristic = [](Op op, size_t index) { return registered(op).signature.outputs[index].arity; },
    .GetInputMemoryType = [](Op op,
                             size_t index) { return static_cast<int>(registered(op).signature.inputs[index].memory); },
    .GetVariadicInputMinArity = [](Op) { return 0; },
    .GetVariadicInputHomogeneity = [](Op) { return 0; },
    .GetVariadicOutputMinArity = [](Op) { return 0; },
    .GetVariadicOutputHomogeneity = [](Op) { return 0; },
    .CreateKernelV2 = [](Op op, const abi::Api*, const abi::KernelInfo* info,
                         void** node) { return as_status([&] { *node = registered(op).create(Attributes(info)); }); },
    .KernelComputeV2 =
        [](void* node, abi::KernelContext* context) {
          return as_status([&] { static_cast<const AnyNode*>(node)->run(context); });
        },
    .InferOutputShapeFn = nullptr,
    .GetStartVersion = [](Op) { return 1; },
    .GetEndVersion = [](Op) { return INT_MAX; },
};

abi::Domain* create_domain() {
  abi::Domain* domain;
  check(abi::CreateCustomOpDomain(kDomain.name, &domain));
  for (const Registered& op : registry()) check(abi::CustomOpDomain_Add(domain, &op));
  return domain;
}

}  // namespace

void register_operator(const char* name, Signature signature, AnyNode* (*create)(const Attributes&)) {
  registry().push_back({kCallbacks, name, std::move(signature), create});
}

// What SessionOptions.register_custom_ops_library calls.
ORT_STRATEGY_EXPORT abi::Status* RegisterCustomOps(abi::SessionOptions* options, const abi::ApiBase* base) {
  abi::connect(base);
  return as_status([&] {
    static abi::Domain* const domain = create_domain();  // Sessions borrow it, so it lives as long as the process.
    check(abi::AddCustomOpDomain(options, domain));
  });
}

}  // namespace ort_strategy

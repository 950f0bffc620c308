// Everything that calls ONNX Runtime, or is called by it.
#include "operator.h"

#include <climits>
#include <exception>
#include <list>
#include <new>
#include <stdexcept>

namespace ort_strategy {
namespace {

bool succeeded(abi::Status* status) {
  if (status) abi::ReleaseStatus(status);
  return !status;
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
  }
}

template <class Entry, class Sequence>
bool read_sequence(Entry entry, const abi::KernelInfo* info, const char* name, Sequence& value) {
  size_t length = 0;
  if (!succeeded(entry(info, name, nullptr, &length))) return false;
  value.resize(length);
  if (length > 0) check(entry(info, name, value.data(), &length));
  return true;
}

size_t count_of(const auto& entry, const abi::KernelContext* context) {
  size_t count;
  check(entry(context, &count));
  return count;
}

void* data_of(const abi::Value* value) {
  void* data;
  check(abi::GetTensorMutableData(value, &data));
  return data;
}

Tensor<void> tensor_of(const abi::Value* value) {
  Tensor<void> tensor{{Type::kAny, {}}, nullptr};
  if (!value) return tensor;

  struct Description {
    abi::TypeAndShape* info = nullptr;
    ~Description() { abi::ReleaseTensorTypeAndShapeInfo(info); }
  } description;
  size_t rank;
  check(abi::GetTensorTypeAndShape(value, &description.info));
  check(abi::GetTensorElementType(description.info, &tensor.type));
  check(abi::GetDimensionsCount(description.info, &rank));
  tensor.shape.resize(rank);
  if (rank > 0) check(abi::GetDimensions(description.info, tensor.shape.data(), rank));
  tensor.data = data_of(value);
  return tensor;
}

struct Registered : abi::CustomOp {
  binding::Definition definition;
  binding::Signature signature;
};

const Registered& registered(const abi::CustomOp* op) { return *static_cast<const Registered*>(op); }

std::list<Registered>& registry() {
  static auto* const operators = new std::list<Registered>;  // Never destroyed: sessions may outlive static objects.
  return *operators;
}

// The kernel of one node of a graph.
class Node {
 public:
  Node(const binding::Definition& definition, const Attributes& attributes)
      : definition_(definition),
        threads_(std::max<int64_t>(attributes.get<int64_t>("threads", 1), 1)),
        on_torch_threads_(attributes.get<int64_t>("on_torch_threads", 0)),
        kernel_(definition.create(attributes)) {}
  Node(const Node&) = delete;
  ~Node() { definition_.destroy(kernel_); }

  void run(abi::KernelContext* context) const {
    binding::Call call(context);
    definition_.run(kernel_, on_torch_threads_ ? Threads::of_torch(threads_) : Threads::of_session(context, threads_),
                    call);
  }

 private:
  const binding::Definition& definition_;
  int64_t threads_;
  bool on_torch_threads_;
  void* kernel_;
};

using Op = const abi::CustomOp*;

constexpr abi::CustomOp kCallbacks{
    .version = abi::kVersion,
    .CreateKernel = nullptr,
    .GetName = [](Op op) { return registered(op).definition.name; },
    .GetExecutionProviderType = [](Op) { return "CPUExecutionProvider"; },
    .GetInputType = [](Op op, size_t index) { return registered(op).signature.inputs[index].type; },
    .GetInputTypeCount = [](Op op) { return registered(op).signature.inputs.size(); },
    .GetOutputType = [](Op op, size_t index) { return registered(op).signature.outputs[index].type; },
    .GetOutputTypeCount = [](Op op) { return registered(op).signature.outputs.size(); },
    .KernelCompute = nullptr,
    .KernelDestroy = [](void* node) { delete static_cast<Node*>(node); },
    .GetInputCharacteristic = [](Op op, size_t index) { return registered(op).signature.inputs[index].arity; },
    .GetOutputCharacteristic = [](Op op, size_t index) { return registered(op).signature.outputs[index].arity; },
    .GetInputMemoryType = [](Op, size_t) { return 0; },
    .GetVariadicInputMinArity = [](Op) { return 0; },
    .GetVariadicInputHomogeneity = [](Op) { return 0; },
    .GetVariadicOutputMinArity = [](Op) { return 0; },
    .GetVariadicOutputHomogeneity = [](Op) { return 0; },
    .CreateKernelV2 =
        [](Op op, const abi::Api*, const abi::KernelInfo* info, void** node) {
          return as_status([&] { *node = new Node(registered(op).definition, Attributes(info)); });
        },
    .KernelComputeV2 =
        [](void* node, abi::KernelContext* context) {
          return as_status([&] { static_cast<const Node*>(node)->run(context); });
        },
    .InferOutputShapeFn = nullptr,
    .GetStartVersion = [](Op) { return 1; },
    .GetEndVersion = [](Op) { return INT_MAX; },
};

abi::Domain* create_domain() {
  abi::Domain* domain;
  check(abi::CreateCustomOpDomain("ort_strategy", &domain));
  for (const Registered& op : registry()) check(abi::CustomOpDomain_Add(domain, &op));
  return domain;
}

}  // namespace

void check(abi::Status* status) {
  if (!status) return;
  const std::runtime_error error(abi::GetErrorMessage(status));
  abi::ReleaseStatus(status);
  throw error;
}

void fail(const char* message) { throw std::invalid_argument(message); }

void fail_index(int64_t index, int64_t size) {
  throw std::out_of_range("index out of range: " + std::to_string(index) + " is not in [0, " + std::to_string(size) +
                          ")");
}

bool Attributes::read(const char* name, int64_t& value) const {
  return succeeded(abi::KernelInfoGetAttribute_int64(info_, name, &value));
}

bool Attributes::read(const char* name, float& value) const {
  return succeeded(abi::KernelInfoGetAttribute_float(info_, name, &value));
}

bool Attributes::read(const char* name, std::string& value) const {
  if (!read_sequence(abi::KernelInfoGetAttribute_string, info_, name, value)) return false;
  value.pop_back();  // The length counted the terminator.
  return true;
}

bool Attributes::read(const char* name, std::vector<int64_t>& value) const {
  return read_sequence(abi::KernelInfoGetAttributeArray_int64, info_, name, value);
}

bool Attributes::read(const char* name, std::vector<float>& value) const {
  return read_sequence(abi::KernelInfoGetAttributeArray_float, info_, name, value);
}

void Attributes::fail_missing(const char* name) {
  throw std::invalid_argument(std::string("the attribute '") + name + "' is missing or has the wrong type");
}

void* allocate_output(abi::KernelContext* context, size_t index, const Shape& shape, Type type) {
  if (index >= count_of(abi::KernelContext_GetOutputCount, context)) return nullptr;
  abi::Value* value;
  check(abi::KernelContext_GetOutput(context, index, shape.data(), shape.size(), &value));
  if (!value) return nullptr;
  require(type == Type::kAny || tensor_of(value).type == type, "an output is declared with the wrong element type");
  return data_of(value);
}

namespace binding {

void Signature::add_input(Type type, abi::Arity arity) { inputs.push_back({type, arity}); }
void Signature::add_output(Type type, abi::Arity arity) { outputs.push_back({type, arity}); }

Tensor<void> Call::next_tensor() {
  const size_t index = input_++;
  const abi::Value* value = nullptr;
  if (index < count_of(abi::KernelContext_GetInputCount, context_)) {
    check(abi::KernelContext_GetInput(context_, index, &value));
  }
  return tensor_of(value);
}

Strided<void> Call::next_view() {
  const Tensor<void> buffer = next_tensor(), layout = next_tensor();
  return view_of(buffer, buffer.type == Type::kAny || layout.type == Type::kAny ? nullptr : &layout);
}

Inputs Call::remaining_inputs() {
  Inputs inputs;
  for (const size_t count = count_of(abi::KernelContext_GetInputCount, context_); input_ < count;) {
    inputs.push_back(next_tensor());
  }
  return inputs;
}

Outputs Call::remaining_outputs() {
  Outputs outputs;
  for (const size_t count = count_of(abi::KernelContext_GetOutputCount, context_); output_ < count;) {
    outputs.push_back(next_output<Output<void>>());
  }
  return outputs;
}

void register_operator(const Definition& definition) {
  registry().push_back({kCallbacks, definition, {}});
  definition.declare(registry().back().signature);
}

}  // namespace binding

// What SessionOptions.register_custom_ops_library calls.
extern "C" __attribute__((visibility("default"))) abi::Status* RegisterCustomOps(abi::SessionOptions* options,
                                                                                 const abi::ApiBase* base) {
  // Every runtime that the package supports has this version.
  [[maybe_unused]] static const abi::Api* const table = abi::table = base->GetApi(abi::kVersion);
  return as_status([&] {
    static abi::Domain* const domain = create_domain();  // Sessions borrow it, so it lives as long as the process.
    check(abi::AddCustomOpDomain(options, domain));
  });
}

}  // namespace ort_strategy

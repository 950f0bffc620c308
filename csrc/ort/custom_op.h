// Offers classes to ONNX Runtime as the custom operators of one library.
#pragma once

#include <vector>

#include "ort/attributes.h"
#include "ort/errors.h"

namespace ort_strategy {

struct Domain {
  const char* name;
  const char* provider;  // The execution provider that runs its operators.
};

// Each library defines its own.
extern const Domain kDomain;

struct Slot {
  abi::Type type;
  abi::Arity arity;
  abi::Memory memory = abi::Memory::kOfProvider;
};

struct Signature {
  std::vector<Slot> inputs, outputs;

  void add_input(abi::Type type, abi::Arity arity) { inputs.push_back({type, arity}); }
  void add_output(abi::Type type, abi::Arity arity) { outputs.push_back({type, arity}); }
};

// One node of a graph. Several threads may run it at once.
struct AnyNode {
  virtual ~AnyNode() = default;
  virtual void run(abi::KernelContext* context) const = 0;
};

void register_operator(const char* name, Signature signature, AnyNode* (*create)(const Attributes&));

// `Node` is made from its attributes, and has `run` and a static `declare(Signature&)`.
template <class Node>
void register_operator(const char* name) {
  Signature signature;
  Node::declare(signature);
  register_operator(name, signature, [](const Attributes& attributes) -> AnyNode* { return new Node(attributes); });
}

inline size_t count_of(const auto& entry, const abi::KernelContext* context) {
  size_t count;
  check(entry(context, &count));
  return count;
}

inline void* data_of(const abi::Value* value) {
  void* data;
  check(abi::GetTensorMutableData(value, &data));
  return data;
}

}  // namespace ort_strategy

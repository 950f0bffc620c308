// Turns a class into an ONNX Runtime operator of the domain "ort_strategy":
//
//   struct Scale {
//     float factor;
//     explicit Scale(const Attributes& attributes) : factor(attributes.get<float>("factor")) {}
//     void operator()(Threads threads, Tensor<float> x, Output<float> y) const { ... }
//   };
//   const Operator<Scale> scale("Scale");
//
// The parameters after `Threads` are the node's inputs and outputs, in order:
//
//   Tensor<T>, Strided<T>, or std::optional of either   one input (two for a view); T = void accepts any type
//   Output<T>, OptionalOutput<T>                        one output
//   Inputs, Outputs                                     all that remain; no optional one may come before them
//
// A class with no attributes needs no constructor. Several threads may run one kernel at once.
#pragma once

#include <optional>
#include <string>
#include <utility>

#include "errors.h"
#include "scratch.h"
#include "tensor.h"
#include "threads.h"

namespace ort_strategy {

// T is int64_t, float, std::string, std::vector<int64_t> or std::vector<float>.
class Attributes {
 public:
  explicit Attributes(const abi::KernelInfo* info) : info_(info) {}

  template <class T>
  T get(const char* name) const {
    T value{};
    if (!read(name, value)) fail_missing(name);
    return value;
  }

  template <class T>
  T get(const char* name, T fallback) const {
    read(name, fallback);
    return fallback;
  }

 private:
  bool read(const char* name, int64_t& value) const;
  bool read(const char* name, float& value) const;
  bool read(const char* name, std::string& value) const;
  bool read(const char* name, std::vector<int64_t>& value) const;
  bool read(const char* name, std::vector<float>& value) const;
  [[noreturn]] static void fail_missing(const char* name);

  const abi::KernelInfo* info_;
};

namespace binding {

struct Slot {
  Type type;
  abi::Arity arity;
};

struct Signature {
  std::vector<Slot> inputs, outputs;

  void add_input(Type type, abi::Arity arity);
  void add_output(Type type, abi::Arity arity);
};

// Hands out the inputs and outputs of one run of a node, in order. An input that is left out has the type kAny.
class Call {
 public:
  explicit Call(abi::KernelContext* context) : context_(context) {}

  Tensor<void> next_tensor();
  Strided<void> next_view();
  Inputs remaining_inputs();
  Outputs remaining_outputs();

  template <class O>
  O next_output() {
    return O(context_, output_++);
  }

 private:
  abi::KernelContext* context_;
  size_t input_ = 0, output_ = 0;
};

// How each type of parameter appears in the schema, and how it gets its value.
template <class P>
struct Parameter;

template <class T>
struct Parameter<Tensor<T>> {
  static void declare(Signature& signature, abi::Arity arity = abi::Arity::kRequired) {
    signature.add_input(type_of<T>(), arity);
  }
  static Tensor<T> take(Call& call) {
    Tensor<void> tensor = call.next_tensor();
    return {{tensor.type, std::move(tensor.shape)}, static_cast<const T*>(tensor.data)};
  }
};

template <class T>
struct Parameter<Strided<T>> {
  static void declare(Signature& signature, abi::Arity arity = abi::Arity::kRequired) {
    signature.add_input(type_of<T>(), arity);
    signature.add_input(Type::kInt64, abi::Arity::kOptional);
  }
  static Strided<T> take(Call& call) {
    Strided<void> view = call.next_view();
    return {{view.type, std::move(view.shape)}, static_cast<const T*>(view.data), std::move(view.strides)};
  }
};

template <class P>
struct Parameter<std::optional<P>> {
  static void declare(Signature& signature) { Parameter<P>::declare(signature, abi::Arity::kOptional); }
  static std::optional<P> take(Call& call) {
    P input = Parameter<P>::take(call);
    if (input.type == Type::kAny) return std::nullopt;
    return input;
  }
};

template <>
struct Parameter<Inputs> {
  static void declare(Signature& signature) { signature.add_input(Type::kAny, abi::Arity::kVariadic); }
  static Inputs take(Call& call) { return call.remaining_inputs(); }
};

template <class T>
struct Parameter<Output<T>> {
  static void declare(Signature& signature) { signature.add_output(type_of<T>(), abi::Arity::kRequired); }
  static Output<T> take(Call& call) { return call.next_output<Output<T>>(); }
};

template <class T>
struct Parameter<OptionalOutput<T>> {
  static void declare(Signature& signature) { signature.add_output(type_of<T>(), abi::Arity::kOptional); }
  static OptionalOutput<T> take(Call& call) { return call.next_output<OptionalOutput<T>>(); }
};

template <>
struct Parameter<Outputs> {
  static void declare(Signature& signature) { signature.add_output(Type::kAny, abi::Arity::kVariadic); }
  static Outputs take(Call& call) { return call.remaining_outputs(); }
};

// An operator with its C++ type erased.
struct Definition {
  const char* name;
  void (*declare)(Signature&);
  void* (*create)(const Attributes&);
  void (*run)(const void* kernel, Threads, Call&);
  void (*destroy)(void* kernel);
};

void register_operator(const Definition& definition);

template <class Kernel, class... Parameters>
Definition define(const char* name, void (Kernel::*)(Threads, Parameters...) const) {
  return {
      name,
      [](Signature& signature) { (Parameter<std::decay_t<Parameters>>::declare(signature), ...); },
      []([[maybe_unused]] const Attributes& attributes) -> void* {
        if constexpr (std::is_constructible_v<Kernel, const Attributes&>)
          return new Kernel(attributes);
        else
          return new Kernel();
      },
      [](const void* kernel, Threads threads, Call& call) {
        // Only braces promise to evaluate from left to right.
        struct Invocation {
          Invocation(const Kernel& kernel, Threads threads, std::decay_t<Parameters>&&... arguments) {
            kernel(threads, std::move(arguments)...);
          }
        };
        Invocation{*static_cast<const Kernel*>(kernel), threads, Parameter<std::decay_t<Parameters>>::take(call)...};
      },
      [](void* kernel) { delete static_cast<Kernel*>(kernel); },
  };
}

}  // namespace binding

template <class Kernel>
struct Operator {
  explicit Operator(const char* name) { binding::register_operator(binding::define(name, &Kernel::operator())); }
};

}  // namespace ort_strategy

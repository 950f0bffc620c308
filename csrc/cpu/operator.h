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

#include "cpu/scratch.h"
#include "cpu/tensor.h"
#include "cpu/threads.h"
#include "ort/custom_op.h"

namespace ort_strategy {

namespace binding {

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

// The kernel of one node of a graph, and the threads that it may use.
template <class Kernel, class... Parameters>
class Node : public AnyNode {
 public:
  explicit Node(const Attributes& attributes)
      : threads_(std::max<int64_t>(attributes.get<int64_t>("threads", 1), 1)),
        on_torch_threads_(attributes.get<int64_t>("on_torch_threads", 0)),
        kernel_(create(attributes)) {}

  static void declare(Signature& signature) { (Parameter<Parameters>::declare(signature), ...); }

  void run(abi::KernelContext* context) const override {
    // Only braces promise to evaluate from left to right.
    struct Invocation {
      Invocation(const Kernel& kernel, Threads threads, Parameters&&... arguments) {
        kernel(threads, std::move(arguments)...);
      }
    };
    Call call(context);
    const Threads threads = on_torch_threads_ ? Threads::of_torch(threads_) : Threads::of_session(context, threads_);
    Invocation{kernel_, threads, Parameter<Parameters>::take(call)...};
  }

 private:
  static Kernel create([[maybe_unused]] const Attributes& attributes) {
    if constexpr (std::is_constructible_v<Kernel, const Attributes&>)
      return Kernel(attributes);
    else
      return Kernel();
  }

  int64_t threads_;
  bool on_torch_threads_;
  Kernel kernel_;
};

template <class Kernel, class... Parameters>
void define(const char* name, void (Kernel::*)(Threads, Parameters...) const) {
  register_operator<Node<Kernel, std::decay_t<Parameters>...>>(name);
}

}  // namespace binding

template <class Kernel>
struct Operator {
  explicit Operator(const char* name) { binding::define(name, &Kernel::operator()); }
};

}  // namespace ort_strategy

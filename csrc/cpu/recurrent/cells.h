// One step of each kind of recurrent layer, for a vector of neighbouring hidden units. Gates are in torch's order.
#pragma once

#include "cpu/vector_math.h"

namespace ort_strategy {

// Those units in a row that is made of several parts, such as gates.
template <class T>
struct Units {
  T* first;
  int64_t part_stride, lanes;

  Floats operator[](int part) const {
    return lanes == kLanes ? load(first + part * part_stride) : load_partial(first + part * part_stride, lanes);
  }
  void set(int part, Floats x) const {
    lanes == kLanes ? store(first + part * part_stride, x) : store_partial(first + part * part_stride, x, lanes);
  }
};

using ReadUnits = Units<const float>;
using WrittenUnits = Units<float>;

// `forward` takes what the input and the hidden state each add to the gates, and advances the state.
//
// `backward` takes the gradient of the new state, and leaves there what reaches the old one other than by the gates.
// It writes the gradient of the hidden state's terms only if `kTermsDiffer`. Otherwise that is the input's.

struct LstmCell {
  static constexpr int kGates = 4, kStates = 2, kSaved = 5;
  static constexpr bool kTermsDiffer = false;

  static void forward(ReadUnits input, ReadUnits hidden, WrittenUnits state, WrittenUnits saved) {
    const Floats in = sigmoid(input[0] + hidden[0]), forget = sigmoid(input[1] + hidden[1]);
    const Floats candidate = tanh(input[2] + hidden[2]), out = sigmoid(input[3] + hidden[3]), old = state[1];
    const Floats cell = forget * old + in * candidate;
    int part = 0;
    for (const Floats x : {in, forget, candidate, out, old}) saved.set(part++, x);
    state.set(0, out * tanh(cell));
    state.set(1, cell);
  }

  static void backward(ReadUnits saved, ReadUnits, WrittenUnits state, WrittenUnits input, WrittenUnits) {
    const Floats in = saved[0], forget = saved[1], candidate = saved[2], out = saved[3], old = saved[4];
    const Floats squashed = tanh(forget * old + in * candidate);
    const Floats d_hidden = state[0], d_cell = state[1] + d_hidden * out * (1 - squashed * squashed);
    input.set(0, d_cell * candidate * (1 - in) * in);
    input.set(1, d_cell * old * (1 - forget) * forget);
    input.set(2, d_cell * in * (1 - candidate * candidate));
    input.set(3, d_hidden * squashed * (1 - out) * out);
    state.set(0, Floats{});
    state.set(1, d_cell * forget);
  }
};

struct GruCell {
  static constexpr int kGates = 3, kStates = 1, kSaved = 4;
  static constexpr bool kTermsDiffer = true;

  static void forward(ReadUnits input, ReadUnits hidden, WrittenUnits state, WrittenUnits saved) {
    const Floats reset = sigmoid(input[0] + hidden[0]), update = sigmoid(input[1] + hidden[1]);
    const Floats candidate = tanh(input[2] + reset * hidden[2]);
    int part = 0;
    for (const Floats x : {reset, update, candidate, hidden[2]}) saved.set(part++, x);
    state.set(0, (state[0] - candidate) * update + candidate);
  }

  static void backward(ReadUnits saved, ReadUnits previous, WrittenUnits state, WrittenUnits input,
                       WrittenUnits hidden) {
    const Floats reset = saved[0], update = saved[1], candidate = saved[2], d_hidden = state[0];
    const Floats d_candidate = d_hidden * (1 - update) * (1 - candidate * candidate);
    for (const WrittenUnits terms : {input, hidden}) {
      terms.set(0, d_candidate * saved[3] * (1 - reset) * reset);
      terms.set(1, d_hidden * (previous[0] - candidate) * (1 - update) * update);
    }
    input.set(2, d_candidate);
    hidden.set(2, d_candidate * reset);
    state.set(0, d_hidden * update);
  }
};

template <bool kIsRelu>
struct ElmanCell {
  static constexpr int kGates = 1, kStates = 1, kSaved = 1;
  static constexpr bool kTermsDiffer = false;

  static void forward(ReadUnits input, ReadUnits hidden, WrittenUnits state, WrittenUnits saved) {
    const Floats sum = input[0] + hidden[0], y = kIsRelu ? maximum(sum, Floats{}) : tanh(sum);
    saved.set(0, y);
    state.set(0, y);
  }

  static void backward(ReadUnits saved, ReadUnits, WrittenUnits state, WrittenUnits input, WrittenUnits) {
    const Floats y = saved[0];
    input.set(0, kIsRelu ? (y <= 0 ? Floats{} : state[0]) : state[0] * (1 - y * y));
    state.set(0, Floats{});
  }
};

}  // namespace ort_strategy

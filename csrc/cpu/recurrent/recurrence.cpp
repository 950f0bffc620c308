// The part of a recurrent layer that goes step by step, in one direction. ops/recurrence.py describes the operands.
// Sequences do not depend on each other, so each thread takes some through all their steps, and never waits.
#include <string>
#include <variant>

#include "cpu/gemm/gemm.h"
#include "cpu/operator.h"
#include "cpu/recurrent/cells.h"

namespace ort_strategy {
namespace {

// Neighbouring sequences at one step.
struct Step {
  int64_t first_sequence, first_row, count;
};

// Where each step's rows are. Longer sequences come first, as in torch's PackedSequence.
class Schedule {
 public:
  Schedule(const std::optional<Tensor<int64_t>>& batch_sizes, int64_t rows, int64_t sequences)
      : sequences_(sequences), starts_{0} {
    const int64_t steps = batch_sizes ? batch_sizes->count() : rows / std::max<int64_t>(sequences, 1);
    for (int64_t step = 0; step < steps; ++step) {
      const int64_t size = batch_sizes ? batch_sizes->data[step] : sequences;
      require(0 <= size && size <= (step ? batch_size(step - 1) : sequences), "the batch sizes do not decrease");
      starts_.push_back(starts_.back() + size);
    }
    require(starts_.back() == rows, "the batch sizes do not add up to the number of rows");
  }

  // Calls `body(step)` for each step in turn, with the sequences split among the threads by their lengths.
  template <class Body>
  void run(Threads threads, bool backwards, const Body& body) const {
    const int64_t steps = std::ssize(starts_) - 1, tasks = std::min(threads.count(), sequences_);
    threads.for_each(tasks, [&](int64_t task) {
      const int64_t first = boundary(task, tasks), end = boundary(task + 1, tasks);
      for (int64_t turn = 0; turn < steps; ++turn) {
        const int64_t step = backwards ? steps - 1 - turn : turn, count = std::min(batch_size(step), end) - first;
        if (count > 0) body(Step{first, starts_[step] + first, count});
      }
    });
  }

 private:
  int64_t batch_size(int64_t step) const { return starts_[step + 1] - starts_[step]; }

  // The fewest leading sequences that hold `task / tasks` of the rows.
  int64_t boundary(int64_t task, int64_t tasks) const {
    int64_t sequence = 0, length = std::ssize(starts_) - 1;
    for (int64_t rows = 0; rows * tasks < starts_.back() * task; rows += length, ++sequence) {
      while (batch_size(length - 1) <= sequence) --length;
    }
    return sequence;
  }

  int64_t sequences_;
  std::vector<int64_t> starts_;
};

// The sizes of a layer, and where a vector of its units is.
struct Layer {
  int64_t sequences, width;

  template <class Cell>
  static Layer of(const Extent& state, const Extent& weight) {
    require(state.rank() == 3 && state.size(0) == Cell::kStates, "a recurrent state has the wrong shape");
    require(weight.shape == Shape{Cell::kGates * state.size(2), state.size(2)},
            "a recurrent weight has the wrong shape");
    return {state.size(1), state.size(2)};
  }

  template <class T>
  Units<T> in_row(T* rows, int64_t parts, int64_t row, int64_t unit) const {
    return {rows + row * parts * width + unit, width, std::min<int64_t>(kLanes, width - unit)};
  }

  WrittenUnits in_state(float* state, int64_t sequence, int64_t unit) const {
    return {state + sequence * width + unit, sequences * width, std::min<int64_t>(kLanes, width - unit)};
  }
};

// The weight that every step multiplies by, packed once.
class StepWeight {
 public:
  StepWeight(Matrix weight, int64_t depth, int64_t columns, bool bfloat16)
      : packed_(depth, columns), depth_(depth), columns_(columns), bfloat16_(bfloat16) {
    bfloat16 ? packed_.pack(HalfMatrix::of(weight), depth, columns) : packed_.pack(weight, depth, columns);
  }

  void multiply_rows(int64_t count, const float* rows, Result result) const {
    const ProductSize size{count, columns_, depth_};
    const Matrix left{rows, {depth_}};
    bfloat16_ ? multiply(size, HalfMatrix::of(left), packed_, result) : multiply(size, left, packed_, result);
  }

 private:
  PackedMatrix packed_;
  int64_t depth_, columns_;
  bool bfloat16_;
};

struct Settings {
  std::variant<LstmCell, GruCell, ElmanCell<false>, ElmanCell<true>> cell;
  bool reverse, bfloat16;

  explicit Settings(const Attributes& attributes)
      : reverse(attributes.get<int64_t>("reverse")), bfloat16(attributes.get<int64_t>("bfloat16", 0)) {
    const auto name = attributes.get<std::string>("cell");
    if (name == "gru")
      cell = GruCell{};
    else if (name == "rnn_tanh")
      cell = ElmanCell<false>{};
    else if (name == "rnn_relu")
      cell = ElmanCell<true>{};
    else
      require(name == "lstm", "there is no such recurrent cell");
  }
};

struct Recurrence : Settings {
  using Settings::Settings;

  void operator()(Threads threads, Tensor<float> input_terms, Tensor<float> initial, Tensor<float> weight,
                  std::optional<Tensor<float>> bias, std::optional<Tensor<int64_t>> batch_sizes, Output<float> output,
                  Output<float> final_output, Output<float> previous_output, Output<float> saved_output) const {
    const auto run = [&]<class Cell>(Cell) {
      const Layer layer = Layer::of<Cell>(initial, weight);
      const int64_t rows = input_terms.size(0), width = layer.width, gates = Cell::kGates * width;
      require(input_terms.shape == Shape{rows, gates} && (!bias || bias->count() == gates),
              "Recurrence needs a term for each gate");
      const Schedule schedule(batch_sizes, rows, layer.sequences);
      float *const y = output.allocate({rows, width}), *const previous = previous_output.allocate({rows, width});
      float* const saved = saved_output.allocate({rows, Cell::kSaved * width});
      float* const state = final_output.allocate(initial.shape);
      std::copy_n(initial.data, initial.count(), state);
      const StepWeight packed(Matrix{weight.data, {width}}.transposed(), width, gates, bfloat16);
      const Scratch<float> hidden_terms(layer.sequences * gates);

      schedule.run(threads.for_work(ProductSize{rows, gates, width}.work() + rows * gates), reverse, [&](Step step) {
        const float* const hidden = state + step.first_sequence * width;
        float* const terms = hidden_terms.data() + step.first_sequence * gates;
        std::copy_n(hidden, step.count * width, previous + step.first_row * width);
        packed.multiply_rows(step.count, hidden, {terms, {gates}, bias ? bias->data : nullptr});
        for (int64_t i = 0, row = step.first_row; i < step.count; ++i, ++row) {
          for (int64_t unit = 0; unit < width; unit += kLanes) {
            Cell::forward(layer.in_row(input_terms.data, Cell::kGates, row, unit),
                          layer.in_row<const float>(terms, Cell::kGates, i, unit),
                          layer.in_state(state, step.first_sequence + i, unit),
                          layer.in_row(saved, Cell::kSaved, row, unit));
          }
        }
        std::copy_n(hidden, step.count * width, y + step.first_row * width);
      });
    };
    std::visit(run, cell);
  }
};

struct RecurrenceGradient : Settings {
  using Settings::Settings;

  void operator()(Threads threads, Tensor<float> d_output, Tensor<float> d_final, Tensor<float> weight,
                  Tensor<float> previous, Tensor<float> saved, std::optional<Tensor<int64_t>> batch_sizes,
                  Output<float> d_input_output, Output<float> d_hidden_output, Output<float> d_initial) const {
    const auto run = [&]<class Cell>(Cell) {
      const Layer layer = Layer::of<Cell>(d_final, weight);
      const int64_t rows = d_output.size(0), width = layer.width, gates = Cell::kGates * width;
      require(d_output.shape == Shape{rows, width} && previous.shape == d_output.shape &&
                  saved.shape == Shape{rows, Cell::kSaved * width},
              "RecurrenceGradient needs what Recurrence gave");
      const Schedule schedule(batch_sizes, rows, layer.sequences);
      float* const d_input_terms = d_input_output.allocate({rows, gates});
      float* const own_terms = d_hidden_output.allocate({rows, Cell::kTermsDiffer ? gates : 0});
      float* const d_hidden_terms = Cell::kTermsDiffer ? own_terms : d_input_terms;
      float* const d_state = d_initial.allocate(d_final.shape);
      std::copy_n(d_final.data, d_final.count(), d_state);
      const StepWeight packed({weight.data, {width}}, gates, width, bfloat16);

      schedule.run(threads.for_work(ProductSize{rows, width, gates}.work() + rows * gates), !reverse, [&](Step step) {
        for (int64_t i = 0, row = step.first_row; i < step.count; ++i, ++row) {
          for (int64_t unit = 0; unit < width; unit += kLanes) {
            const WrittenUnits state = layer.in_state(d_state, step.first_sequence + i, unit);
            state.set(0, state[0] + layer.in_row(d_output.data, 1, row, unit)[0]);
            Cell::backward(layer.in_row(saved.data, Cell::kSaved, row, unit), layer.in_row(previous.data, 1, row, unit),
                           state, layer.in_row(d_input_terms, Cell::kGates, row, unit),
                           layer.in_row(d_hidden_terms, Cell::kGates, row, unit));
          }
        }
        packed.multiply_rows(step.count, d_hidden_terms + step.first_row * gates,
                             Result{d_state + step.first_sequence * width, {width}}.accumulating());
      });
    };
    std::visit(run, cell);
  }
};

const Operator<Recurrence> recurrence("Recurrence");
const Operator<RecurrenceGradient> recurrence_gradient("RecurrenceGradient");

}  // namespace
}  // namespace ort_strategy

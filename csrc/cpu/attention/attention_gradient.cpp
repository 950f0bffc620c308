#include "cpu/attention/attention.h"

namespace ort_strategy {
namespace {

struct Operands {
  const Strided<float>&gradient, &query, &key, &value;
};

// Backpropagates blocks of queries through one key head, and sums up what they give its keys and values.
class KeyHeadGradient {
 public:
  KeyHeadGradient(const AttentionProblem& p, Operands operands, int64_t batch, int64_t key_head)
      : p_(p),
        operands_(operands),
        keys_transposed_(p.size, p.keys),
        values_transposed_(p.value_size, p.keys),
        keys_(p.keys, p.size),
        block_rows_(kQueriesPerBlock, std::max(p.size, p.value_size)),
        probabilities_(kQueriesPerBlock * p.score_stride()),
        score_gradients_(kQueriesPerBlock * p.score_stride()),
        key_sums_(p.keys * p.size),
        value_sums_(p.keys * p.value_size) {
    const Matrix keys = head_of(operands.key, batch, key_head);
    keys_.pack(keys, p.keys, p.size);
    keys_transposed_.pack(keys.transposed(), p.size, p.keys);
    values_transposed_.pack(head_of(operands.value, batch, key_head).transposed(), p.value_size, p.keys);
    std::fill_n(key_sums_.data(), p.keys * p.size, 0.0f);
    std::fill_n(value_sums_.data(), p.keys * p.value_size, 0.0f);
  }

  void add(const QueryBlock& block, Result query_gradient) {
    Matrix queries = head_of(operands_.query, block.batch, block.head);
    Matrix gradient = head_of(operands_.gradient, block.batch, block.head);
    queries.rows.picks = gradient.rows.picks = query_gradient.rows.picks = block.queries;
    const int64_t stride = p_.score_stride(), padded = round_up(block.keys, kLanes);
    const Matrix probabilities{probabilities_.data(), {stride}}, score_gradients{score_gradients_.data(), {stride}};

    multiply({block.count, padded, p_.size}, queries, keys_transposed_, {probabilities_.data(), {stride}});
    multiply({block.count, padded, p_.value_size}, gradient, values_transposed_, {score_gradients_.data(), {stride}});
    differentiate_softmax(block);
    multiply({block.count, p_.size, block.keys}, score_gradients, keys_, query_gradient);
    accumulate(block, score_gradients, queries, p_.size, key_sums_.data());
    accumulate(block, probabilities, gradient, p_.value_size, value_sums_.data());
  }

  void write(Result key_gradient, Result value_gradient) const {
    for (int64_t key = 0; key < p_.keys; ++key) {
      std::copy_n(key_sums_.data() + key * p_.size, p_.size, key_gradient.row(key));
      std::copy_n(value_sums_.data() + key * p_.value_size, p_.value_size, value_gradient.row(key));
    }
  }

 private:
  // From the products and the gradient of the dropped probabilities, makes those probabilities and the products'
  // gradient.
  void differentiate_softmax(const QueryBlock& block) const {
    float factors[kQueriesPerBlock], means[kQueriesPerBlock];
    p_.exponentiate(block, probabilities_.data(), factors);
    const ScoreDropout dropout = p_.dropout;
    const int64_t stride = p_.score_stride(), end = block.keys;
    const Scratch<float> kept(kQueriesPerBlock * stride);
    for (int64_t i = 0; i < block.count; ++i) {
      const uint64_t start = p_.row_start(block, i);
      Floats sums{};
      for (int64_t key = 0, at = i * stride; key < end; key += kLanes, at += kLanes) {
        const Floats dropped = load(&probabilities_[at]) * factors[i] * dropout.factors(start + key);
        store(&kept[at], dropped);
        sums = fma(dropped, load(&score_gradients_[at]), sums);
      }
      means[i] = horizontal_sum(sums) * factors[i];
    }
    const float scale = p_.scale();
    for (int64_t i = 0; i < block.count; ++i) {
      for (int64_t key = 0, at = i * stride; key < end; key += kLanes, at += kLanes) {
        const Floats dropped = load(&kept[at]);
        store(&score_gradients_[at],
              (dropped * load(&score_gradients_[at]) - load(&probabilities_[at]) * means[i]) * scale);
        store(&probabilities_[at], dropped);
      }
    }
  }

  // sums += weights.T @ rows
  void accumulate(const QueryBlock& block, Matrix weights, Matrix rows, int64_t width, float* sums) {
    block_rows_.pack(rows, block.count, width);
    multiply({block.keys, width, block.count}, weights.transposed(), block_rows_, Result{sums, {width}}.accumulating());
  }

  const AttentionProblem& p_;
  Operands operands_;
  PackedMatrix keys_transposed_, values_transposed_, keys_, block_rows_;
  Scratch<float> probabilities_, score_gradients_, key_sums_, value_sums_;
};

// An output that several tasks contribute to. Each part writes a copy of its own, and they are added up in order.
class Parts {
 public:
  Parts(Output<float> output, const Shape& shape, int64_t parts)
      : count_(element_count(shape)), parts_(parts), total_(output.allocate(shape)), others_((parts - 1) * count_) {}

  float* operator[](int64_t part) const { return part == 0 ? total_ : others_.data() + (part - 1) * count_; }

  void add_up(Threads threads) const {
    threads.parallel_for(count_, parts_ - 1, [&](int64_t begin, int64_t end) {
      for (int64_t part = 1; part < parts_; ++part) {
        std::transform(total_ + begin, total_ + end, (*this)[part] + begin, total_ + begin, std::plus());
      }
    });
  }

 private:
  int64_t count_, parts_;
  float* total_;
  Scratch<float> others_;
};

// Given the gradient [batch, heads, queries, value size] of Attention's output, those of its query, key and value, each
// as [batch, length, heads, size]. Queries whose gradient is zero and keys that are hidden cost nothing, and get zeros.
struct AttentionGradient {
  AttentionSettings settings;
  explicit AttentionGradient(const Attributes& attributes) : settings(attributes) {}

  void operator()(Threads threads, Strided<float> gradient, Strided<float> query, Strided<float> key,
                  Strided<float> value, std::optional<Strided<void>> mask, std::optional<Tensor<int64_t>> seed,
                  Output<float> query_output, Output<float> key_output, Output<float> value_output) const {
    const AttentionProblem p(settings, threads, query, key, value, mask, seed);
    require(gradient.shape == Shape{p.batches, p.heads, p.queries, p.value_size},
            "attention's gradient must have the shape of its output");
    threads = threads.for_work(p.work());
    const int64_t parts = p.parts_per_key_head(threads);
    float* const query_gradient = query_output.allocate({p.batches, p.queries, p.heads, p.size});
    const Parts key_gradient(key_output, {p.batches, p.keys, p.key_heads, p.size}, parts);
    const Parts value_gradient(value_output, {p.batches, p.keys, p.key_heads, p.value_size}, parts);

    threads.for_each(p.batches * p.key_heads * parts, [&](int64_t task) {
      const int64_t batch = task / parts / p.key_heads, key_head = task / parts % p.key_heads, part = task % parts;
      KeyHeadGradient sums(p, {gradient, query, key, value}, batch, key_head);
      const Scratch<int64_t> active(p.queries);
      for (int64_t head = key_head * p.heads_per_key(); head < (key_head + 1) * p.heads_per_key(); ++head) {
        const Result result = head_in(query_gradient, batch, head, p.queries, p.heads, p.size);
        const Matrix incoming = head_of(gradient, batch, head);
        int64_t count = 0;
        for (int64_t row = 0; row < p.queries; ++row) {
          if (parts > 1 && (head * p.blocks_per_head() + row / kQueriesPerBlock) % parts != part) continue;
          if (any_nonzero(incoming.row(row), p.value_size, incoming.columns.stride)) {
            active[count++] = row;
          } else {
            std::fill_n(result.row(row), p.size, 0.0f);
          }
        }
        for (int64_t first = 0; first < count; first += kQueriesPerBlock) {
          const int64_t height = std::min(kQueriesPerBlock, count - first);
          sums.add({batch, head, &active[first], height, p.visible_keys(batch, head, &active[first], height)}, result);
        }
      }
      sums.write(head_in(key_gradient[part], batch, key_head, p.keys, p.key_heads, p.size),
                 head_in(value_gradient[part], batch, key_head, p.keys, p.key_heads, p.value_size));
    });
    key_gradient.add_up(threads);
    value_gradient.add_up(threads);
  }
};

const Operator<AttentionGradient> attention_gradient("AttentionGradient");

}  // namespace
}  // namespace ort_strategy

#include "cpu/attention/attention.h"

#include <numeric>

namespace ort_strategy {
namespace {

// softmax(scale * query @ key.T + mask) @ value, as [batch, queries, heads, value size].
struct Attention {
  AttentionSettings settings;
  explicit Attention(const Attributes& attributes) : settings(attributes) {}

  void operator()(Threads threads, Strided<float> query, Strided<float> key, Strided<float> value,
                  std::optional<Strided<void>> mask, std::optional<Tensor<int64_t>> seed, Output<float> output) const {
    const AttentionProblem p(settings, threads, query, key, value, mask, seed);
    float* const attended = output.allocate({p.batches, p.queries, p.heads, p.value_size});
    if (p.batches * p.queries * p.heads * p.value_size == 0) return;

    threads = threads.for_work(p.work());
    const int64_t parts = p.parts_per_key_head(threads), stride = p.score_stride();
    threads.for_each(p.batches * p.key_heads * parts, [&](int64_t task) {
      const int64_t batch = task / parts / p.key_heads, key_head = task / parts % p.key_heads;
      PackedMatrix keys(p.size, p.keys), values(p.keys, p.value_size);
      keys.pack(head_of(key, batch, key_head).transposed(), p.size, p.keys);
      values.pack(head_of(value, batch, key_head), p.keys, p.value_size);
      // In torch a NaN or an infinity spreads even from a hidden key.
      const bool skips_hidden = (mask || settings.causal) && keys.all_finite() && values.all_finite();
      const Scratch<float> scores(kQueriesPerBlock * stride);

      for (int64_t unit = task % parts; unit < p.heads_per_key() * p.blocks_per_head(); unit += parts) {
        const int64_t head = key_head * p.heads_per_key() + unit / p.blocks_per_head();
        const int64_t first = unit % p.blocks_per_head() * kQueriesPerBlock;
        int64_t queries[kQueriesPerBlock];
        std::iota(queries, queries + kQueriesPerBlock, first);
        QueryBlock block{batch, head, queries, std::min(kQueriesPerBlock, p.queries - first), p.keys};
        if (skips_hidden) block.keys = p.visible_keys(batch, head, queries, block.count);

        const Matrix rows = head_of(query, batch, head).from(first, 0);
        multiply({block.count, round_up(block.keys, kLanes), p.size}, rows, keys, {scores.data(), {stride}});
        normalise(p, block, scores.data());
        const Result result = head_in(attended, batch, head, p.queries, p.heads, p.value_size).from(first, 0);
        multiply({block.count, p.value_size, block.keys}, {scores.data(), {stride}}, values, result);
      }
    });
  }

  // Turns products into probabilities, with dropout applied.
  static void normalise(const AttentionProblem& p, const QueryBlock& block, float* scores) {
    float factors[kQueriesPerBlock];
    p.exponentiate(block, scores, factors);
    const ScoreDropout dropout = p.dropout;
    for (int64_t i = 0; i < block.count; ++i) {
      float* row = scores + i * p.score_stride();
      const uint64_t start = p.row_start(block, i);
      for (int64_t key = 0, end = block.keys; key < end; key += kLanes) {
        store(row + key, load(row + key) * factors[i] * dropout.factors(start + key));
      }
    }
  }
};

const Operator<Attention> attention("Attention");

}  // namespace
}  // namespace ort_strategy

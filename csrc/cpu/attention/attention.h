// What the forward and backward kernels of scaled dot-product attention share.
//
// Both take a block of queries at a time and hold its scores against all the keys it can see. So memory is linear in
// the length, the softmax is exact, and backward needs nothing from forward but its inputs.
#pragma once

#include <optional>

#include "cpu/gemm/gemm.h"
#include "cpu/operator.h"
#include "cpu/random.h"

namespace ort_strategy {

inline constexpr int64_t kQueriesPerBlock = 8 * kTileRows;

struct AttentionSettings {
  float scale, dropout;
  bool causal;

  explicit AttentionSettings(const Attributes& attributes)
      : scale(attributes.get<float>("scale")),
        dropout(attributes.get<float>("dropout", 0.0f)),
        causal(attributes.get<int64_t>("causal", 0)) {
    require(0 <= dropout && dropout <= 1, "attention's dropout must be between 0 and 1");
  }
};

// One head of a [batch, heads, length, size] view.
inline Matrix head_of(const Strided<float>& view, int64_t batch, int64_t head) {
  return {view.data + batch * view.strides[0] + head * view.strides[1], {view.strides[2]}, {view.strides[3]}};
}

// One head of a contiguous [batch, length, heads, size] output.
inline Result head_in(float* output, int64_t batch, int64_t head, int64_t length, int64_t heads, int64_t size) {
  return {output + (batch * length * heads + head) * size, {heads * size}};
}

class ScoreDropout {
 public:
  ScoreDropout(float p, const std::optional<Tensor<int64_t>>& seed)
      : drops_(p > 0), kept_scale_(p < 1 ? 1 / (1 - p) : 0), mask_(seed ? seed->scalar() : 0, p) {
    require(seed || !drops_, "attention with dropout needs a seed");
  }

  // What the probabilities from `position` on are multiplied by.
  Floats factors(uint64_t position) const {
    if (!drops_) return splat(1);
    return mask_.keep(position) ? splat(kept_scale_) : Floats{};
  }

 private:
  bool drops_;
  float kept_scale_;
  DropoutMask mask_;
};

// Some queries of one head, and how many of the keys they are scored against.
struct QueryBlock {
  int64_t batch, head;
  const int64_t* queries;
  int64_t count, keys;
};

// One run's operands: query [batch, heads, queries, size], key [batch, key heads, keys, size], value
// [batch, key heads, keys, value size], and a bool or additive mask that broadcasts to [batch, heads, queries, keys].
class AttentionProblem {
 public:
  AttentionProblem(const AttentionSettings& settings, Threads threads, const Strided<float>& query,
                   const Strided<float>& key, const Strided<float>& value, const std::optional<Strided<void>>& mask,
                   const std::optional<Tensor<int64_t>>& seed);

  const int64_t batches, heads, key_heads, queries, keys, size, value_size;
  const ScoreDropout dropout;

  float scale() const { return settings_.scale; }
  int64_t heads_per_key() const { return heads / key_heads; }
  int64_t blocks_per_head() const { return ceil_div(queries, kQueriesPerBlock); }
  int64_t work() const { return batches * heads * ProductSize{queries, keys, size + value_size + 32}.work(); }

  // The distance between rows of scores: whole vectors, and an odd number of cache lines so that they share no sets.
  int64_t score_stride() const { return round_up(keys, 32) + 16; }

  // A task is the queries that share one key head or, where those are too few for the threads, a part of them.
  int64_t parts_per_key_head(Threads threads) const;

  // The keys from this one on are hidden from all of these queries.
  int64_t visible_keys(int64_t batch, int64_t head, const int64_t* queries, int64_t count) const;

  // Turns each row of products into exp(score - peak), padded with zeros to whole vectors, and writes the factors that
  // make probabilities of them. A query that sees no key gets zeros.
  void exponentiate(const QueryBlock& block, float* scores, float* factors) const;

  // The position of a row's first score among all the scores, which is what dropout draws by.
  uint64_t row_start(const QueryBlock& block, int64_t row) const {
    return static_cast<uint64_t>((block.batch * heads + block.head) * queries + block.queries[row]) * keys;
  }

 private:
  // Where a query's row of the mask starts, in elements, and its number among the distinct rows.
  int64_t mask_offset(int64_t batch, int64_t head, int64_t query) const;
  int64_t mask_row(int64_t batch, int64_t head, int64_t query) const;
  void find_mask_ends(Threads threads);
  void apply_mask(int64_t offset, int64_t count, float* row) const;

  AttentionSettings settings_;
  std::optional<Strided<void>> mask_;  // Of rank 4, with size 1 and stride 0 along every axis it is broadcast over.
  Scratch<int64_t> mask_ends_;         // For each distinct row, one past the last key it does not hide.
};

}  // namespace ort_strategy

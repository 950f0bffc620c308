#include "cpu/attention/attention.h"
#include "cpu/vector_math.h"

namespace ort_strategy {
namespace {

std::optional<Strided<void>> collapsed(std::optional<Strided<void>> mask, const Shape& scores) {
  if (!mask) return mask;
  require(mask->type == Type::kBool || mask->type == Type::kFloat32, "attention's mask must be bool or float32");
  require(mask->rank() <= 4, "attention's mask has too many dimensions");
  mask->strides.insert(mask->strides.begin(), 4 - mask->rank(), 0);
  mask->shape.insert(mask->shape.begin(), 4 - mask->rank(), 1);
  for (int axis = 0; axis < 4; ++axis) {
    int64_t &size = mask->shape[axis], &stride = mask->strides[axis];
    require(size == scores[axis] || size == 1, "attention's mask does not broadcast to the scores");
    if (size == 1) stride = 0;
    if (stride == 0) size = 1;
  }
  return mask;
}

template <class T>
int64_t end_of_visible(const T* row, int64_t stride, int64_t end, T hidden) {
  while (end > 0 && row[(end - 1) * stride] == hidden) --end;
  return end;
}

// Hiding adds -inf, as torch does, so that a NaN score stays one.
float as_addend(uint8_t visible) { return visible ? 0 : -kInfinity; }
float as_addend(float addend) { return addend; }

template <class T>
void add_mask(const T* __restrict mask, int64_t stride, int64_t count, float scale, float* __restrict row) {
  for (int64_t key = 0; key < count; ++key) row[key] = row[key] * scale + as_addend(mask[key * stride]);
}

}  // namespace

AttentionProblem::AttentionProblem(const AttentionSettings& settings, Threads threads, const Strided<float>& query,
                                   const Strided<float>& key, const Strided<float>& value,
                                   const std::optional<Strided<void>>& mask, const std::optional<Tensor<int64_t>>& seed)
    : batches(query.size(0)),
      heads(query.size(1)),
      key_heads(key.size(1)),
      queries(query.size(2)),
      keys(key.size(2)),
      size(query.size(3)),
      value_size(value.size(3)),
      dropout(settings.dropout, seed),
      settings_(settings),
      mask_(collapsed(mask, {batches, heads, queries, keys})),
      mask_ends_(mask_ ? mask_->count() / mask_->size(3) : 0) {
  require(query.rank() == 4 && key.shape == Shape{batches, key_heads, keys, size} &&
              value.shape == Shape{batches, key_heads, keys, value_size},
          "attention's query, key and value have shapes that do not fit together");
  require(key_heads > 0 ? heads % key_heads == 0 : heads == 0, "attention's heads must be a multiple of its key heads");
  if (mask_ && batches * heads * queries > 0) find_mask_ends(threads);
}

int64_t AttentionProblem::mask_offset(int64_t batch, int64_t head, int64_t query) const {
  return batch * mask_->strides[0] + head * mask_->strides[1] + query * mask_->strides[2];
}

int64_t AttentionProblem::mask_row(int64_t batch, int64_t head, int64_t query) const {
  const Shape& shape = mask_->shape;
  return (std::min(batch, shape[0] - 1) * shape[1] + std::min(head, shape[1] - 1)) * shape[2] +
         std::min(query, shape[2] - 1);
}

void AttentionProblem::find_mask_ends(Threads threads) {
  const Shape& shape = mask_->shape;
  const int64_t stride = mask_->strides[3];
  threads.parallel_for(shape[0] * shape[1] * shape[2], keys, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const int64_t offset = mask_offset(row / shape[2] / shape[1], row / shape[2] % shape[1], row % shape[2]);
      mask_ends_[row] =
          mask_->type == Type::kBool
              ? end_of_visible<uint8_t>(static_cast<const uint8_t*>(mask_->data) + offset, stride, keys, 0)
              : end_of_visible(static_cast<const float*>(mask_->data) + offset, stride, keys, -kInfinity);
    }
  });
}

int64_t AttentionProblem::parts_per_key_head(Threads threads) const {
  const int64_t tasks = batches * key_heads;
  if (tasks % threads.count() == 0) return 1;
  return std::max<int64_t>(1, std::min(ceil_div(3 * threads.count(), tasks), heads_per_key() * blocks_per_head()));
}

int64_t AttentionProblem::visible_keys(int64_t batch, int64_t head, const int64_t* queries, int64_t count) const {
  int64_t most = 1;  // Even a query that sees nothing gets one score, through which a NaN in it shows.
  for (int64_t i = 0; i < count; ++i) {
    const int64_t end = mask_ ? mask_ends_[mask_row(batch, head, queries[i])] : keys;
    most = std::max(most, settings_.causal ? std::min(end, queries[i] + 1) : end);
  }
  return std::min(most, keys);
}

void AttentionProblem::apply_mask(int64_t offset, int64_t count, float* row) const {
  const int64_t stride = mask_->strides[3];
  if (mask_->type == Type::kBool) {
    add_mask(static_cast<const uint8_t*>(mask_->data) + offset, stride, count, settings_.scale, row);
  } else {
    add_mask(static_cast<const float*>(mask_->data) + offset, stride, count, settings_.scale, row);
  }
}

// Each pass covers the whole block, so that the latency of one row's reduction hides behind the next row's work.
void AttentionProblem::exponentiate(const QueryBlock& block, float* scores, float* factors) const {
  const int64_t stride = score_stride(), padded = round_up(block.keys, kLanes);
  const auto end_of = [&](int64_t i) {
    return settings_.causal ? std::min(block.queries[i] + 1, block.keys) : block.keys;
  };
  for (int64_t i = 0; mask_ && i < block.count; ++i) {
    apply_mask(mask_offset(block.batch, block.head, block.queries[i]), end_of(i), scores + i * stride);
  }

  const float scale = mask_ ? 1 : settings_.scale;
  float peaks[kQueriesPerBlock];
  for (int64_t i = 0; i < block.count; ++i) {
    float* row = scores + i * stride;
    Floats highest = splat(-kInfinity);
    for (int64_t key = 0, end = end_of(i); key < end; key += kLanes) {
      const Floats x = first_lanes(std::min<int64_t>(end - key, kLanes)) ? load(row + key) * scale : splat(-kInfinity);
      store(row + key, x);
      highest = x > highest ? x : highest;  // A NaN is missed here, and reaches the sum.
    }
    const float peak = fold_lanes(highest, [](Floats a, Floats b) { return a > b ? a : b; })[0];
    peaks[i] = peak == -kInfinity ? 0 : peak;
  }

  for (int64_t i = 0; i < block.count; ++i) {
    float* row = scores + i * stride;
    const Floats peak = splat(peaks[i]);
    Floats sums{};
    int64_t key = 0;
    for (const int64_t end = end_of(i); key < end; key += kLanes) {
      const Floats weight = exp_nonpositive(load(row + key) - peak);
      store(row + key, weight);
      sums += weight;
    }
    for (; key < padded; key += kLanes) store(row + key, Floats{});
    const float sum = horizontal_sum(sums);
    factors[i] = sum == 0 ? 0 : 1 / sum;
  }
}

}  // namespace ort_strategy

// Copies operands into the order in which the tiles read them.
#include <cstring>

#include "cpu/gemm/gemm.h"

namespace ort_strategy {
namespace {

constexpr int kLine = 16;      // Floats in a cache line.
constexpr int kRowsAhead = 8;  // Rows are too short for the hardware to find the next one in time.

void prefetch(const float* start, int64_t count) {
  for (int64_t i = 0; i < count; i += kLine) __builtin_prefetch(start + i);
}

template <int kPanelColumns>
void pack_contiguous_rows(Matrix source, int64_t depth, int64_t columns, const Panels<kPanelColumns>& packed) {
  const int64_t whole = columns / kPanelColumns * kPanelColumns, last_width = packed.panel_width(whole);
  float* const panels = packed.panel(0);
  for (int64_t k = 0; k < depth; ++k) {
    const float* row = source.row(k);
    if (k + kRowsAhead < depth) prefetch(source.row(k + kRowsAhead), columns);
    for (int64_t column = 0; column < whole; column += kPanelColumns) {
      float* target = panels + column * depth + k * kPanelColumns;
      for (int i = 0; i < kPanelColumns; i += kLanes) store(target + i, load(row + column + i));
    }
    float* target = panels + whole * depth + k * last_width;
    int64_t column = whole;
    for (; column + kLanes <= columns; column += kLanes, target += kLanes) store(target, load(row + column));
    if (column < columns) store(target, load_partial(row + column, columns - column));
  }
}

template <int kPanelColumns>
void pack_contiguous_columns(Matrix source, int64_t depth, int64_t columns, const Panels<kPanelColumns>& packed) {
  for (int64_t first = 0; first < columns; first += kLanes) {
    const int64_t panel = first / kPanelColumns * kPanelColumns, width = packed.panel_width(panel);
    float* const target = packed.panel(panel) + (first - panel);
    const int64_t count = std::min<int64_t>(kLanes, columns - first);
    const float *current[kLanes], *next[kLanes];
    for (int i = 0; i < kLanes; ++i) {
      current[i] = source.data + source.columns[std::min(first + i, columns - 1)];
      next[i] = source.data + source.columns[std::min(first + kLanes + i, columns - 1)];
    }
    int64_t k = 0;
    for (; count == kLanes && k + kLanes <= depth; k += kLanes) {
      Floats square[kLanes];
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) {
        square[i] = load(current[i] + k);
        __builtin_prefetch(next[i] + k, 0, 2);
      }
      transpose(square);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) store(target + (k + i) * width, square[i]);
    }
    for (; k < depth; k += kLanes) {
      const int64_t height = std::min<int64_t>(kLanes, depth - k);
      Floats square[kLanes];
      for (int i = 0; i < kLanes; ++i) square[i] = i < count ? load_partial(current[i] + k, height) : Floats{};
      transpose(square);
      for (int i = 0; i < height; ++i) store(target + (k + i) * width, square[i]);
    }
  }
}

template <int kPanelColumns>
void pack_scattered(Matrix source, int64_t depth, int64_t columns, const Panels<kPanelColumns>& packed) {
  for (int64_t first = 0; first < columns; first += kPanelColumns) {
    float* target = packed.panel(first);
    const int64_t end = first + packed.panel_width(first);
    for (int64_t k = 0; k < depth; ++k) {
      const float* row = source.row(k);
      for (int64_t column = first; column < end; ++column)
        *target++ = column < columns ? row[source.columns[column]] : 0;
    }
  }
}

}  // namespace

template <int kPanelColumns>
void Panels<kPanelColumns>::pack(Matrix source, int64_t depth, int64_t columns) {
  depth_ = depth;
  width_ = round_up(columns, kLanes);
  if (depth == 0 || columns == 0) return;
  if (source.columns.contiguous()) return pack_contiguous_rows(source, depth, columns, *this);
  if (source.rows.contiguous()) return pack_contiguous_columns(source, depth, columns, *this);
  pack_scattered(source, depth, columns, *this);
}

template <int kPanelColumns>
bool Panels<kPanelColumns>::all_finite() const {
  Bits zeros_or_nans{};
  for (int64_t i = 0; i < depth_ * width_; i += kLanes) zeros_or_nans |= to_bits(load(memory_.data() + i) * 0.0f);
  return !any(from_bits(zeros_or_nans) != 0.0f);
}

template class Panels<kTileColumns>;
template class Panels<kSparseTileColumns>;

void pack_narrow_panels(Matrix source, int64_t depth, int64_t columns, float* panels, int64_t panel_stride) {
  const int64_t whole_panels = source.columns.contiguous() ? columns / kTileRows : 0;
  for (int64_t k = 0; k < depth; ++k) {
    const float* row = source.row(k);
    if (k + kRowsAhead < depth) prefetch(source.row(k + kRowsAhead), whole_panels * kTileRows + kLine - 1);
    float* target = panels + k * kTileRows;
    for (int64_t panel = 0; panel < whole_panels; ++panel) {
      std::memcpy(target + panel * panel_stride, row + panel * kTileRows, kTileRows * sizeof(float));
    }
    for (int64_t column = whole_panels * kTileRows; column < columns; ++column) {
      target[column / kTileRows * panel_stride + column % kTileRows] = row[source.columns[column]];
    }
  }
}

}  // namespace ort_strategy

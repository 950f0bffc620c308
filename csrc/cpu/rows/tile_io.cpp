#include "cpu/rows/tile_io.h"

#include <algorithm>

#include "cpu/half.h"

namespace ort_strategy {
namespace {

// The bits of a 16-bit float, and the functions that convert them.
template <Floats (*kWiden)(Bits), Bits (*kNarrow)(Floats)>
struct Half {
  uint16_t bits;
};
using Bfloat16 = Half<from_bfloat16, to_bfloat16>;
using Float16 = Half<from_float16, to_float16>;

template <class Element>
void convert(const Element* source, int64_t stride, int64_t count, float* result) {
  if (stride == 0) {
    std::fill_n(result, count, static_cast<float>(*source));
  } else if (stride == 1) {  // Apart from the next loop, so that the compiler vectorises it.
    for (int64_t i = 0; i < count; ++i) result[i] = static_cast<float>(source[i]);
  } else {
    for (int64_t i = 0; i < count; ++i) result[i] = static_cast<float>(source[i * stride]);
  }
}

template <auto kWiden, auto kNarrow>
void convert(const Half<kWiden, kNarrow>* source, int64_t stride, int64_t count, float* result) {
  int64_t i = 0;
  for (; stride == 1 && i + kLanes <= count; i += kLanes) {
    Vector<uint16_t> halves;
    std::memcpy(&halves, source + i, sizeof halves);
    store(result + i, kWiden(__builtin_convertvector(halves, Bits)));
  }
  for (; i < count; i += kLanes) {
    const int64_t lanes = std::min<int64_t>(kLanes, count - i);
    Bits halves{};
    for (int lane = 0; lane < lanes; ++lane) halves[lane] = source[(i + lane) * stride].bits;
    store_partial(result + i, kWiden(halves), lanes);
  }
}

template <auto kWiden, auto kNarrow>
void write_halves(const float* values, int64_t count, Half<kWiden, kNarrow>* result) {
  const auto write = [result](int64_t i, Floats x, int64_t lanes) {
    const auto halves = __builtin_convertvector(kNarrow(x), Vector<uint16_t>);
    std::memcpy(result + i, &halves, lanes * sizeof *result);
  };
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) write(i, load(values + i), kLanes);
  if (i < count) write(i, load_partial(values + i, count - i), count - i);
}

Floats load_some(const float* source, int64_t count) { return load_partial(source, count); }

template <auto kWiden, auto kNarrow>
Floats load_some(const Half<kWiden, kNarrow>* source, int64_t count) {
  Halves halves{};
  count == kLanes ? std::memcpy(&halves, source, sizeof halves) : std::memcpy(&halves, source, count * sizeof *source);
  return kWiden(__builtin_convertvector(halves, Bits));
}

// Reads a matrix whose columns are contiguous and `stride` apart.
template <class Element>
void read_transposed(const Element* source, int64_t stride, TileSize size, float* result) {
  for (int64_t row = 0; row < size.rows; row += kLanes) {
    const int64_t rows = std::min<int64_t>(kLanes, size.rows - row);
    for (int64_t column = 0; column < size.columns; column += kLanes) {
      const int64_t columns = std::min<int64_t>(kLanes, size.columns - column);
      Floats square[kLanes];
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) {
        square[i] = i < columns ? load_some(source + (column + i) * stride + row, rows) : Floats{};
      }
      transpose(square);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) {
        if (i < rows) store_partial(result + (row + i) * size.columns + column, square[i], columns);
      }
    }
  }
}

}  // namespace

TileReader::TileReader(const Strided<void>& view) : data_(view.data), type_(view.type) {
  for (int64_t axis = view.rank() - 1; axis >= 0; --axis) {
    const Axis next{view.shape[axis], view.strides[axis]};
    if (next.size == 1) continue;
    if (!axes_.empty() && next.stride == axes_.back().size * axes_.back().stride)
      axes_.back().size *= next.size;
    else
      axes_.push_back(next);
  }
  if (axes_.empty()) axes_.push_back({1, 0});
}

int64_t TileReader::offset_of(int64_t position) const {
  int64_t offset = 0;
  for (size_t axis = 0; axis + 1 < axes_.size(); ++axis) {
    offset += position % axes_[axis].size * axes_[axis].stride;
    position /= axes_[axis].size;
  }
  return offset + position * axes_.back().stride;
}

template <class Element>
void TileReader::gather(int64_t first, int64_t count, float* result) const {
  const Axis inner = axes_[0], outer = axes_.size() > 1 ? axes_[1] : Axis{1, 0};
  const int64_t end = first + count;
  // Divisions find the start of each plane of the two innermost axes. Within it, stepping is enough.
  while (first < end) {
    int64_t column = first % inner.size, offset = offset_of(first - column);
    for (int64_t row = first / inner.size % outer.size; row < outer.size && first < end; column = 0) {
      const Element* source = static_cast<const Element*>(data_) + offset + column * inner.stride;
      TileSize piece{1, std::min(inner.size - column, end - first)};
      if constexpr (std::is_same_v<Element, float> || std::is_class_v<Element>) {
        if (is_transposed() && piece.columns == inner.size)
          piece.rows = std::min(outer.size - row, (end - first) / inner.size);
        if (piece.rows > 1) read_transposed(source, inner.stride, piece, result);
      }
      if (piece.rows == 1) convert(source, inner.stride, piece.columns, result);
      first += piece.count(), result += piece.count(), row += piece.rows, offset += piece.rows * outer.stride;
    }
  }
}

Tile TileReader::read(int64_t first, TileSize size, float* spare) const {
  const Axis inner = axes_[0];
  if (type_ == Type::kFloat32 && (inner.stride == 0 || inner.stride == 1)) {
    const float* start = static_cast<const float*>(data_) + offset_of(first);
    const bool repeats = inner.stride == 0;
    if (axes_.size() == 1 || first % inner.size + size.count() <= inner.size)
      return {start, inner.stride * size.columns, repeats};
    // Or each row of the tile is a whole run, and all are in one plane.
    if (inner.size == size.columns && first % inner.size == 0 &&
        first / inner.size % axes_[1].size + size.rows <= axes_[1].size)
      return {start, axes_[1].stride, repeats};
  }
  switch (type_) {
    case Type::kFloat32:
      gather<float>(first, size.count(), spare);
      break;
    case Type::kFloat64:
      gather<double>(first, size.count(), spare);
      break;
    case Type::kBfloat16:
      gather<Bfloat16>(first, size.count(), spare);
      break;
    case Type::kFloat16:
      gather<Float16>(first, size.count(), spare);
      break;
    case Type::kBool:
    case Type::kUint8:
      gather<uint8_t>(first, size.count(), spare);
      break;
    case Type::kInt8:
      gather<int8_t>(first, size.count(), spare);
      break;
    case Type::kInt16:
      gather<int16_t>(first, size.count(), spare);
      break;
    case Type::kInt32:
      gather<int32_t>(first, size.count(), spare);
      break;
    case Type::kInt64:
      gather<int64_t>(first, size.count(), spare);
      break;
    default:
      fail("a row program cannot load this element type");
  }
  return {spare, size.columns, false};
}

void write_elements(const float* values, int64_t count, Type type, void* tensor, int64_t first) {
  switch (type) {
    case Type::kBfloat16:
      return write_halves(values, count, static_cast<Bfloat16*>(tensor) + first);
    case Type::kFloat16:
      return write_halves(values, count, static_cast<Float16*>(tensor) + first);
    case Type::kBool:
      std::transform(values, values + count, static_cast<uint8_t*>(tensor) + first, [](float x) { return x != 0.0f; });
      return;
    default:
      fail("a row program cannot store this element type");
  }
}

}  // namespace ort_strategy

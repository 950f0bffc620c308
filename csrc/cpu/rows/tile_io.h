// Moves tiles between tensors, of any layout and element type, and float32 registers.
#pragma once

#include <optional>

#include "cpu/rows/tile.h"
#include "cpu/rows/tile_prefetch.h"
#include "cpu/tensor.h"

namespace ort_strategy {

// Reads a view as the sequence of its elements in row-major order, however that is cut into rows.
class TileReader {
 public:
  explicit TileReader(const Strided<void>& view);

  // The longest stretch of the sequence that has one stride, or 0 if the whole sequence has.
  int64_t run_length() const { return axes_.size() > 1 ? axes_.front().size : 0; }

  // Whether neighbours in memory belong to successive runs, so that several runs are best read together.
  bool is_transposed() const { return axes_.size() > 1 && axes_[0].stride > 1 && axes_[1].stride == 1; }

  // The memory of the sequence, if it is contiguous.
  std::optional<Stream> stream() const {
    if (axes_.size() > 1 || axes_[0].stride != 1) return std::nullopt;
    return Stream{data_, element_size(type_)};
  }

  // The elements from position `first` on, as rows of the given size: in place if they allow it, else in `spare`.
  Tile read(int64_t first, TileSize size, float* spare) const;

 private:
  struct Axis {
    int64_t size, stride;
  };

  int64_t offset_of(int64_t position) const;
  template <class Element>
  void gather(int64_t first, int64_t count, float* result) const;

  const void* data_;
  Type type_;
  std::vector<Axis> axes_;  // Innermost first, and merged wherever two step through memory as one.
};

// Converts `count` floats into the elements of `tensor` from position `first` on.
void write_elements(const float* values, int64_t count, Type type, void* tensor, int64_t first);

}  // namespace ort_strategy

#include "cpu/scratch.h"

#include <algorithm>
#include <array>
#include <new>
#include <utility>

namespace ort_strategy {
namespace {

constexpr std::align_val_t kAlignment{64};

#ifdef ORT_STRATEGY_SANITIZE
constexpr size_t kLargestKept = 0;  // Blocks of the exact size let the sanitizer see an overrun.
#else
constexpr size_t kLargestKept = size_t{32} << 20;
#endif

struct Block {
  void* memory = nullptr;
  size_t bytes = 0;
};

void release(Block block) { ::operator delete(block.memory, kAlignment); }

class SpareBlocks {
 public:
  ~SpareBlocks() { std::for_each(blocks_.begin(), blocks_.end(), release); }

  Block take(size_t bytes) {
    Block* tightest = nullptr;
    for (Block& block : blocks_) {
      if (block.memory && block.bytes >= bytes && (!tightest || block.bytes < tightest->bytes)) tightest = &block;
    }
    if (tightest) return std::exchange(*tightest, {});
    // The new block replaces one that has been outgrown, so growing shapes do not pile up.
    if (bytes <= kLargestKept) release(std::exchange(*std::max_element(blocks_.begin(), blocks_.end(), smaller), {}));
    return {::operator new(bytes, kAlignment), bytes};
  }

  void put(Block block) {
    if (block.bytes > 0 && block.bytes <= kLargestKept) {
      std::swap(block, *std::min_element(blocks_.begin(), blocks_.end(), smaller));
    }
    release(block);
  }

 private:
  static bool smaller(const Block& a, const Block& b) { return a.bytes < b.bytes; }

  std::array<Block, 24> blocks_;
};

thread_local SpareBlocks spare;

}  // namespace

ScratchBlock::ScratchBlock(int64_t count, size_t element_size) {
  ptrdiff_t bytes;
  if (count < 0 || __builtin_mul_overflow(count, element_size, &bytes)) throw std::bad_alloc();
  const Block block = bytes > 0 ? spare.take(bytes) : Block{};
  memory_ = block.memory;
  bytes_ = block.bytes;
}

ScratchBlock::~ScratchBlock() { spare.put({memory_, bytes_}); }

}  // namespace ort_strategy

#pragma once

#include <cstdint>

#ifdef __linux__
#include <unistd.h>
#endif

namespace ort_strategy {

// Of one core. Only glibc tells, and not on Arm, so elsewhere this is a size that nearly every core has.
inline int64_t l2_cache_bytes() {
#ifdef _SC_LEVEL2_CACHE_SIZE
  if (const int64_t bytes = sysconf(_SC_LEVEL2_CACHE_SIZE); bytes > 0) return bytes;
#endif
  return 512 << 10;
}

}  // namespace ort_strategy

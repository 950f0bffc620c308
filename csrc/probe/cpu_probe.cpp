// Tells Python which kernel libraries are safe to load. Built for the baseline instruction set.
#if defined(__x86_64__)
#include <cpuid.h>
#endif

#include "platform/export.h"

// 0 if the CPU cannot multiply bfloat16, 1 if its vectors can, 2 if it has matrix units for that as well.
ORT_STRATEGY_EXPORT int ort_strategy_bfloat16_level() {
#if defined(__x86_64__)
  unsigned a, b, c, d;
  const bool vectors = __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a >> 5 & 1);
  const bool matrices = __get_cpuid_count(7, 0, &a, &b, &c, &d) && (d >> 22 & 1);
  return vectors ? 1 + matrices : 0;
#else
  return 0;
#endif
}

// 0 if the CPU has neither AVX2 nor AVX-512, 1 with AVX2, 2 with AVX-512 as well.
ORT_STRATEGY_EXPORT int ort_strategy_cpu_level() {
#if defined(__x86_64__)
  // These also check that the operating system saves the wide registers.
  __builtin_cpu_init();
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 0;
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  return avx512 ? 2 : 1;
#else
  return 0;
#endif
}

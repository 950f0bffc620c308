// Tells Python which kernel libraries are safe to load. Built for the baseline instruction set.

// 0 for the portable library alone, 1 with AVX2, 2 with AVX-512 as well.
extern "C" __attribute__((visibility("default"))) int ort_strategy_cpu_level() {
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

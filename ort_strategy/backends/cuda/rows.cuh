// What every generated kernel is compiled with. It includes nothing, so NVRTC needs no toolkit, and a host's compiler
// takes it once CUDA's built-in names are defined.

#define INLINE __device__ __forceinline__

// Neighbouring elements of a row. A single one stands for any number of equal ones.
template <int N>
struct Floats {
  float lanes[N];

  INLINE float operator[](int lane) const { return lanes[N == 1 ? 0 : lane]; }
};

template <int N, class Function>
INLINE Floats<N> each(Function function) {
  Floats<N> x;
#pragma unroll
  for (int lane = 0; lane < N; ++lane) x.lanes[lane] = function(lane);
  return x;
}

template <int N, int M>
INLINE Floats<N> spread(Floats<M> x) {
  return each<N>([&](int lane) { return x[lane]; });
}

// Element types

struct BFloat16 {
  unsigned short bits;

  BFloat16() = default;
  INLINE explicit BFloat16(float x) {
#if __CUDA_ARCH__ >= 800
    unsigned pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %1;" : "=r"(pair) : "f"(x));
    bits = pair >> 16;
#else
    const unsigned wide = __float_as_uint(x);
    bits = x != x ? 0x7fff : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
#endif
  }
  INLINE explicit operator float() const { return __uint_as_float(static_cast<unsigned>(bits) << 16); }
};

#ifdef __CUDA_ARCH__
struct Float16 {
  unsigned short bits;

  Float16() = default;
  INLINE explicit Float16(float x) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x)); }
  INLINE explicit operator float() const {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
  }
};
#endif

// Memory

template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Packet {
  T elements[N];
};

// `first` is aligned for the N elements.
template <int N, class T>
INLINE Floats<N> load(const T* __restrict__ first) {
  const Packet<T, N> packet = *reinterpret_cast<const Packet<T, N>*>(first);
  return each<N>([&](int lane) { return static_cast<float>(packet.elements[lane]); });
}

template <int N, class T, class Index>
INLINE Floats<N> gather(const T* __restrict__ first, Index stride) {
  return each<N>([&](int lane) { return static_cast<float>(first[lane * stride]); });
}

template <int N, class T>
INLINE void store(T* __restrict__ first, Floats<N> x) {
  Packet<T, N> packet;
#pragma unroll
  for (int lane = 0; lane < N; ++lane) packet.elements[lane] = static_cast<T>(x[lane]);
  *reinterpret_cast<Packet<T, N>*>(first) = packet;
}

// Arithmetic

INLINE float maximum(float a, float b) { return a != a || a > b ? a : b; }
INLINE float minimum(float a, float b) { return a != a || a < b ? a : b; }

// The generator of csrc/cpu/random.h, so a seed gives the same mask on either device.
struct DropoutMask {
  unsigned long long key;
  int last_dropped;

  INLINE DropoutMask(unsigned long long seed, float p)
      : last_dropped(static_cast<int>(static_cast<long long>(p * 2147483648.0f) - 1)) {
    seed += 0x9e3779b97f4a7c15ull;
    seed = (seed ^ (seed >> 30)) * 0xbf58476d1ce4e5b9ull;
    seed = (seed ^ (seed >> 27)) * 0x94d049bb133111ebull;
    key = seed ^ (seed >> 31);
  }

  INLINE float keep(unsigned long long index) const {
    const unsigned salt = static_cast<unsigned>(key >> 32) + static_cast<unsigned>(index >> 32) * 0x9e3779b9u;
    unsigned x = static_cast<unsigned>(index) ^ static_cast<unsigned>(key);
    x = (x ^ (x >> 17)) * 0xed5ad4bbu + salt;
    x = (x ^ (x >> 11)) * 0xac4c1b51u;
    x = (x ^ (x >> 15)) * 0x31848babu;
    return static_cast<int>(x >> 1) > last_dropped;
  }
};

// Reductions. Their order is fixed by the launch's shape, so a run can be repeated bit for bit. Every thread of the
// block must call those that go across threads.

struct Sum {
  INLINE static float identity() { return 0.0f; }
  INLINE static float of(float a, float b) { return a + b; }
};

struct Max {
  INLINE static float identity() { return __uint_as_float(0xff800000u); }
  INLINE static float of(float a, float b) { return maximum(a, b); }
};

template <class Reduction, int N>
INLINE void fold(float& so_far, Floats<N> x) {
  float part = x[0];
#pragma unroll
  for (int lane = 1; lane < N; ++lane) part = Reduction::of(part, x[lane]);
  so_far = Reduction::of(so_far, part);
}

template <int N>
INLINE void accumulate(Floats<N>& so_far, Floats<N> x) {
  so_far = each<N>([&](int lane) { return so_far[lane] + x[lane]; });
}

// A row has blockDim.x threads: a power of two, or whole warps.
template <class Reduction>
INLINE Floats<1> across_row(float x) {
#pragma unroll
  for (unsigned distance = 16; distance > 0; distance /= 2)
    if (distance < blockDim.x) x = Reduction::of(x, __shfl_xor_sync(0xffffffffu, x, distance));
  if (blockDim.x <= 32) return {x};

  __shared__ float of_warps[32];
  const unsigned warps = blockDim.x / 32, first = threadIdx.y * warps;
  if (threadIdx.x % 32 == 0) of_warps[first + threadIdx.x / 32] = x;
  __syncthreads();
  x = of_warps[first];
  for (unsigned warp = 1; warp < warps; ++warp) x = Reduction::of(x, of_warps[first + warp]);
  __syncthreads();
  return {x};
}

// Thread i of the first `columns` gets the sum over the threads whose number is i modulo `columns`.
template <int kMostThreads, int N>
INLINE Floats<N> down_block(Floats<N> x, unsigned columns) {
  __shared__ float shared[N][kMostThreads];
  const unsigned thread = threadIdx.y * blockDim.x + threadIdx.x;
  for (unsigned rows = blockDim.x * blockDim.y / columns; rows > 1; rows = (rows + 1) / 2) {
    const unsigned kept = (rows + 1) / 2 * columns;
#pragma unroll
    for (int lane = 0; lane < N; ++lane) shared[lane][thread] = x[lane];
    __syncthreads();
    if (thread + kept < rows * columns) accumulate(x, each<N>([&](int lane) { return shared[lane][thread + kept]; }));
    __syncthreads();
  }
  return x;
}

// Loads, stores, barriers and shuffles.

// Any byte but 0 is true, as in NumPy and PyTorch, though C++ allows only 1.
template <class T> __device__ __forceinline__ T load(const T* p) {
  if constexpr (same<T, bool>) return *(const unsigned char*)p != 0;
  else return *p;
}

template <class T, class V> __device__ __forceinline__ void store(T* p, V value) { *p = value; }

// The built-in type that moves BYTES in one instruction.
template <int BYTES> struct Word;
template <> struct Word<1> { using Type = unsigned char; };
template <> struct Word<2> { using Type = unsigned short; };
template <> struct Word<4> { using Type = unsigned; };
template <> struct Word<8> { using Type = uint2; };
template <> struct Word<16> { using Type = uint4; };

template <class T, int N> struct Vector { T at[N]; };

// Gives zeros unless it is `valid`. A branch around the conversions too would make each load wait for the last.
template <int N, class R, class T> __device__ __forceinline__ void load_vector(R* registers, const T* p, bool valid = true) {
  typename Word<N * sizeof(T)>::Type bits{};
  if (valid) bits = *(const decltype(bits)*)p;
  if constexpr (!same<R, T> && __is_class(T) && sizeof(T) == 2 && N > 1) {
    const auto v = bit_cast<Vector<unsigned, N / 2>>(bits);
#pragma unroll
    for (int i = 0; i < N; ++i) registers[i] = T::half(v.at[i / 2], i % 2);
  } else if constexpr (same<T, bool>) {
    const auto v = bit_cast<Vector<unsigned char, N>>(bits);
#pragma unroll
    for (int i = 0; i < N; ++i) registers[i] = v.at[i] != 0;
  } else {
    const auto v = bit_cast<Vector<T, N>>(bits);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if constexpr (same<R, T>) registers[i] = v.at[i];
      else registers[i] = widen(v.at[i]);
    }
  }
}

template <class T> struct Once { const T* p; };

// An address that is read once. Loads from it tell the caches to evict the line first.
template <class T> __device__ __forceinline__ auto once(const T* p) { return Once<T>{p}; }
template <class T> __device__ __forceinline__ T load(Once<T> at) {
  const auto bits = __ldcs((const typename Word<sizeof(T)>::Type*)at.p);
  if constexpr (same<T, bool>) return bits != 0;
  else return bit_cast<T>(bits);
}
template <int N, class R, class T> __device__ __forceinline__ void load_vector(R* registers, Once<T> at, bool valid = true) {
  typename Word<N * sizeof(T)>::Type bits{};
  if (valid) bits = __ldcs((const decltype(bits)*)at.p);
  load_vector<N>(registers, (const T*)&bits);
}

template <int N, class T, class R> __device__ __forceinline__ void store_vector(T* p, const R* registers) {
  using Bits = typename Word<N * sizeof(T)>::Type;
  if constexpr (!same<R, T> && __is_class(T) && sizeof(T) == 2 && N > 1) {
    Vector<unsigned, N / 2> v;
#pragma unroll
    for (int i = 0; i < N / 2; ++i) v.at[i] = T::two(registers[2 * i], registers[2 * i + 1]);
    *(Bits*)p = bit_cast<Bits>(v);
  } else {
    Vector<T, N> v;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if constexpr (same<R, T>) v.at[i] = registers[i];
      else v.at[i] = cast<T>(registers[i]);
    }
    *(Bits*)p = bit_cast<Bits>(v);
  }
}

__device__ __forceinline__ char* shared_memory() {
  extern __shared__ __align__(1024) char nau_dynamic_shared[];
  return nau_dynamic_shared;
}

__device__ __forceinline__ unsigned shared_address(const void* p) { return (unsigned)__cvta_generic_to_shared(p); }

__device__ __forceinline__ void sync() { __syncthreads(); }

// A barrier over all blocks, which must be resident. It opens once the count of their arrivals has reached the goal.
__device__ __forceinline__ void grid_sync(unsigned* arrivals, unsigned goal) {
  __syncthreads();
  if (threadIdx.x == 0) {
    unsigned seen;
    asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(arrivals) : "memory");
    do asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(seen) : "l"(arrivals) : "memory");
    while (int(seen - goal) < 0);
  }
  __syncthreads();
}

__device__ __forceinline__ void sync_group(int id, int threads) { asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory"); }

__device__ __forceinline__ void arrive_group(int id, int threads) { asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory"); }

template <class T> __device__ __forceinline__ T shuffle_xor(T x, int mask) {
  if constexpr (sizeof(T) == 16) return {shuffle_xor(x.value, mask), shuffle_xor(x.index, mask)};
  else return T(__shfl_xor_sync(~0u, +x, mask));
}

// The value of another lane in this one's group of `width`. Only the low bits of `lane` count.
template <class T, class Lane> __device__ __forceinline__ T shuffle(T x, Lane lane, int width) { return __shfl_sync(~0u, x, int(lane), width); }

// Lane 0's value, which tells the compiler that the whole warp agrees on it.
__device__ __forceinline__ int warp_uniform(int x) { return __shfl_sync(~0u, x, 0); }

// The compiler does not take the number of threads from the launch bounds, and would test each mask against it.
__device__ __forceinline__ void assume(bool fact) { __builtin_assume(fact); }

__device__ __forceinline__ long long thread_in_grid(int threads) { return (long long)blockIdx.x * threads + threadIdx.x; }

// A device-side assertion, which NDEBUG does not remove. Exported code traps, for it includes no header that has one.
__device__ __forceinline__ void require(bool holds, const char* message) {
#ifdef __CUDACC_RTC__
  if (!holds) __assertfail(message, "nautilus", 0, "kernel", 1);
#else
  (void)message;
  if (!holds) __trap();
#endif
}

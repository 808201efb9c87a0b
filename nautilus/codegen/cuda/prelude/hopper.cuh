// Barriers in memory, TMA and wgmma: sm_90a.

struct Barrier { unsigned long long state; };

__device__ __forceinline__ void barrier_init(Barrier* bar, int count) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(bar)), "r"(count) : "memory");
}

__device__ __forceinline__ void barrier_expect(Barrier* bar, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(bar)), "r"(bytes) : "memory");
}

__device__ __forceinline__ void barrier_arrive(Barrier* bar) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(bar)) : "memory");
}

// A wrong barrier hangs the card. With NAUTILUS_GUARD it traps instead, after about two seconds.
__device__ __forceinline__ void barrier_wait(Barrier* bar, int parity) {
#ifdef NAUTILUS_GUARD
  asm volatile("{ .reg .pred p; .reg .s64 start, spent; mov.u64 start, %%clock64;\n"
               "again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @p bra done;\n"
               "mov.u64 spent, %%clock64; sub.s64 spent, spent, start; setp.lt.s64 p, spent, 3500000000; @p bra again; trap;\n"
               "done: }" ::"r"(shared_address(bar)), "r"(parity) : "memory");
#else
  asm volatile("{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra again; }"
               ::"r"(shared_address(bar)), "r"(parity) : "memory");
#endif
}

// Orders ordinary writes to shared memory before later accesses by TMA and wgmma.
__device__ __forceinline__ void fence_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

struct alignas(64) TensorMap { unsigned long long bits[16]; };

// Coordinates are in elements, fastest axis first.
template <class... C> __device__ __forceinline__ void tma_load(void* shared, const TensorMap& map, Barrier* bar, C... coordinates) {
  const int c[] = {int(coordinates)...};
  const unsigned to = shared_address(shared), done = shared_address(bar);
  if constexpr (sizeof...(C) == 1)
    asm volatile("cp.async.bulk.tensor.1d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3}], [%2];"
                 ::"r"(to), "l"(&map), "r"(done), "r"(c[0]) : "memory");
  if constexpr (sizeof...(C) == 2)
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4}], [%2];"
                 ::"r"(to), "l"(&map), "r"(done), "r"(c[0]), "r"(c[1]) : "memory");
  if constexpr (sizeof...(C) == 3)
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4, %5}], [%2];"
                 ::"r"(to), "l"(&map), "r"(done), "r"(c[0]), "r"(c[1]), "r"(c[2]) : "memory");
  if constexpr (sizeof...(C) == 4)
    asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4, %5, %6}], [%2];"
                 ::"r"(to), "l"(&map), "r"(done), "r"(c[0]), "r"(c[1]), "r"(c[2]), "r"(c[3]) : "memory");
  if constexpr (sizeof...(C) == 5)
    asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4, %5, %6, %7}], [%2];"
                 ::"r"(to), "l"(&map), "r"(done), "r"(c[0]), "r"(c[1]), "r"(c[2]), "r"(c[3]), "r"(c[4]) : "memory");
}

// It writes whole units of 16 bytes, even where a row of the tensor ends inside one.
template <class... C> __device__ __forceinline__ void tma_store(const TensorMap& map, const void* shared, C... coordinates) {
  const int c[] = {int(coordinates)...};
  const unsigned from = shared_address(shared);
  if constexpr (sizeof...(C) == 1)
    asm volatile("cp.async.bulk.tensor.1d.global.shared::cta.bulk_group [%0, {%2}], [%1];"
                 ::"l"(&map), "r"(from), "r"(c[0]) : "memory");
  if constexpr (sizeof...(C) == 2)
    asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%2, %3}], [%1];"
                 ::"l"(&map), "r"(from), "r"(c[0]), "r"(c[1]) : "memory");
  if constexpr (sizeof...(C) == 3)
    asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%2, %3, %4}], [%1];"
                 ::"l"(&map), "r"(from), "r"(c[0]), "r"(c[1]), "r"(c[2]) : "memory");
  if constexpr (sizeof...(C) == 4)
    asm volatile("cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%2, %3, %4, %5}], [%1];"
                 ::"l"(&map), "r"(from), "r"(c[0]), "r"(c[1]), "r"(c[2]), "r"(c[3]) : "memory");
  if constexpr (sizeof...(C) == 5)
    asm volatile("cp.async.bulk.tensor.5d.global.shared::cta.bulk_group [%0, {%2, %3, %4, %5, %6}], [%1];"
                 ::"l"(&map), "r"(from), "r"(c[0]), "r"(c[1]), "r"(c[2]), "r"(c[3]), "r"(c[4]) : "memory");
}

__device__ __forceinline__ void tma_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Waits until the stores have read shared memory, not until they have written global memory.
template <int PENDING> __device__ __forceinline__ void tma_wait() { asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory"); }

__device__ __forceinline__ void tma_prefetch(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }

// A shared-memory operand of wgmma. The address and both offsets are kept in units of 16 bytes.
__device__ __forceinline__ unsigned long long descriptor(const void* shared, unsigned leading, unsigned stride, int swizzle) {
  const unsigned mode = swizzle == 128 ? 1 : swizzle == 64 ? 2 : swizzle == 32 ? 3 : 0;
  const unsigned base = shared_address(shared_memory()), offset = (const char*)shared - shared_memory();  // so offsets fold
  const unsigned low = ((base & 0x3ffff) >> 4) + (offset >> 4) + (leading >> 4 << 16), high = stride >> 4 | mode << 30;
  return (unsigned long long)high << 32 | low;
}

// d += a b; or d = a b, whatever d held, if `accumulate` is false.
template <int N, class T, int TRANSPOSE_A, int TRANSPOSE_B>
__device__ __forceinline__ void wgmma(float* d, unsigned long long a, unsigned long long b, bool accumulate = true) = delete;
template <int N, class T, int TRANSPOSE_A, int TRANSPOSE_B>
__device__ __forceinline__ void wgmma(int* d, unsigned long long a, unsigned long long b, bool accumulate = true) = delete;

template <int N, class T, int TRANSPOSE_B>
__device__ __forceinline__ void wgmma_registers(float* d, const unsigned* a, unsigned long long b, bool accumulate = true) = delete;
template <int N, class T, int TRANSPOSE_B>
__device__ __forceinline__ void wgmma_registers(int* d, const unsigned* a, unsigned long long b, bool accumulate = true) = delete;

__device__ __forceinline__ void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ __forceinline__ void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING> __device__ __forceinline__ void wgmma_wait() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory"); }

// Keeps the compiler from moving uses of these registers across a wait or a fence.
template <class T, int N> __device__ __forceinline__ void pin(T (&registers)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if constexpr (same<T, float>) asm volatile("" : "+f"(registers[i])::"memory");
    else asm volatile("" : "+r"(registers[i])::"memory");
  }
}

template <int N> __device__ __forceinline__ void release_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(N)); }

template <int N> __device__ __forceinline__ void claim_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(N)); }

// The barrier of a cluster, and the shared memory of its other blocks: sm_90a. Nothing is .aligned, so warps may diverge.

// It orders no memory. With cluster_wait, it shows that the other blocks have started.
__device__ __forceinline__ void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed;"); }

__device__ __forceinline__ void cluster_wait() { asm volatile("barrier.cluster.wait.acquire;" ::: "memory"); }

__device__ __forceinline__ void cluster_sync() { asm volatile("barrier.cluster.arrive.release; barrier.cluster.wait.acquire;" ::: "memory"); }

__device__ __forceinline__ unsigned remote_address(const void* shared, int rank) {
  unsigned at;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(at) : "r"(shared_address(shared)), "r"(rank));
  return at;
}

template <class T, class V> __device__ __forceinline__ void store_remote(T* shared, int rank, V given) {
  const T value = given;
  const unsigned at = remote_address(shared, rank);
  if constexpr (sizeof(T) == 16)  // a Pair
    store_remote(&shared->value, rank, value.value), store_remote(&shared->index, rank, value.index);
  else if constexpr (sizeof(T) == 8)
    asm volatile("st.shared::cluster.b64 [%0], %1;" ::"r"(at), "l"(bit_cast<unsigned long long>(value)) : "memory");
  else if constexpr (sizeof(T) == 4)
    asm volatile("st.shared::cluster.b32 [%0], %1;" ::"r"(at), "r"(bit_cast<unsigned>(value)) : "memory");
  else if constexpr (sizeof(T) == 2)
    asm volatile("st.shared::cluster.b16 [%0], %1;" ::"r"(at), "h"(bit_cast<unsigned short>(value)) : "memory");
  else
    asm volatile("st.shared::cluster.u8 [%0], %1;" ::"r"(at), "r"(unsigned(bit_cast<unsigned char>(value))) : "memory");
}

template <class T> __device__ __forceinline__ T load_remote(const T* shared, int rank) {
  if constexpr (sizeof(T) == 16) {  // a Pair
    return {load_remote(&shared->value, rank), load_remote(&shared->index, rank)};
  } else if constexpr (sizeof(T) == 8) {
    unsigned long long bits;
    asm volatile("ld.shared::cluster.b64 %0, [%1];" : "=l"(bits) : "r"(remote_address(shared, rank)) : "memory");
    return bit_cast<T>(bits);
  } else {
    const unsigned at = remote_address(shared, rank);
    unsigned bits;
    if constexpr (sizeof(T) == 4) asm volatile("ld.shared::cluster.u32 %0, [%1];" : "=r"(bits) : "r"(at) : "memory");
    else if constexpr (sizeof(T) == 2) asm volatile("ld.shared::cluster.u16 %0, [%1];" : "=r"(bits) : "r"(at) : "memory");
    else asm volatile("ld.shared::cluster.u8 %0, [%1];" : "=r"(bits) : "r"(at) : "memory");
    return bit_cast<T>(typename Word<sizeof(T)>::Type(bits));
  }
}

// It frees a buffer that has been read. It publishes no stores to the other block: that would need a slow fence.
__device__ __forceinline__ void barrier_arrive_remote(Barrier* bar, int rank) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(remote_address(bar, rank)) : "memory");
}

// A TMA load into each block whose rank is a bit of `mask`. The box and its count of bytes go to the same offsets in each.
template <class... C>
__device__ __forceinline__ void tma_multicast(void* shared, const TensorMap& map, Barrier* bar, unsigned short mask, C... coordinates) {
  const int c[] = {int(coordinates)...};
  const unsigned to = shared_address(shared), done = shared_address(bar);
  if constexpr (sizeof...(C) == 1)
    asm volatile("cp.async.bulk.tensor.1d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1, {%4}], [%2], %3;"
                 ::"r"(to), "l"(&map), "r"(done), "h"(mask), "r"(c[0]) : "memory");
  if constexpr (sizeof...(C) == 2)
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1, {%4, %5}], [%2], %3;"
                 ::"r"(to), "l"(&map), "r"(done), "h"(mask), "r"(c[0]), "r"(c[1]) : "memory");
  if constexpr (sizeof...(C) == 3)
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1, {%4, %5, %6}], [%2], %3;"
                 ::"r"(to), "l"(&map), "r"(done), "h"(mask), "r"(c[0]), "r"(c[1]), "r"(c[2]) : "memory");
  if constexpr (sizeof...(C) == 4)
    asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1, {%4, %5, %6, %7}], [%2], %3;"
                 ::"r"(to), "l"(&map), "r"(done), "h"(mask), "r"(c[0]), "r"(c[1]), "r"(c[2]), "r"(c[3]) : "memory");
  if constexpr (sizeof...(C) == 5)
    asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1, {%4, %5, %6, %7, %8}], [%2], %3;"
                 ::"r"(to), "l"(&map), "r"(done), "h"(mask), "r"(c[0]), "r"(c[1]), "r"(c[2]), "r"(c[3]), "r"(c[4]) : "memory");
}

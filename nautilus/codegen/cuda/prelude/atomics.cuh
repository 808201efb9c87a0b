// Updates that any number of threads may make at once, in global or shared memory.

template <class T, class F> __device__ __forceinline__ void atomic_update(T* p, F change) {
  if constexpr (sizeof(T) == 4) {
    for (unsigned old = *(volatile unsigned*)p, seen; ; old = seen) {
      const unsigned wanted = bit_cast<unsigned>(T(change(bit_cast<T>(old))));
      if (wanted == old || (seen = atomicCAS((unsigned*)p, old, wanted)) == old) return;
    }
  } else {
    for (unsigned long long old = *(volatile unsigned long long*)p, seen; ; old = seen) {
      const unsigned long long wanted = bit_cast<unsigned long long>(T(change(bit_cast<T>(old))));
      if (wanted == old || (seen = atomicCAS((unsigned long long*)p, old, wanted)) == old) return;
    }
  }
}

// The instruction for floats flushes subnormal numbers in global memory, so those take the slow way.
template <class T, class V> __device__ __forceinline__ void atomic_add(T* p, V given) {
  const T value = given;
  if constexpr (same<T, long long>) atomicAdd((unsigned long long*)p, (unsigned long long)value);
  else if constexpr (!same<T, float>) atomicAdd(p, value);
  else if (!(::fabsf(value) < 0x1p-100f)) atomicAdd(p, value);
  else atomic_update(p, [=](T old) { return old + value; });
}

template <class T, class V> __device__ __forceinline__ void atomic_mul(T* p, V value) { atomic_update(p, [=](T old) { return mul(old, T(value)); }); }

template <class T, class V> __device__ __forceinline__ void atomic_min(T* p, V value) { atomic_update(p, [=](T old) { return min(old, T(value)); }); }

template <class T, class V> __device__ __forceinline__ void atomic_max(T* p, V value) { atomic_update(p, [=](T old) { return max(old, T(value)); }); }

__device__ __forceinline__ void atomic_or(bool* p, bool value) { if (value) *p = true; }

__device__ __forceinline__ void atomic_and(bool* p, bool value) { if (!value) *p = false; }

template <class T> __device__ __forceinline__ void atomic_tally(Pair<T>* p, Pair<T> term) { atomic_add(&p->value, term.value), atomic_add(&p->index, term.index); }

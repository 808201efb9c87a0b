// A value with an index or a count, for argmin, argmax and mean. Plain C++, which the emulator shares.

template <class T> struct alignas(16) Pair {
  T value;
  long long index;  // -1 for no term, and then the value is the worst of its type
};

template <class T> __device__ __forceinline__ Pair<T> pair(T value, long long index) { return {value, index}; }

template <class T> __device__ __forceinline__ T first(Pair<T> p) { return p.value; }

template <class T> __device__ __forceinline__ long long second(Pair<T> p) { return p.index; }

// NaN beats any number, and a tie goes to the lower index. As unsigned, no term has the highest.
template <class T> __device__ __forceinline__ Pair<T> better(Pair<T> p, Pair<T> q, bool p_holds, bool q_holds) {
  const bool p_ahead = !q_holds & (q.value == q.value), q_ahead = !p_holds & (p.value == p.value);
  const bool keep = p_ahead | (!q_ahead & ((unsigned long long)p.index <= (unsigned long long)q.index));
  return {keep ? p.value : q.value, keep ? p.index : q.index};
}

template <class T> __device__ __forceinline__ Pair<T> argmin(Pair<T> p, Pair<T> q) {
  return better(p, q, p.value <= q.value, q.value <= p.value);
}

template <class T> __device__ __forceinline__ Pair<T> argmax(Pair<T> p, Pair<T> q) {
  return better(p, q, p.value >= q.value, q.value >= p.value);
}

template <class T> __device__ __forceinline__ Pair<T> tally(Pair<T> p, Pair<T> q) {
  return {T(add(p.value, q.value)), p.index + q.index};
}

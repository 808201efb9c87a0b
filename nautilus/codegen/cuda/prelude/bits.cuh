// Types and bit patterns. Plain C++, which the emulator shares.

template <class A, class B> constexpr bool same = false;
template <class A> constexpr bool same<A, A> = true;

template <class T> constexpr bool is_real = same<T, float> || same<T, double>;

template <class To, class From> __device__ __forceinline__ constexpr To bit_cast(From x) { return __builtin_bit_cast(To, x); }

template <class T> __device__ __forceinline__ constexpr T infinity() { return bit_cast<float>(0x7f800000); }

template <class T> __device__ __forceinline__ constexpr T nan() { return bit_cast<float>(0x7fc00000); }

template <class T, int N> struct Table { T at[N]; };

// An entry of the Table that `entries` returns; the first, if i is outside. A few entries are chosen in registers. More are
// read-only data in the L1 cache, which serves threads with different subscripts at once, as constant memory does not.
template <bool FROM_DATA, class Index, class Entries>
__device__ __forceinline__ auto lookup(Index i, Entries entries) {
  static constexpr auto table = entries();
  constexpr int COUNT = sizeof table.at / sizeof table.at[0];
  if constexpr (COUNT <= 4) {
    auto found = table.at[0];
#pragma unroll
    for (int at = 1; at < COUNT; ++at) found = i == at ? table.at[at] : found;
    return found;
  } else {
    unsigned at = i >= 0 && i < COUNT ? unsigned(i) : 0u;
    // Kept from the optimizer, it takes one instruction to become an address, and not three. An index may fold instead.
    if constexpr (FROM_DATA) asm("" : "+r"(at));
    return table.at[at];
  }
}

// The nearest 8-bit float, ties to even, saturated at the code LARGEST.
template <int MANTISSA, int BIAS, unsigned LARGEST> __device__ __forceinline__ unsigned char encode_fp8(float x) {
  constexpr int DROPPED = 23 - MANTISSA;
  const unsigned sign = bit_cast<unsigned>(x) >> 24 & 0x80, size = bit_cast<unsigned>(x) & 0x7fffffff;
  if (x != x) return 0x7f;
  if (size < (128 - BIAS) << 23)  // subnormal: the sum's last place is the result's
    return sign | bit_cast<unsigned>(bit_cast<float>(size) + float(1 << (24 - BIAS - MANTISSA))) & 0x7f;
  const unsigned code = ((size + (1 << (DROPPED - 1)) - 1 + (size >> DROPPED & 1)) >> DROPPED) - ((127 - BIAS) << MANTISSA);
  return sign | (code < LARGEST ? code : LARGEST);
}

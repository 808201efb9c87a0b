// Types and bit patterns. Plain C++, which the emulator shares.

template <class A, class B> constexpr bool same = false;
template <class A> constexpr bool same<A, A> = true;

template <class T> constexpr bool is_real = same<T, float> || same<T, double>;

template <class To, class From> __device__ __forceinline__ To bit_cast(From x) { return __builtin_bit_cast(To, x); }

template <class T> __device__ __forceinline__ T infinity() { return bit_cast<float>(0x7f800000); }

template <class T> __device__ __forceinline__ T nan() { return bit_cast<float>(0x7fc00000); }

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

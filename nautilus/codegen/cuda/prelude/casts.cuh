// Conversions between storage types and carriers. Plain C++, which the emulator shares.

template <class T> __device__ __forceinline__ auto widen(T x) {
  if constexpr (sizeof(T) > 2 || same<T, bool>) return x;
  else if constexpr (__is_class(T)) return x.wide();
  else return int(x);
}

// Rounds to odd, so that a second rounding to a narrow float gives what one rounding would.
template <class T> __device__ __forceinline__ float odd_float(T x) {
  if constexpr (same<T, float> || same<T, bool>) {
    return x;
  } else if constexpr (same<T, double>) {
    const float y = x;
    return y == x || x != x ? y : bit_cast<float>((bit_cast<unsigned>(y) - (x < 0 ? y < x : y > x)) | 1);
  } else if constexpr (sizeof(T) == 8) {
    return odd_float(double((x >> 53) + 1ull <= 1 || !(x & 0x7ff) ? x : x & ~T(0x7ff) | 0x800));
  } else {
    return (x >> 24) + 1u <= 1 || !(x & 0xff) ? x : x & ~T(0xff) | 0x100;
  }
}

template <class To, class From> __device__ __forceinline__ To saturate(From x) {
  constexpr bool SIGNED = To(-1) < To(0);
  constexpr To HIGH = To(~0ull >> (64 - 8 * sizeof(To) + SIGNED)), LOW = SIGNED ? -HIGH - 1 : 0;
  if constexpr (is_real<From> && sizeof(To) <= 2) {  // both ends are exact, so this needs no branch
    const From low = x > From(LOW) ? x : From(LOW), inside = low < From(HIGH) ? low : From(HIGH);
    return To(int(x != x ? From(0) : inside));
  } else if constexpr (is_real<From>) return x != x ? To(0) : x <= From(LOW) ? LOW : x >= From(HIGH) ? HIGH : To(x);
  else if (x > From(0)) return (unsigned long long)x > (unsigned long long)HIGH ? HIGH : To(x);
  else return (long long)x < (long long)LOW ? LOW : To(x);
}

template <class To, class From> __device__ __forceinline__ To cast(From x) {
  if constexpr (same<To, From> || same<To, bool> || is_real<To>) return To(x);
  else if constexpr (__is_class(To)) return To::nearest(odd_float(x));
  else return saturate<To>(x);
}

// A carried value in its own type, for bitcast: an integer wraps, and a float is rounded but keeps an infinity.
template <class T, class From> __device__ __forceinline__ T narrow(From x) {
  if constexpr (!__is_class(T)) {
    return T(x);
  } else {
    const unsigned bits = bit_cast<unsigned>(x);
    if constexpr (same<T, bf16>) {
      if (x != x && (bits & 0x7f0000)) return {(unsigned short)(bits >> 16)};
    } else if constexpr (same<T, f8e5m2>) {
      if ((bits & 0x7fffffff) == 0x7f800000) return {(unsigned char)(bits >> 24 & 0x80 | 0x7c)};
    }
    return T::nearest(x);
  }
}

// One word of a tensor-core operand, the first argument lowest. Floats are rounded, and integers keep their low byte.
template <class T> __device__ __forceinline__ unsigned pack(float lo, float hi) { return T::two(lo, hi); }
template <class T> __device__ __forceinline__ unsigned pack(T x) { return bit_cast<unsigned>(x); }
template <class T> __device__ __forceinline__ unsigned pack(decltype(widen(T())) a, decltype(a) b, decltype(a) c, decltype(a) d) {
  static_assert(sizeof(T) == 1);
  if constexpr (__is_class(T)) return T::two(a, b) | T::two(c, d) << 16;
  else return (a & 0xffu) | (b & 0xffu) << 8 | (c & 0xffu) << 16 | unsigned(d) << 24;
}

// Ties go to even. What would round to infinity is truncated, and a NaN gets a payload that tensor cores do not drop.
__device__ __forceinline__ float to_tf32(float x) {
  const unsigned bits = bit_cast<unsigned>(x);
  const unsigned rounded = (bits & 0x7fffffff) < 0x7f7ff000 ? bits + 0xfff + (bits >> 13 & 1) : bits;
  return x != x ? nan<float>() : bit_cast<float>(rounded & 0xffffe000);
}

// Arithmetic that is defined for every operand: integers wrap, and division floors. Plain C++, which the emulator shares.

// Signed overflow is undefined in C++, so integers are added and multiplied as unsigned.
template <class T> __device__ __forceinline__ auto wrapping(T x) {
  if constexpr (is_real<T>) return x;
  else if constexpr (sizeof(T) == 8) return (unsigned long long)x;
  else return unsigned(x);
}

template <class A, class B, class T = decltype(A() + B())>
__device__ __forceinline__ T add(A a, B b) { return T(wrapping<T>(a) + wrapping<T>(b)); }

template <class A, class B, class T = decltype(A() + B())>
__device__ __forceinline__ T sub(A a, B b) { return T(wrapping<T>(a) - wrapping<T>(b)); }

template <class A, class B, class T = decltype(A() + B())>
__device__ __forceinline__ T mul(A a, B b) { return T(wrapping<T>(a) * wrapping<T>(b)); }

template <class T> __device__ __forceinline__ T neg(T x) { return T(-wrapping(x)); }

template <class T> __device__ __forceinline__ T fma(T a, T b, T c) { return T(wrapping(a) * wrapping(b) + wrapping(c)); }

template <class T> __device__ __forceinline__ T abs(T x) { return x > T(0) || T(-1) > T(0) ? x : neg(x); }

template <class T> __device__ __forceinline__ T floor(T x) { return x; }

template <class T> __device__ __forceinline__ T ceil(T x) { return x; }

template <class T> __device__ __forceinline__ T round(T x) { return x; }

__device__ __forceinline__ float select(bool condition, float then, float otherwise) { return condition ? then : otherwise; }
__device__ __forceinline__ double select(bool condition, double then, double otherwise) { return condition ? then : otherwise; }

template <class T> __device__ __forceinline__ bool isnan(T x) { return x != x; }

template <class T> __device__ __forceinline__ bool isinf(T x) { return abs(x) == infinity<T>(); }

template <class A, class B, class T = decltype(true ? A() : B())>
__device__ __forceinline__ T min(A a, B b) { return a != a || a < b ? a : b; }

template <class A, class B, class T = decltype(true ? A() : B())>
__device__ __forceinline__ T max(A a, B b) { return a != a || a > b ? a : b; }

template <class T> __device__ __forceinline__ T sigmoid(T x) {
  const T small = accurate_exp(x < 0 ? x : -x);  // never overflows, so tiny results survive
  const T above = x < 0 ? small : T(1), below = 1 + small;
  if constexpr (sizeof(T) == 4) {  // `below` is from 1 to 2, so this needs none of the branches of a division
    const T inverse = fast_reciprocal(below), quotient = above * inverse;
    return fma(fma(-below, quotient, above), inverse, quotient);
  } else {
    return above / below;
  }
}

// A division with no branch, for a divisor that many elements share: what depends on it alone is computed once.
// A power of two brings the divisor near 1. One correction by the exact remainder then rounds the quotient correctly
// (Brisebarre, Muller and Raina, 2004), unless that is below 2^-100, where the remainder underflows.
__device__ __forceinline__ float divide_by_shared(float x, float divisor) {
  constexpr float LARGEST = 0x1.fffffep127f;
  const unsigned bits = bit_cast<unsigned>(divisor), exponent = bits & 0x7f800000u;
  const float power = bit_cast<float>(0x7e800000u - min(exponent, 0x7e000000u) | bits & 0x80000000u);
  const float scaled = rounded_mul(divisor, power), guess = fast_reciprocal(scaled);
  const bool is_ordinary = (scaled > 0) & (scaled <= LARGEST);  // if not, `scale` gives the result by itself
  const float scale = select(is_ordinary, power, power * guess), below = select(is_ordinary, scaled, 1.0f);
  const float inverse = select(is_ordinary, fma(fma(-scaled, guess, 1.0f), guess, guess), 1.0f);
  const float above = rounded_mul(x, scale), quotient = max(min(above * inverse, LARGEST), -LARGEST);
  return fma(-inverse, fma(below, quotient, -above), quotient);  // these signs keep that of a zero
}

// A negative power of an integer is truncated, as in PyTorch.
template <class A, class B, class T = decltype(A() + B())> __device__ __forceinline__ T pow(A a, B b) {
  if constexpr (is_real<T>) {
    return pow(T(a), T(b));
  } else {
    if (b != 0 && !(b > 0)) return a == 1 ? 1 : a == A(-1) ? (b & 1 ? -1 : 1) : 0;
    T result = 1;
    for (T square = a; b; b >>= 1, square = mul(square, square))
      if (b & 1) result = mul(result, square);
    return result;
  }
}

template <class A, class B, class T = decltype(A() + B())> __device__ __forceinline__ T floordiv(A a, B b) {
  if (b == 0) return 0;
  if constexpr (T(-1) > T(0)) return a / b;
  else return b == -1 ? neg<T>(a) : a / b - (a % b != 0 && (a < 0) != (b < 0));
}

template <class A, class B, class T = decltype(A() + B())> __device__ __forceinline__ T mod(A a, B b) {
  if (b == 0) return 0;
  if constexpr (is_real<T>) {
    const T rest = fmod(T(a), T(b));
    return rest == 0 ? (b < 0 ? -T(0) : T(0)) : (rest < 0) != (b < 0) ? rest + b : rest;
  } else if constexpr (T(-1) > T(0)) {
    return a % b;
  } else {
    const T rest = b == -1 ? 0 : a % b;
    return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
  }
}

template <class T, class Count> __device__ __forceinline__ T shl(T x, Count n) {
  return wrapping(n) < 8 * sizeof(T) ? T(wrapping(x) << n) : T(0);
}

template <class T, class Count> __device__ __forceinline__ T shr(T x, Count n) {
  return wrapping(n) < 8 * sizeof(T) ? x >> n : x >> (8 * sizeof(T) - 1) >> 1;
}

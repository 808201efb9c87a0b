// Functions of floats: CUDA's own, which need no header.

__device__ __forceinline__ float abs(float x) { return ::fabsf(x); }
__device__ __forceinline__ double abs(double x) { return ::fabs(x); }

// The float version uses the special function unit: its relative error is under 1e-5.
__device__ __forceinline__ float exp(float x) { return ::__expf(x); }
__device__ __forceinline__ double exp(double x) { return ::exp(x); }

__device__ __forceinline__ float accurate_exp(float x) { return ::expf(x); }
__device__ __forceinline__ double accurate_exp(double x) { return ::exp(x); }

__device__ __forceinline__ float exp2(float x) { return ::exp2f(x); }
__device__ __forceinline__ double exp2(double x) { return ::exp2(x); }

__device__ __forceinline__ float expm1(float x) { return ::expm1f(x); }
__device__ __forceinline__ double expm1(double x) { return ::expm1(x); }

__device__ __forceinline__ float log(float x) { return ::logf(x); }
__device__ __forceinline__ double log(double x) { return ::log(x); }

__device__ __forceinline__ float log2(float x) { return ::log2f(x); }
__device__ __forceinline__ double log2(double x) { return ::log2(x); }

__device__ __forceinline__ float log10(float x) { return ::log10f(x); }
__device__ __forceinline__ double log10(double x) { return ::log10(x); }

__device__ __forceinline__ float log1p(float x) { return ::log1pf(x); }
__device__ __forceinline__ double log1p(double x) { return ::log1p(x); }

__device__ __forceinline__ float sqrt(float x) { return ::sqrtf(x); }
__device__ __forceinline__ double sqrt(double x) { return ::sqrt(x); }

__device__ __forceinline__ float rsqrt(float x) { return ::rsqrtf(x); }
__device__ __forceinline__ double rsqrt(double x) { return ::rsqrt(x); }

// The sine of x plus so many quarter turns, within two units in the last place. CUDA's own has a long path for large
// arguments, which keeps the compiler from sharing one result among several uses. So that path is a call.
__device__ __noinline__ __attribute__((const)) float turned_sine_of_large(float x, int turns) { return turns ? ::cosf(x) : ::sinf(x); }
__device__ __forceinline__ float turned_sine(float x, int turns) {
  const float quarters = ::rintf(x * 0.636619772f);
  const float r = ::fmaf(quarters, -5.39030253e-15f, ::fmaf(quarters, -7.54978942e-8f, ::fmaf(quarters, -1.57079625f, x)));
  const float square = r * r;
  const float sine = ::fmaf(::fmaf(::fmaf(square, -1.95152959e-4f, 8.33216087e-3f), square, -1.66666546e-1f) * square, r, r);
  const float cosine = ::fmaf(::fmaf(::fmaf(::fmaf(square, 2.44331571e-5f, -1.38873163e-3f), square, 4.16666457e-2f), square, -0.5f), square, 1.0f);
  const int quadrant = int(quarters) + turns;
  const float size = quadrant & 1 ? cosine : x == 0.0f ? x : sine;
  return ::fabsf(x) > 100000.0f ? turned_sine_of_large(x, turns) : quadrant & 2 ? -size : size;
}

__device__ __forceinline__ float sin(float x) { return turned_sine(x, 0); }
__device__ __forceinline__ double sin(double x) { return ::sin(x); }

__device__ __forceinline__ float cos(float x) { return turned_sine(x, 1); }
__device__ __forceinline__ double cos(double x) { return ::cos(x); }

__device__ __forceinline__ float tan(float x) { return ::tanf(x); }
__device__ __forceinline__ double tan(double x) { return ::tan(x); }

__device__ __forceinline__ float asin(float x) { return ::asinf(x); }
__device__ __forceinline__ double asin(double x) { return ::asin(x); }

__device__ __forceinline__ float acos(float x) { return ::acosf(x); }
__device__ __forceinline__ double acos(double x) { return ::acos(x); }

__device__ __forceinline__ float atan(float x) { return ::atanf(x); }
__device__ __forceinline__ double atan(double x) { return ::atan(x); }

__device__ __forceinline__ float sinh(float x) { return ::sinhf(x); }
__device__ __forceinline__ double sinh(double x) { return ::sinh(x); }

__device__ __forceinline__ float cosh(float x) { return ::coshf(x); }
__device__ __forceinline__ double cosh(double x) { return ::cosh(x); }

__device__ __forceinline__ float tanh(float x) { return ::tanhf(x); }
__device__ __forceinline__ double tanh(double x) { return ::tanh(x); }

__device__ __forceinline__ float asinh(float x) { return ::asinhf(x); }
__device__ __forceinline__ double asinh(double x) { return ::asinh(x); }

__device__ __forceinline__ float acosh(float x) { return ::acoshf(x); }
__device__ __forceinline__ double acosh(double x) { return ::acosh(x); }

__device__ __forceinline__ float atanh(float x) { return ::atanhf(x); }
__device__ __forceinline__ double atanh(double x) { return ::atanh(x); }

__device__ __forceinline__ float erf(float x) { return ::erff(x); }
__device__ __forceinline__ double erf(double x) { return ::erf(x); }

__device__ __forceinline__ float erfc(float x) { return ::erfcf(x); }
__device__ __forceinline__ double erfc(double x) { return ::erfc(x); }

__device__ __forceinline__ float floor(float x) { return ::floorf(x); }
__device__ __forceinline__ double floor(double x) { return ::floor(x); }

__device__ __forceinline__ float ceil(float x) { return ::ceilf(x); }
__device__ __forceinline__ double ceil(double x) { return ::ceil(x); }

__device__ __forceinline__ float round(float x) { return ::rintf(x); }
__device__ __forceinline__ double round(double x) { return ::rint(x); }

__device__ __forceinline__ float atan2(float a, float b) { return ::atan2f(a, b); }
__device__ __forceinline__ double atan2(double a, double b) { return ::atan2(a, b); }

__device__ __forceinline__ float pow(float a, float b) { return ::powf(a, b); }
__device__ __forceinline__ double pow(double a, double b) { return ::pow(a, b); }

__device__ __forceinline__ float fmod(float a, float b) { return ::fmodf(a, b); }
__device__ __forceinline__ double fmod(double a, double b) { return ::fmod(a, b); }

__device__ __forceinline__ float fma(float a, float b, float c) { return ::fmaf(a, b, c); }
__device__ __forceinline__ double fma(double a, double b, double c) { return ::fma(a, b, c); }

// A product that is never fused into a sum.
__device__ __forceinline__ float rounded_mul(float a, float b) { return ::__fmul_rn(a, b); }
__device__ __forceinline__ double rounded_mul(double a, double b) { return ::__dmul_rn(a, b); }

template <class T> __device__ __forceinline__ int popcount(T x) {
  if constexpr (sizeof(T) == 8) return ::__popcll(x);
  else return ::__popc(x);
}

// The upper 32 bits of a product. A product of 64 bits would widen all that follows, and NVRTC shares no assembly.
__device__ __forceinline__ unsigned high_product(unsigned a, unsigned b) { return ::__umulhi(a, b); }

__device__ __forceinline__ float min(float a, float b) { float y; asm("min.NaN.f32 %0, %1, %2;" : "=f"(y) : "f"(a), "f"(b)); return y; }

__device__ __forceinline__ float max(float a, float b) { float y; asm("max.NaN.f32 %0, %1, %2;" : "=f"(y) : "f"(a), "f"(b)); return y; }

// One instruction of the special function unit. Results below 2^-126 are 0.
__device__ __forceinline__ float fast_exp2(float x) { float y; asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x)); return y; }

// One instruction of the special function unit, with an absolute error of up to 2^-22 near 1. Subnormal arguments count as 0.
__device__ __forceinline__ float fast_log2(float x) { float y; asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x)); return y; }

// One instruction of the special function unit, with a relative error of up to 2^-11.
__device__ __forceinline__ float fast_tanh(float x) { float y; asm("tanh.approx.f32 %0, %1;" : "=f"(y) : "f"(x)); return y; }

// Within two units in the last place, for all operands. Divisions by one value share its reciprocal.
__device__ __forceinline__ float fast_divide(float a, float b) { float y; asm("div.full.f32 %0, %1, %2;" : "=f"(y) : "f"(a), "f"(b)); return y; }

// One instruction of the special function unit. Subnormal arguments and results count as 0.
__device__ __forceinline__ float fast_reciprocal(float x) { float y; asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x)); return y; }

// Functions of floats, from the C library, and the narrow floats' conversions.
#include <cmath>

#include "calls.h"

namespace nau {

#define NAU_DEFINE(name) \
  float name(float x) { return std::name(x); } \
  double name(double x) { return std::name(x); }
NAU_UNARY(NAU_DEFINE) NAU_DEFINE(abs)
#undef NAU_DEFINE
#define NAU_DEFINE(name) \
  float name(float a, float b) { return std::name(a, b); } \
  double name(double a, double b) { return std::name(a, b); }
NAU_BINARY(NAU_DEFINE)
#undef NAU_DEFINE

float rsqrt(float x) { return 1 / std::sqrt(double(x)); }
double rsqrt(double x) { return 1 / std::sqrt(x); }
float round(float x) { return std::rint(x); }
double round(double x) { return std::rint(x); }
float fma(float a, float b, float c) { return std::fma(a, b, c); }
double fma(double a, double b, double c) { return std::fma(a, b, c); }

// As min.NaN and max.NaN, which put -0 below +0.
float min(float a, float b) { return a != a || a < b || (a == b && std::signbit(a)) ? a : b; }
float max(float a, float b) { return a != a || a > b || (a == b && !std::signbit(a)) ? a : b; }

// The special function unit's. They are rounded well here, but flush subnormals where it does.
static float flushed(float x) { return std::fpclassify(x) == FP_SUBNORMAL ? std::copysign(0.f, x) : x; }
float fast_exp2(float x) { return flushed(std::exp2(x)); }
float fast_log2(float x) { return std::log2(x); }
float fast_tanh(float x) { return std::tanh(x); }
float fast_divide(float a, float b) { return a / b; }
float fast_reciprocal(float x) { return flushed(1 / flushed(x)); }

namespace emulator {

static unsigned bits_of(float x) { return __builtin_bit_cast(unsigned, x); }

static unsigned drop_bits(unsigned bits, int count) { return (bits + (1 << (count - 1)) - 1 + (bits >> count & 1)) >> count; }

unsigned short encode_bf16(float x) { return x != x ? 0x7fff : drop_bits(bits_of(x), 16); }

unsigned short encode_f16(float x) {
  const float size = std::abs(x);
  if (x != x) return 0x7fff;
  const unsigned code = size >= 65520 ? 0x7c00 : size < 0x1p-14f ? unsigned(std::rint(size * 0x1p24f)) : drop_bits(bits_of(size), 13) - (112 << 10);
  return (bits_of(x) >> 16 & 0x8000) | code;
}

float decode_f16(unsigned short bits) {
  const unsigned code = bits & 0x7fff;
  const float size = code > 0x7c00 ? NAN : code == 0x7c00 ? INFINITY : code < 0x400 ? code * 0x1p-24f : __builtin_bit_cast(float, (code + (112 << 10)) << 13);
  return bits >> 15 ? -size : size;
}

// e5m2 is the top half of an f16. e4m3 has no infinity, and its bias is 8 less.
float decode_fp8(unsigned char bits, int mantissa) {
  if (mantissa == 2) return decode_f16(bits << 8);
  return (bits & 0x7f) == 0x7f ? NAN : decode_f16((bits & 0x80) << 8 | (bits & 0x7f) << 7) * 256;
}

}  // namespace emulator
}  // namespace nau

// The narrow floats, and the instructions that convert them.

struct f16 {
  unsigned short bits;
  static __device__ __forceinline__ f16 nearest(float x) { f16 y; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y.bits) : "f"(x)); return y; }
  __device__ __forceinline__ float wide() const { float y; asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(bits)); return y; }
  static __device__ __forceinline__ float half(unsigned both, bool high) { return f16{(unsigned short)(both >> 16 * high)}.wide(); }
  static __device__ __forceinline__ unsigned two(float lo, float hi) {
    unsigned y;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(y) : "f"(hi), "f"(lo));
    return y;
  }
};

struct bf16 {
  unsigned short bits;
  static __device__ __forceinline__ bf16 nearest(float x) { bf16 y; asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(y.bits) : "f"(x)); return y; }
  __device__ __forceinline__ float wide() const { return __uint_as_float(unsigned(bits) << 16); }
  static __device__ __forceinline__ float half(unsigned both, bool high) { return __uint_as_float(high ? both & 0xffff0000 : both << 16); }
  static __device__ __forceinline__ unsigned two(float lo, float hi) {
    unsigned y;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(y) : "f"(hi), "f"(lo));
    return y;
  }
};

struct f8e4m3 {
  unsigned char bits;
#if __CUDA_ARCH__ >= 890
  static __device__ __forceinline__ f8e4m3 nearest(float x) {
    unsigned short y;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %1;" : "=h"(y) : "f"(x));
    return {(unsigned char)y};
  }
  __device__ __forceinline__ float wide() const {
    unsigned y;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(y) : "h"((unsigned short)bits));
    return f16{(unsigned short)y}.wide();
  }
#else
  static __device__ __forceinline__ f8e4m3 nearest(float x) { return {encode_fp8<3, 7, 0x7e>(x)}; }
  __device__ __forceinline__ float wide() const {
    return (bits & 0x7f) == 0x7f ? nan<float>() : f16{(unsigned short)((bits & 0x80) << 8 | (bits & 0x7f) << 7)}.wide() * 256;
  }
#endif
  static __device__ __forceinline__ unsigned two(float lo, float hi) {
#if __CUDA_ARCH__ >= 890
    unsigned short y;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(y) : "f"(hi), "f"(lo));
    return y;
#else
    return nearest(lo).bits | nearest(hi).bits << 8;
#endif
  }
};

struct f8e5m2 {
  unsigned char bits;
  static __device__ __forceinline__ f8e5m2 nearest(float x) {
#if __CUDA_ARCH__ >= 890
    unsigned short y;
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %1;" : "=h"(y) : "f"(x));
    return {(unsigned char)y};
#else
    return {encode_fp8<2, 15, 0x7b>(x)};
#endif
  }
  __device__ __forceinline__ float wide() const { return f16{(unsigned short)(bits << 8)}.wide(); }
  static __device__ __forceinline__ unsigned two(float lo, float hi) {
#if __CUDA_ARCH__ >= 890
    unsigned short y;
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(y) : "f"(hi), "f"(lo));
    return y;
#else
    return nearest(lo).bits | nearest(hi).bits << 8;
#endif
  }
};

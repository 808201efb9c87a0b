// What a kernel calls in the emulator's runtime. No system header: its names and macros could clash with a user's.
#pragma once
#pragma GCC visibility push(default)

namespace nau {

struct Index { unsigned x; };
struct Barrier { unsigned long long state; };

// The real one is opaque. Python fills this one in: see arguments.py.
struct alignas(64) TensorMap {
  char* base;
  unsigned long long shape[5], strides[5];
  unsigned short box[5], rank, swizzle, steps[5], rounds;  // a rank of 0 marks the map of an empty tensor
};

#define NAU_UNARY(F) \
  F(exp) F(exp2) F(expm1) F(log) F(log2) F(log10) F(log1p) F(sqrt) F(sin) F(cos) F(tan) F(asin) F(acos) F(atan) \
  F(sinh) F(cosh) F(tanh) F(asinh) F(acosh) F(atanh) F(erf) F(erfc) F(floor) F(ceil)
#define NAU_BINARY(F) F(atan2) F(pow) F(fmod)
#define NAU_DECLARE(name) float name(float); double name(double);
NAU_UNARY(NAU_DECLARE) NAU_DECLARE(abs) NAU_DECLARE(rsqrt) NAU_DECLARE(round)
#undef NAU_DECLARE
#define NAU_DECLARE(name) float name(float, float); double name(double, double);
NAU_BINARY(NAU_DECLARE)
#undef NAU_DECLARE
float fma(float, float, float);
double fma(double, double, double);
float min(float, float);
float max(float, float);
inline float rounded_mul(float a, float b) { return a * b; }
inline double rounded_mul(double a, double b) { return a * b; }
inline unsigned high_product(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
template <class T> int popcount(T x) { return sizeof(T) == 8 ? __builtin_popcountll(x) : __builtin_popcount(x); }
float fast_exp2(float);
float fast_log2(float);
float fast_tanh(float);
float fast_reciprocal(float);
float fast_divide(float, float);

char* shared_memory();

namespace emulator {

enum class Line : int {};  // of the kernel's source

extern Index thread_index asm("nau_thread_index"), block_index asm("nau_block_index"), grid_size asm("nau_grid_size");

unsigned short encode_f16(float);
unsigned short encode_bf16(float);
float decode_f16(unsigned short);
float decode_fp8(unsigned char bits, int mantissa);

[[noreturn]] void refuse(const char* what, Line);
[[noreturn]] void fail_assertion(const char* message);
void read(void* value, const void* address, int bytes, Line);
void write(void* address, const void* value, int bytes, Line);

void named_barrier(int id, int threads, bool wait, Line);
void block_barrier(Line);
void shuffle(void* value, int bytes, int mask, bool from_first, Line);

void copy_async(void* shared, const void* global, int bytes, bool valid, Line);
void copy_commit();
void copy_wait(int pending);
void ldmatrix(unsigned* registers, const void* row, int count, bool transpose, Line);
void stmatrix(void* row, const unsigned* registers, int count, bool transpose, Line);

enum class Term { F16, BF16, TF32, E4M3, E5M2, S8, U8 };  // the type of a product's operands
void mma(void* d, const unsigned* a, const unsigned* b, Term, Line);
void mma(double* d, const double* a, const double* b, Line);

void barrier_init(Barrier*, int count, Line);
void barrier_arrive(Barrier*, int bytes, Line);
void barrier_arrive_remote(Barrier*, int rank, Line);
void barrier_wait(Barrier*, int parity, Line);
void fence_async();

void cluster_arrive(bool release, Line);
void cluster_wait(const char* what, Line);
void read_remote(void* value, const void* address, int rank, int bytes, Line);
void write_remote(void* address, int rank, const void* value, int bytes, Line);

// Being made from an int, a coordinate can note the line of its call. One that was left out has line 0.
struct Coordinate {
  int value = 0, line = 0;
  Coordinate() = default;
  Coordinate(long long value, int line = __builtin_LINE()) : value(value), line(line) {}
};
struct Corner { Coordinate at[5]; };
void tma_load(void* shared, const TensorMap&, Barrier*, const Corner&);
void tma_multicast(void* shared, const TensorMap&, Barrier*, unsigned mask, const Corner&);
void tma_store(const TensorMap&, const void* shared, const Corner&);
void tma_commit();
void tma_wait(int pending);

struct Product {
  int columns;
  Term term;
  bool transpose_a, transpose_b, accumulate;
  void* d;
  const unsigned* a_registers;  // or null, and the descriptor `a`
  unsigned long long a, b;
};
unsigned long long descriptor(const void* shared, unsigned leading, unsigned stride, int swizzle, Line);
void wgmma(Product, Line);
void wgmma_fence(Line);
void wgmma_commit(Line);
void wgmma_wait(int pending, Line);
void set_registers(int count, bool claim, Line);

}  // namespace emulator
}  // namespace nau

#pragma GCC visibility pop

// The prelude as g++ sees it. Arithmetic is the device's own text; memory and instructions go to the runtime.
#include "calls.h"
#undef NAU_UNARY
#undef NAU_BINARY

#define __global__
#define __device__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
#define __cluster_dims__(...)
#define NAU_HERE emulator::Line line = emulator::Line(__builtin_LINE())

#pragma GCC visibility push(default)
extern nau::Index threadIdx asm("nau_thread_index"), blockIdx asm("nau_block_index"), gridDim asm("nau_grid_size");
#pragma GCC visibility pop

namespace nau {

#include "bits.cuh"

struct f16 {
  unsigned short bits;
  static f16 nearest(float x) { return {emulator::encode_f16(x)}; }
  static unsigned two(float lo, float hi) { return nearest(lo).bits | unsigned(nearest(hi).bits) << 16; }
  float wide() const { return emulator::decode_f16(bits); }
};
struct bf16 {
  unsigned short bits;
  static bf16 nearest(float x) { return {emulator::encode_bf16(x)}; }
  static unsigned two(float lo, float hi) { return nearest(lo).bits | unsigned(nearest(hi).bits) << 16; }
  float wide() const { return __builtin_bit_cast(float, unsigned(bits) << 16); }
};
struct f8e4m3 {
  unsigned char bits;
  static f8e4m3 nearest(float x) { return {encode_fp8<3, 7, 0x7e>(x)}; }
  static unsigned two(float lo, float hi) { return nearest(lo).bits | nearest(hi).bits << 8; }
  float wide() const { return emulator::decode_fp8(bits, 3); }
};
struct f8e5m2 {
  unsigned char bits;
  static f8e5m2 nearest(float x) { return {encode_fp8<2, 15, 0x7b>(x)}; }
  static unsigned two(float lo, float hi) { return nearest(lo).bits | nearest(hi).bits << 8; }
  float wide() const { return emulator::decode_fp8(bits, 2); }
};

template <class T> T accurate_exp(T x) { return exp(x); }

#include "casts.cuh"
#include "arithmetic.cuh"
#include "pairs.cuh"
#include "random.cuh"

template <class T> const T* once(const T* p) { return p; }  // only a hint

template <class T> T load(const T* p, NAU_HERE) {
  T value;
  emulator::read(&value, p, sizeof(T), line);
  if constexpr (same<T, bool>) return *(const unsigned char*)&value != 0;
  else return value;
}

// Of a Pair, since racing stores are compared by their bytes.
template <class T> void clear_padding(T& pair) {
  for (int i = sizeof pair.value; i < 8; ++i) ((char*)&pair)[i] = 0;
}

template <class T, class V> void store(T* p, V given, NAU_HERE) {
  T value = given;
  if constexpr (sizeof(T) == 16) clear_padding(value);
  emulator::write(p, &value, sizeof(T), line);
}

// An atomic update is checked as a load: it races with a plain store, but not with another update.
#define NAU_ATOMIC(name, result) \
  template <class T, class V> void atomic_##name(T* p, V given, NAU_HERE) { const T old = load(p, line), term = given; *p = result; }
NAU_ATOMIC(add, add(old, term)) NAU_ATOMIC(mul, mul(old, term)) NAU_ATOMIC(min, min(old, term)) NAU_ATOMIC(max, max(old, term))
NAU_ATOMIC(or, old || term) NAU_ATOMIC(and, old && term) NAU_ATOMIC(tally, tally(old, term))

template <int BYTES> constexpr bool one_access = BYTES <= 16 && (BYTES & (BYTES - 1)) == 0;

template <int N, class R, class T> void load_vector(R* registers, const T* p, bool valid = true, NAU_HERE) {
  static_assert(one_access<N * sizeof(T)>);
  if (!valid) {
    for (int i = 0; i < N; ++i) registers[i] = R{};
  } else if constexpr (same<R, T>) {
    emulator::read(registers, p, N * sizeof(T), line);
    if constexpr (same<T, bool>)
      for (int i = 0; i < N; ++i) registers[i] = ((const unsigned char*)registers)[i] != 0;
  } else {
    T raw[N];
    emulator::read(raw, p, sizeof raw, line);
    for (int i = 0; i < N; ++i) registers[i] = widen(raw[i]);
  }
}

template <int N, class T, class R> void store_vector(T* p, const R* registers, NAU_HERE) {
  static_assert(one_access<N * sizeof(T)>);
  if constexpr (same<R, T>) {
    emulator::write(p, registers, N * sizeof(T), line);
  } else {
    T raw[N];
    for (int i = 0; i < N; ++i) raw[i] = cast<T>(registers[i]);
    emulator::write(p, raw, sizeof raw, line);
  }
}

inline void sync(NAU_HERE) { emulator::block_barrier(line); }
inline void sync_group(int id, int threads, NAU_HERE) { emulator::named_barrier(id, threads, true, line); }
inline void arrive_group(int id, int threads, NAU_HERE) { emulator::named_barrier(id, threads, false, line); }
template <class T> T shuffle_xor(T x, int mask, NAU_HERE) { return emulator::shuffle(&x, sizeof x, mask, false, line), x; }
template <class T, class Lane> T shuffle(T x, Lane lane, int width, NAU_HERE) {
  return emulator::shuffle(&x, sizeof x, (threadIdx.x ^ unsigned(lane)) & (width - 1), false, line), x;
}
inline void assume(bool) {}
template <int RESIDENT> void await_earlier_kernels() {}  // launches run one at a time
inline long long thread_in_grid(int threads) { return (long long)blockIdx.x * threads + threadIdx.x; }
inline void require(bool holds, const char* message) { if (!holds) emulator::fail_assertion(message); }
inline int warp_uniform(int x, NAU_HERE) { return emulator::shuffle(&x, sizeof x, 0, true, line), x; }

template <int BYTES, class T> void copy_async(T* shared, const T* global, bool valid, NAU_HERE) {
  static_assert(BYTES >= 4 && one_access<BYTES>);
  emulator::copy_async(shared, global, BYTES, valid, line);
}
using emulator::copy_commit;
template <int PENDING> void copy_wait() { emulator::copy_wait(PENDING); }

template <int COUNT, bool TRANSPOSE, class T> void ldmatrix(unsigned* registers, const T* row, NAU_HERE) {
  static_assert(one_access<4 * COUNT>);
  emulator::ldmatrix(registers, row, COUNT, TRANSPOSE, line);
}
template <int COUNT, bool TRANSPOSE = false, class T> void stmatrix(T* row, const unsigned* registers, NAU_HERE) {
  static_assert(one_access<4 * COUNT>);
  emulator::stmatrix(row, registers, COUNT, TRANSPOSE, line);
}

namespace emulator {
// D is the accumulator's type.
template <class T, class D> constexpr Term term_of() {
  static_assert(same<D, int> ? same<T, signed char> || same<T, unsigned char> : same<D, float> && (__is_class(T) || same<T, float>),
                "these operands have no such accumulator");
  return same<T, f16> ? Term::F16 : same<T, bf16> ? Term::BF16 : same<T, float> ? Term::TF32 : same<T, f8e4m3> ? Term::E4M3
         : same<T, f8e5m2> ? Term::E5M2 : same<T, signed char> ? Term::S8 : Term::U8;
}
template <int N, class T, int TRANSPOSE_A, int TRANSPOSE_B, class D>
void issue(D* d, const unsigned* registers, unsigned long long a, unsigned long long b, bool accumulate, Line line) {
  static_assert(N > 0 && N <= 256 && N % (same<D, int> && N > 32 ? 16 : 8) == 0, "wgmma has no such width");
  static_assert(sizeof(T) == 2 || !(TRANSPOSE_A || TRANSPOSE_B), "wgmma transposes only 16-bit operands");
  wgmma({N, term_of<T, D>(), TRANSPOSE_A, TRANSPOSE_B, accumulate, d, registers, a, b}, line);
}
}  // namespace emulator

template <class T, class D> void mma(D* d, const unsigned* a, const unsigned* b, NAU_HERE) {
  emulator::mma(d, a, b, emulator::term_of<T, D>(), line);
}
template <class T> void mma(double* d, const double* a, const double* b, NAU_HERE) { emulator::mma(d, a, b, line); }

// A cooperative launch runs as one cluster.
inline void grid_sync(unsigned*, unsigned, NAU_HERE) { emulator::cluster_arrive(true, line), emulator::cluster_wait("grid_sync", line); }

#ifdef NAUTILUS_HOPPER
inline void barrier_init(Barrier* bar, int count, NAU_HERE) { emulator::barrier_init(bar, count, line); }
inline void barrier_expect(Barrier* bar, int bytes, NAU_HERE) { emulator::barrier_arrive(bar, bytes, line); }
inline void barrier_arrive(Barrier* bar, NAU_HERE) { emulator::barrier_arrive(bar, 0, line); }
inline void barrier_wait(Barrier* bar, int parity, NAU_HERE) { emulator::barrier_wait(bar, parity, line); }
using emulator::Coordinate, emulator::fence_async, emulator::tma_commit;

inline void tma_load(void* shared, const TensorMap& map, Barrier* bar, Coordinate c0, Coordinate c1 = {},
                     Coordinate c2 = {}, Coordinate c3 = {}, Coordinate c4 = {}) {
  emulator::tma_load(shared, map, bar, {{c0, c1, c2, c3, c4}});
}
inline void tma_store(const TensorMap& map, const void* shared, Coordinate c0, Coordinate c1 = {}, Coordinate c2 = {},
                      Coordinate c3 = {}, Coordinate c4 = {}) {
  emulator::tma_store(map, shared, {{c0, c1, c2, c3, c4}});
}
template <int PENDING> void tma_wait() { emulator::tma_wait(PENDING); }
inline void tma_prefetch(const TensorMap&) {}  // only a hint

inline unsigned long long descriptor(const void* shared, unsigned leading, unsigned stride, int swizzle, NAU_HERE) {
  return emulator::descriptor(shared, leading, stride, swizzle, line);
}
template <int N, class T, int TRANSPOSE_A, int TRANSPOSE_B, class D>
void wgmma(D* d, unsigned long long a, unsigned long long b, bool accumulate = true, NAU_HERE) {
  emulator::issue<N, T, TRANSPOSE_A, TRANSPOSE_B>(d, nullptr, a, b, accumulate, line);
}
template <int N, class T, int TRANSPOSE_B, class D>
void wgmma_registers(D* d, const unsigned* a, unsigned long long b, bool accumulate = true, NAU_HERE) {
  emulator::issue<N, T, 0, TRANSPOSE_B>(d, a, 0, b, accumulate, line);
}
inline void wgmma_fence(NAU_HERE) { emulator::wgmma_fence(line); }
inline void wgmma_commit(NAU_HERE) { emulator::wgmma_commit(line); }
template <int PENDING> void wgmma_wait(NAU_HERE) { emulator::wgmma_wait(PENDING, line); }
template <int N> void release_registers(NAU_HERE) { emulator::set_registers(N, false, line); }
template <int N> void claim_registers(NAU_HERE) { emulator::set_registers(N, true, line); }

inline void cluster_arrive(NAU_HERE) { emulator::cluster_arrive(false, line); }
inline void cluster_wait(NAU_HERE) { emulator::cluster_wait("cluster_wait", line); }
inline void cluster_sync(NAU_HERE) { emulator::cluster_arrive(true, line), emulator::cluster_wait("cluster_sync", line); }
inline void barrier_arrive_remote(Barrier* bar, int rank, NAU_HERE) { emulator::barrier_arrive_remote(bar, rank, line); }
inline void tma_multicast(void* shared, const TensorMap& map, Barrier* bar, unsigned short mask, Coordinate c0,
                          Coordinate c1 = {}, Coordinate c2 = {}, Coordinate c3 = {}, Coordinate c4 = {}) {
  emulator::tma_multicast(shared, map, bar, mask, {{c0, c1, c2, c3, c4}});
}
template <class T> T load_remote(const T* shared, int rank, NAU_HERE) {
  T value;
  emulator::read_remote(&value, shared, rank, sizeof(T), line);
  return value;
}
template <class T, class V> void store_remote(T* shared, int rank, V given, NAU_HERE) {
  T value = given;
  if constexpr (sizeof(T) == 16) clear_padding(value);
  emulator::write_remote(shared, rank, &value, sizeof(T), line);
}
#endif
template <class T, int N> void pin(T (&)[N]) {}  // only restrains the compiler

namespace emulator {

// How the runtime calls a kernel. The signature has a letter for each parameter, for Python to check the launch against.
struct Entry {
  void (*enter)(void** arguments);
  const char* signature;
};
template <class T> constexpr char letter = same<T, TensorMap> ? 'm' : same<T, float> ? 'f' : same<T, double> ? 'd' : '0' + sizeof(T);
template <class T> constexpr char letter<T*> = 'p';

template <auto KERNEL> struct Thunk;
template <class... A, void (*KERNEL)(A...)> struct Thunk<KERNEL> {
  struct Call { Call(A... values) { KERNEL(values...); } };
  static void enter(void** next) { Call{*(A*)*next++...}; }  // braces evaluate from left to right
  static constexpr char signature[] = {letter<A>..., 0};
  static constexpr Entry entry = {enter, signature};
};

// What -fsanitize calls. The first argument starts with the file and the line.
struct Place { const char* file; Line line; };
void out_of_bounds(Place*) asm("__ubsan_handle_out_of_bounds_abort");
void out_of_bounds(Place* at) { refuse("an index is outside a thread's own array", at->line); }
void zero_divisor(Place*) asm("__ubsan_handle_divrem_overflow_abort");
void zero_divisor(Place* at) { refuse("an integer is divided by zero", at->line); }

}  // namespace emulator
}  // namespace nau

#undef NAU_HERE
#undef NAUTILUS_HOPPER

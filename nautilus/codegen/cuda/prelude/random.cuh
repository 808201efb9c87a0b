// Random numbers as functions of integers, bit for bit those of lang/ir/random.py. Plain C++, which the emulator shares.

// Philox4x32-10: four words from a key and the two halves of a counter.
struct Philox {
  unsigned a, b, c, d;
  __device__ __forceinline__ Philox(unsigned long long key, unsigned long long low, unsigned long long high)
      : a(low), b(low >> 32), c(high), d(high >> 32) {
    #pragma unroll
    for (unsigned n = 0; n < 10; ++n) {
      const unsigned p = a, q = c;
      a = high_product(q, 0xCD9E8D57u) ^ b ^ (unsigned(key) + n * 0x9E3779B9u);
      c = high_product(p, 0xD2511F53u) ^ d ^ (unsigned(key >> 32) + n * 0xBB67AE85u);
      b = q * 0xCD9E8D57u, d = p * 0xD2511F53u;
    }
  }
};

// Scrambles 64 bits one to one, as SplitMix64 does.
__device__ __forceinline__ unsigned long long mixed(unsigned long long x) {
  x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9ull;
  x = (x ^ x >> 27) * 0x94D049BB133111EBull;
  return x ^ x >> 31;
}

// The words for the arguments of a random function, whose last has been divided by 4. `start` begins their hash.
template <class... Integers> __device__ __forceinline__ Philox draw(long long start, Integers... integers) {
  constexpr int LAST = sizeof...(integers) - 1;
  const long long given[] = {(long long)integers...};
  unsigned long long stream = start;
  #pragma unroll
  for (int at = 1; at < LAST; ++at) stream = mixed(stream) + given[at];
  return Philox(LAST ? given[0] : 0, given[LAST], stream);
}

// One of four neighbours, from 0 to 3: a multiple of 2^-24 in [0, 1).
template <class... Integers> __device__ __forceinline__ float uniform_at(int place, Integers... integers) {
  const Philox words = draw(sizeof...(integers), integers...);
  const unsigned word = place & 2 ? (place & 1 ? words.d : words.c) : (place & 1 ? words.b : words.a);
  return float(word >> 8) * 0x1p-24f;
}

// A polynomial, with the highest power first.
template <class... Rest> __device__ __forceinline__ float series(float x, float total, Rest... coefficients) {
  return ((total = fma(total, x, float(coefficients))), ...);
}

// sqrt(-2 log(u)) for the u in (0, 1] that a word stands for. Each step is rounded as IEEE 754 says, unlike logf.
__device__ __forceinline__ float normal_radius(unsigned word) {
  const int bits = bit_cast<int>(float(word | 1)), exponent = (bits - 0x3F3504F3) >> 23;
  const float near_one = bit_cast<float>(bits - (exponent << 23)), ratio = (near_one - 1) / (near_one + 1);
  const float rest = rounded_mul(ratio, series(rounded_mul(ratio, ratio), -4. / 9, -4. / 7, -4. / 5, -4. / 3, -4.));
  return sqrt(fma(float(32 - exponent), float(1.3862943611198906), rest));
}

// One of four neighbours: a standard normal number, by the method of Box and Muller. Two words make two of them.
template <class... Integers> __device__ __forceinline__ float normal_at(int place, Integers... integers) {
  const Philox words = draw(-int(sizeof...(integers)), integers...);
  const unsigned turn = place & 2 ? words.d : words.b;
  const float radius = normal_radius(place & 2 ? words.c : words.a);
  const float angle = rounded_mul(float(int(turn << 1 | 1)), float(3.141592653589793 * 0x1p-32));
  const float square = rounded_mul(angle, angle);
  const float sine = series(square, 1. / 6227020800, -1. / 39916800, 1. / 362880, -1. / 5040, 1. / 120, -1. / 6, 1.);
  const float cosine = series(square, 1. / 479001600, -1. / 3628800, 1. / 40320, -1. / 720, 1. / 24, -1. / 2, 1.);
  return rounded_mul(turn >> 31 ? -radius : radius, place & 1 ? rounded_mul(angle, sine) : cosine);
}

// The arithmetic of tensor cores. A product takes 32 bytes of terms, which lie in the same words whatever their type.
#pragma once
#include <cstring>

#include "calls.h"

namespace nau::emulator {

constexpr int MOST_TERMS = 32;

inline int terms_per_word(Term term) { return term == Term::TF32 ? 1 : term == Term::F16 || term == Term::BF16 ? 2 : 4; }

// Integers too are multiplied as floats: 32 products of bytes sum to less than 2^24, so that is exact.
inline float element(unsigned word, int index, Term term) {
  switch (term) {
    case Term::F16: return decode_f16(word >> 16 * index);
    case Term::BF16: return __builtin_bit_cast(float, word >> 16 * index << 16);
    case Term::TF32: return __builtin_bit_cast(float, word & 0xffffe000);
    case Term::E4M3: return decode_fp8(word >> 8 * index, 3);
    case Term::E5M2: return decode_fp8(word >> 8 * index, 2);
    case Term::S8: return (signed char)(word >> 8 * index);
    case Term::U8: return (unsigned char)(word >> 8 * index);
  }
  __builtin_trap();
}

// An accumulator is a float or an int, so it is handled as its bits.
inline unsigned word_at(const void* address) {
  unsigned bits;
  return memcpy(&bits, address, 4), bits;
}

inline void set_word(void* address, unsigned bits) { memcpy(address, &bits, 4); }

inline unsigned accumulated(unsigned before, float sum, Term term) {
  if (term == Term::S8 || term == Term::U8) return before + int(sum);
  return __builtin_bit_cast(unsigned, __builtin_bit_cast(float, before) + sum);
}

}  // namespace nau::emulator

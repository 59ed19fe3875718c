// The vector types, for the `kLanes` that an instruction set's header has given, and what the
// compiler's vector extensions do well on all of them.
#pragma once

#include <immintrin.h>

#include <cmath>
#include <cstdint>
#include <cstring>

#define GMP_INLINE inline __attribute__((always_inline))
#define GMP_LAMBDA __attribute__((always_inline))

namespace gmp {

struct BF16 {
  uint16_t bits;
};
struct F16 {
  uint16_t bits;
};

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = uint16_t __attribute__((vector_size(2 * kLanes)));
// A whole register of 16-bit values.
using Halves = int16_t __attribute__((vector_size(4 * kLanes)));

// Two vectors, in whichever order their storage type loads fastest.
constexpr int kPairLanes = 2 * kLanes;
struct Pair {
  Vec a, b;

  GMP_INLINE Pair operator+(Pair other) const { return {a + other.a, b + other.b}; }
  GMP_INLINE Pair operator-(Pair other) const { return {a - other.a, b - other.b}; }
  GMP_INLINE Pair operator*(Pair other) const { return {a * other.a, b * other.b}; }
};

// Where element i lies in an fp32 array that is ordered to go with T's pairs.
template <class T>
GMP_INLINE int64_t paired(int64_t i) {
  return i;
}

template <class To>
GMP_INLINE To read(const void* p) {
  To value;
  std::memcpy(&value, p, sizeof value);
  return value;
}

GMP_INLINE Vec splat(float x) { return x - Vec{}; }
GMP_INLINE Ints lane_numbers() {
  static constexpr int32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return read<Ints>(numbers);
}
GMP_INLINE float sum(Vec v) {
#pragma GCC unroll 4
  for (int half = kLanes / 2; half > 0; half /= 2) v += __builtin_shuffle(v, lane_numbers() ^ half);
  return v[0];
}
GMP_INLINE Vec abs(Vec v) { return Vec(Bits(v) & 0x7fffffff); }
// Limits v to [low, high]. A NaN stays a NaN, so that an overflow is never hidden.
GMP_INLINE Vec clamp(Vec v, Vec low, Vec high) {
  v = low > v ? low : v;
  return high < v ? high : v;
}

// Rounds to nearest even; the result is in the upper half of each lane. A NaN keeps its sign and
// its upper bits and turns quiet, as in the CPUs that have an instruction for this.
GMP_INLINE Bits bf16_bits(Vec v) {
  const Bits u = Bits(v);
  return v == v ? u + 0x7fff + ((u >> 16) & 1) : u | 0x400000;
}

GMP_INLINE Vec load(const float* p) { return read<Vec>(p); }
// Unlike memcpy, a store of these types cannot change a pointer, so loops keep theirs in registers.
GMP_INLINE void store(float* p, Vec v) {
  typedef float Unaligned __attribute__((vector_size(sizeof v), aligned(4)));
  *reinterpret_cast<Unaligned*>(p) = v;
}
GMP_INLINE void store_shorts(void* p, Shorts v) {
  typedef uint16_t Unaligned __attribute__((vector_size(sizeof v), aligned(2)));
  *static_cast<Unaligned*>(p) = v;
}
GMP_INLINE void store_halves(BF16* p, Halves v) {
  typedef uint16_t Unaligned __attribute__((vector_size(sizeof v), aligned(2)));
  *reinterpret_cast<Unaligned*>(p) = Unaligned(v);
}

}  // namespace gmp

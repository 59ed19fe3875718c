// The SIMD vector types, and the operations that GCC's vector extensions compile well for every
// instruction set. The including header must define `kLanes` first.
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

// A Pair is two float32 vectors. Its elements are in whichever order is fastest to load from their
// storage type; see `paired`.
constexpr int kPairLanes = 2 * kLanes;
struct Pair {
  Vec a, b;

  Pair() = default;
  GMP_INLINE Pair(Vec a, Vec b) : a(a), b(b) {}
  // GCC may make an implicit copy through the stack, 128 bits at a time. A wider load of the result
  // then stalls, which made a BatchNorm's sums ten times slower with AVX2.
  GMP_INLINE Pair(const Pair& other) : a(other.a), b(other.b) {}
  GMP_INLINE Pair& operator=(const Pair& other) { return a = other.a, b = other.b, *this; }

  GMP_INLINE Pair operator+(Pair other) const { return {a + other.a, b + other.b}; }
  GMP_INLINE Pair operator-(Pair other) const { return {a - other.a, b - other.b}; }
  GMP_INLINE Pair operator*(Pair other) const { return {a * other.a, b * other.b}; }
};

// The index at which to put element i of a float32 array, such as a bias, so that its Pairs line up
// with Pairs loaded from an array of T.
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

// Rounds float32 to bfloat16, to nearest even, and leaves the result in the upper 16 bits of each
// lane. A NaN keeps its sign and upper bits and becomes a quiet NaN, as with the hardware
// instruction.
GMP_INLINE Bits bf16_bits(Vec v) {
  const Bits u = Bits(v);
  return v == v ? u + 0x7fff + ((u >> 16) & 1) : u | 0x400000;
}

GMP_INLINE Vec load(const float* p) { return read<Vec>(p); }
// These store through typed pointers rather than memcpy. The compiler must assume that memcpy can
// overwrite any variable, and would reload a loop's pointers after every store.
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

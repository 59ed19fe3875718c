// Two vectors of fp32 lanes, in whichever order their storage type loads fastest. For bfloat16 on
// AVX2 that is the even elements and then the odd ones, which takes half the instructions.
#pragma once

#include "simd.h"

namespace gmp {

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
template <class T>
GMP_INLINE Pair load_pair(const T* p) {
  return {load(p), load(p + kLanes)};
}
// A NaN has to be a quiet one, as all that arithmetic makes are.
template <class T>
GMP_INLINE void store(T* p, Pair v) {
  store_two(p, v.a, v.b);
}
// The same for values that T holds exactly, which need no rounding.
template <class T>
GMP_INLINE void store_exact(T* p, Pair v) {
  store(p, v);
}

#ifdef __AVX512BF16__

GMP_INLINE void store_exact(BF16* p, Pair v) {
  store_halves(p, upper_halves(Bits(v.a), Bits(v.b)));
}
// The CPU's own rounding flushes denormals, as a layer's arithmetic does.
GMP_INLINE __m512i rounded_halves(Pair v) { return __m512i(_mm512_cvtne2ps_pbh(v.b, v.a)); }
GMP_INLINE void store(BF16* p, Pair v) { store_halves(p, rounded_halves(v)); }

#elif defined(__AVX2__)

template <>
GMP_INLINE int64_t paired<BF16>(int64_t i) {
  return (i & -kPairLanes) + (i & 1) * kLanes + (i % kPairLanes) / 2;
}
GMP_INLINE Pair load_pair(const BF16* p) {
  const Bits both = read<Bits>(p);
  return {Vec(both << 16), Vec(both & 0xffff0000)};
}
GMP_INLINE __m256i upper_halves(Pair v) {
  return _mm256_blend_epi16(__m256i(Bits(v.a) >> 16), __m256i(v.b), 0xaa);
}
GMP_INLINE void store_halves(BF16* p, __m256i v) {
  typedef uint16_t Unaligned __attribute__((vector_size(32), aligned(2)));
  *reinterpret_cast<Unaligned*>(p) = Unaligned(v);
}
GMP_INLINE void store_exact(BF16* p, Pair v) { store_halves(p, upper_halves(v)); }
GMP_INLINE void store(BF16* p, Pair v) {
  const __m256i upper = upper_halves(v);
  const __m256i lower = _mm256_blend_epi16(__m256i(v.a), __m256i(Bits(v.b) << 16), 0xaa);
  // The average's top bit is the carry of rounding to nearest even.
  const __m256i bias = (upper & _mm256_set1_epi16(1)) | _mm256_set1_epi16(0x7ffe);
  const __m256i carry = _mm256_srli_epi16(_mm256_avg_epu16(lower, bias), 15);
  // A carry must not turn the last NaN of either sign into a zero.
  store_halves(p, _mm256_max_epu16(_mm256_adds_epi16(upper, carry), upper));
}

#endif

// These take min(n, kPairLanes) elements. The others read as zero.
template <class T>
GMP_INLINE Pair load_pair(const T* p, int64_t n) {
  if (n >= kPairLanes) return load_pair(p);
#ifdef __AVX512BF16__
  return {load(p, n), n > kLanes ? load_part(p + kLanes, n - kLanes) : Vec{}};
#else
  T lanes[kPairLanes] = {};
  std::memcpy(lanes, p, n * sizeof(T));
  return load_pair(lanes);
#endif
}
template <class T>
GMP_INLINE void store(T* p, Pair v, int64_t n) {
  if (n >= kPairLanes) return store(p, v);
  T lanes[kPairLanes];
  store(lanes, v);
#ifdef __AVX512BF16__
  if constexpr (sizeof(T) == 2)
    return _mm512_mask_storeu_epi16(p, first_lanes(n), read<__m512i>(lanes));
#endif
  std::memcpy(p, lanes, n * sizeof(T));
}
template <class T>
GMP_INLINE void store_exact(T* p, Pair v, int64_t n) {
  n >= kPairLanes ? store_exact(p, v) : store(p, v, n);
}

template <class F>
GMP_INLINE void for_pairs(int64_t n, const F& f) {
  for_lanes<F, kPairLanes>(n, f);
}

}  // namespace gmp

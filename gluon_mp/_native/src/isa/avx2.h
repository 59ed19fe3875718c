// AVX2 with FMA and F16C: Intel from Haswell on, and AMD from Zen on.
#pragma once

#include "isa/eight_lanes.h"

namespace gmp {

constexpr bool kHasFma = true;

GMP_INLINE Vec sqrt(Vec v) { return _mm256_sqrt_ps(v); }
GMP_INLINE Vec load(const BF16* p) {
  return Vec(Bits(_mm256_cvtepu16_epi32(read<__m128i>(p))) << 16);
}
GMP_INLINE void store_bits(void* p, Bits bits) {
  const __m256i lanes = __m256i(bits);
  const __m128i packed =
      _mm_packus_epi32(_mm256_castsi256_si128(lanes), _mm256_extracti128_si256(lanes, 1));
  store_shorts(p, Shorts(packed));
}
GMP_INLINE void store_two(BF16* p, Vec first, Vec second) {
  const __m256i packed =
      _mm256_packus_epi32(__m256i(bf16_bits(first) >> 16), __m256i(bf16_bits(second) >> 16));
  store_halves(p, Halves(_mm256_permute4x64_epi64(packed, 0xd8)));
}
GMP_INLINE Vec load(const F16* p) { return _mm256_cvtph_ps(read<__m128i>(p)); }
GMP_INLINE void store(F16* p, Vec v) {
  const __m128i packed = _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT);
  store_shorts(p, Shorts(packed));
}
GMP_INLINE Halves join_halves(Bits low, Bits high) {
  return Halves(_mm256_blend_epi16(__m256i(low), __m256i(high), 0xaa));
}

}  // namespace gmp

#include "isa/interleaved.h"

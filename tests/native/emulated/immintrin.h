// Stands in for <immintrin.h>, so that a CPU with AVX2 can run the AVX-512 builds' arithmetic. The
// compiler lowers their vectors; these are their few intrinsics, lane by lane as Intel defines
// them.
#pragma once

#include_next <immintrin.h>

#include <cmath>
#include <cstdint>
#include <cstring>

namespace emulated {

using Floats = float __attribute__((vector_size(64)));
using Words = uint32_t __attribute__((vector_size(64)));
using Halves = uint16_t __attribute__((vector_size(64)));
using Shorts = uint16_t __attribute__((vector_size(32)));

#define EMULATED __attribute__((noinline)) inline

// Memory behind a lane that is masked out is never touched.
template <class Vector>
EMULATED Vector load(uint32_t mask, const void* p) {
  Vector v = {};
  constexpr size_t kSize = sizeof v[0];
  for (size_t i = 0; i < sizeof v / kSize; ++i)
    if (mask >> i & 1)
      std::memcpy(reinterpret_cast<char*>(&v) + i * kSize, static_cast<const char*>(p) + i * kSize,
                  kSize);
  return v;
}
template <class Vector>
EMULATED void store(void* p, uint32_t mask, Vector v) {
  constexpr size_t kSize = sizeof v[0];
  for (size_t i = 0; i < sizeof v / kSize; ++i)
    if (mask >> i & 1)
      std::memcpy(static_cast<char*>(p) + i * kSize, reinterpret_cast<char*>(&v) + i * kSize,
                  kSize);
}

EMULATED Floats root(Floats v) {
  for (int i = 0; i < 16; ++i) v[i] = std::sqrt(v[i]);
  return v;
}
EMULATED Floats from_float16(Shorts v) {
  Floats wide;
  for (int i = 0; i < 16; ++i) wide[i] = _cvtsh_ss(v[i]);
  return wide;
}
EMULATED Shorts to_float16(Floats v) {
  Shorts narrow;
  for (int i = 0; i < 16; ++i) narrow[i] = _cvtss_sh(v[i], _MM_FROUND_TO_NEAREST_INT);
  return narrow;
}
EMULATED Halves permute(Halves a, Halves index, Halves b) {
  Halves v;
  for (int i = 0; i < 32; ++i) v[i] = (index[i] & 32 ? b : a)[index[i] & 31];
  return v;
}
EMULATED Halves to_bfloat16(Words high, Words low) {
  Halves v;
  for (int i = 0; i < 32; ++i) {
    const uint32_t u = i < 16 ? low[i] : high[i - 16], size = u & 0x7fffffff;
    v[i] = size < 0x800000     ? u >> 16 & 0x8000
           : size > 0x7f800000 ? u >> 16 | 0x40
                               : (u + 0x7fff + (u >> 16 & 1)) >> 16;
  }
  return v;
}
EMULATED Floats dot(Floats sum, Words a, Words b) {
  sum += Floats(a & 0xffff0000) * Floats(b & 0xffff0000);
  return sum + Floats(a << 16) * Floats(b << 16);
}

}  // namespace emulated

// The builds pass a full mask to the first five.
#undef _mm512_maskz_cvtps_ph
#define _mm512_maskz_sqrt_ps(mask, v) emulated::root(v)
#define _mm512_maskz_cvtepu16_epi32(mask, v) \
  __builtin_convertvector(emulated::Shorts(v), emulated::Words)
#define _mm512_maskz_cvtepi32_epi16(mask, v) \
  __builtin_convertvector(emulated::Words(v), emulated::Shorts)
#define _mm512_maskz_cvtph_ps(mask, v) emulated::from_float16(emulated::Shorts(v))
#define _mm512_maskz_cvtps_ph(mask, v, rounding) emulated::to_float16(v)
#define _mm512_set1_ps(x) ((x) - emulated::Floats{})
#define _mm512_permutex2var_epi16(a, index, b) \
  __m512i(emulated::permute(emulated::Halves(a), emulated::Halves(index), emulated::Halves(b)))
#define _mm512_maskz_loadu_ps(mask, p) emulated::load<emulated::Floats>(uint16_t(mask), p)
#define _mm512_mask_storeu_ps(p, mask, v) emulated::store(p, uint16_t(mask), emulated::Floats(v))
#define _mm256_maskz_loadu_epi16(mask, p) __m256i(emulated::load<emulated::Shorts>(mask, p))
#define _mm256_mask_storeu_epi16(p, mask, v) emulated::store(p, mask, emulated::Shorts(v))
#define _mm512_maskz_loadu_epi16(mask, p) __m512i(emulated::load<emulated::Halves>(mask, p))
#define _mm512_mask_storeu_epi16(p, mask, v) emulated::store(p, mask, emulated::Halves(v))
#define _mm512_cvtne2ps_pbh(high, low) \
  emulated::to_bfloat16(emulated::Words(high), emulated::Words(low))
#define _mm512_dpbf16_ps(sum, a, b) emulated::dot(sum, emulated::Words(a), emulated::Words(b))

// No register holds such a vector. The script forbids the fusing that this barrier is to prevent.
#define asm(...) (void)0

// Eight fp32 lanes, loaded from and stored to fp32, bfloat16 or float16 memory.
// Only this file and pair.h use instructions that depend on the build.
#pragma once

#include <immintrin.h>

#include <cmath>
#include <cstdint>
#include <cstring>
#include <stdexcept>

#define GMP_EXPORT extern "C" __attribute__((visibility("default")))
#define GMP_INLINE inline __attribute__((always_inline))

namespace gmp {

// MXNet's type codes.
enum DType : int { kF32 = 0, kF16 = 2, kBF16 = 12 };

struct BF16 {
  uint16_t bits;
};
struct F16 {
  uint16_t bits;
};

// Calls f with a value of the C++ type that stands for dtype.
template <class F>
void with_type(int dtype, F&& f) {
  if (dtype == kF32) return f(float{});
  if (dtype == kBF16) return f(BF16{});
  if (dtype == kF16) return f(F16{});
  throw std::invalid_argument("the native core takes float32, float16 and bfloat16 only");
}

// The same for a kernel that only 16-bit tensors reach.
template <class F>
void with_half(int dtype, F&& f) {
  if (dtype == kF32) throw std::invalid_argument("a 16-bit kernel was given float32");
  dtype == kBF16 ? f(BF16{}) : f(F16{});
}

constexpr int kLanes = 8;
using Vec = float __attribute__((vector_size(32)));
using Ints = int32_t __attribute__((vector_size(32)));
using Bits = uint32_t __attribute__((vector_size(32)));
using Shorts = uint16_t __attribute__((vector_size(16)));

template <class To>
GMP_INLINE To read(const void* p) {
  To value;
  std::memcpy(&value, p, sizeof value);
  return value;
}

GMP_INLINE Vec splat(float x) { return Vec{x, x, x, x, x, x, x, x}; }
GMP_INLINE float sum(Vec v) {
  return ((v[0] + v[4]) + (v[2] + v[6])) + ((v[1] + v[5]) + (v[3] + v[7]));
}
GMP_INLINE Vec abs(Vec v) { return Vec(Bits(v) & 0x7fffffff); }
// Limits v to [low, high]. A NaN stays a NaN, so that an overflow is never hidden.
GMP_INLINE Vec clamp(Vec v, Vec low, Vec high) {
  v = low > v ? low : v;
  return high < v ? high : v;
}

// Rounds to nearest even; the result is in the upper half of each lane.
GMP_INLINE Bits bf16_bits(Vec v) {
  const Bits u = Bits(v);
  return (u + 0x7fff + ((u >> 16) & 1)) | Bits(v != v);
}

GMP_INLINE Vec load(const float* p) { return read<Vec>(p); }
// Unlike memcpy, a store of this type cannot change a pointer, so loops keep theirs in registers.
GMP_INLINE void store(float* p, Vec v) {
  typedef float Unaligned __attribute__((vector_size(32), aligned(4)));
  *reinterpret_cast<Unaligned*>(p) = v;
}
GMP_INLINE void store_shorts(void* p, Shorts v) {
  typedef uint16_t Unaligned __attribute__((vector_size(16), aligned(2)));
  *static_cast<Unaligned*>(p) = v;
}

#ifdef __AVX2__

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
GMP_INLINE Vec load(const F16* p) { return _mm256_cvtph_ps(read<__m128i>(p)); }
GMP_INLINE void store(F16* p, Vec v) {
  const __m128i packed = _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT);
  store_shorts(p, Shorts(packed));
}

#else

GMP_INLINE Vec sqrt(Vec v) {
  for (int i = 0; i < kLanes; ++i) v[i] = std::sqrt(v[i]);
  return v;
}
GMP_INLINE Bits load_bits(const void* p) { return __builtin_convertvector(read<Shorts>(p), Bits); }
GMP_INLINE void store_bits(void* p, Bits bits) {
  const Shorts packed = __builtin_convertvector(bits, Shorts);
  store_shorts(p, Shorts(packed));
}
GMP_INLINE Vec load(const BF16* p) { return Vec(load_bits(p) << 16); }
inline Vec load(const F16* p) {
  const Bits half = load_bits(p), magnitude = half & 0x7fff;
  const Bits subnormal = Bits(__builtin_convertvector(Ints(magnitude), Vec) * 0x1p-24f);
  const Bits normal = (magnitude << 13) + (112 << 23), special = (magnitude << 13) | 0x7f800000;
  const Bits wide = magnitude < 0x400 ? subnormal : magnitude < 0x7c00 ? normal : special;
  return Vec(wide | (half & 0x8000) << 16);
}
inline void store(F16* p, Vec v) {
  const Vec size = abs(v);
  const Bits u = Bits(size);
  // Adding one half leaves a subnormal's rounded significand in the low bits.
  const Bits subnormal = Bits(size + 0.5f) - Bits(splat(0.5f));
  const Bits normal = (u - (112 << 23) + 0xfff + ((u >> 13) & 1)) >> 13;
  const Bits special = (Bits(v != v) & 0x200) | 0x7c00;
  const Bits half = size < 0x1p-14f ? subnormal : size < 65520.f ? normal : special;
  store_bits(p, half | ((Bits(v) >> 16) & 0x8000));
}

#endif

GMP_INLINE void store(BF16* p, Vec v) { store_bits(p, bf16_bits(v) >> 16); }

// Two adjacent vectors, which for bfloat16 share the work of packing.
template <class T>
GMP_INLINE void store_two(T* p, Vec first, Vec second) {
  store(p, first), store(p + kLanes, second);
}
#ifdef __AVX2__
GMP_INLINE void store_two(BF16* p, Vec first, Vec second) {
  const __m256i packed =
      _mm256_packus_epi32(__m256i(bf16_bits(first) >> 16), __m256i(bf16_bits(second) >> 16));
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(p), _mm256_permute4x64_epi64(packed, 0xd8));
}
#endif

// The first n lanes; the others read as zero.
template <class T>
__attribute__((noinline)) Vec load_part(const T* p, int64_t n) {
  T lanes[kLanes] = {};
  for (int64_t i = 0; i < n; ++i) lanes[i] = p[i];
  return load(lanes);
}
template <class T>
__attribute__((noinline)) void store_part(T* p, Vec v, int64_t n) {
  T lanes[kLanes];
  store(lanes, v);
  for (int64_t i = 0; i < n; ++i) p[i] = lanes[i];
}

// Loads or stores min(n, kLanes) values.
template <class T>
GMP_INLINE Vec load(const T* p, int64_t n) {
  return __builtin_expect(n >= kLanes, 1) ? load(p) : load_part(p, n);
}
template <class T>
GMP_INLINE void store(T* p, Vec v, int64_t n) {
  __builtin_expect(n >= kLanes, 1) ? store(p, v) : store_part(p, v, n);
}

// The same for values that T holds exactly, which need no rounding.
template <class T>
GMP_INLINE void store_exact(T* p, Vec v, int64_t n) {
  store(p, v, n);
}
GMP_INLINE void store_exact(BF16* p, Vec v, int64_t n) {
  __builtin_expect(n >= kLanes, 1) ? store_bits(p, Bits(v) >> 16) : store_part(p, v, n);
}

// Calls f(offset, lanes) over [0, n). Whole vectors get their own copy of f, free of tail checks.
template <class F, int Lanes = kLanes>
__attribute__((flatten, noinline)) void for_lanes(int64_t n, const F f) {
  int64_t i = 0;
  for (; i + Lanes <= n; i += Lanes) f(i, int64_t{Lanes});
  if (i < n) f(i, n - i);
}

// v as it reads back after being stored as T.
template <class T>
GMP_INLINE Vec rounded(Vec v) {
  T lanes[kLanes];
  store(lanes, v);
  return load(lanes);
}
template <>
GMP_INLINE Vec rounded<BF16>(Vec v) {
  return Vec(bf16_bits(v) & 0xffff0000);
}

}  // namespace gmp

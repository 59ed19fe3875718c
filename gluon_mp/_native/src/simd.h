// A vector of fp32 lanes, loaded from and stored to fp32, bfloat16 or float16 memory.
// Only this file, pair.h and math/paired.cc use instructions that depend on the build.
#pragma once

#include <immintrin.h>

#include <cmath>
#include <cstdint>
#include <cstring>
#include <stdexcept>

#define GMP_EXPORT extern "C" __attribute__((visibility("default")))
#define GMP_INLINE inline __attribute__((always_inline))
#define GMP_LAMBDA __attribute__((always_inline))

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

#ifdef __AVX512BF16__
constexpr int kLanes = 16;
#else
constexpr int kLanes = 8;
#endif
using Vec = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = uint16_t __attribute__((vector_size(2 * kLanes)));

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

// Rounds to nearest even; the result is in the upper half of each lane.
GMP_INLINE Bits bf16_bits(Vec v) {
  const Bits u = Bits(v);
  return (u + 0x7fff + ((u >> 16) & 1)) | Bits(v != v);
}

GMP_INLINE Vec load(const float* p) { return read<Vec>(p); }
// Unlike memcpy, a store of this type cannot change a pointer, so loops keep theirs in registers.
GMP_INLINE void store(float* p, Vec v) {
  typedef float Unaligned __attribute__((vector_size(sizeof v), aligned(4)));
  *reinterpret_cast<Unaligned*>(p) = v;
}
GMP_INLINE void store_shorts(void* p, Shorts v) {
  typedef uint16_t Unaligned __attribute__((vector_size(sizeof v), aligned(2)));
  *static_cast<Unaligned*>(p) = v;
}

#ifdef __AVX512BF16__

// GCC 12 warns of the intrinsics that take no mask, so these use the ones that do.
constexpr __mmask16 kAllLanes = 0xffff;
GMP_INLINE Vec sqrt(Vec v) { return _mm512_maskz_sqrt_ps(kAllLanes, v); }
GMP_INLINE Vec load(const BF16* p) {
  return Vec(Bits(_mm512_maskz_cvtepu16_epi32(kAllLanes, read<__m256i>(p))) << 16);
}
GMP_INLINE void store_bits(void* p, Bits bits) {
  store_shorts(p, Shorts(_mm512_maskz_cvtepi32_epi16(kAllLanes, __m512i(bits))));
}
GMP_INLINE Vec load(const F16* p) { return _mm512_maskz_cvtph_ps(kAllLanes, read<__m256i>(p)); }
GMP_INLINE void store(F16* p, Vec v) {
  store_shorts(p, Shorts(_mm512_maskz_cvtps_ph(kAllLanes, v, _MM_FROUND_TO_NEAREST_INT)));
}

#elif defined(__AVX2__)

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
#ifdef __AVX512BF16__
GMP_INLINE __m512i upper_halves(Bits first, Bits second) {
  const Ints odd_halves = lane_numbers() * 0x40004 + 0x30001;
  return _mm512_permutex2var_epi16(__m512i(first), __m512i(odd_halves), __m512i(second));
}
GMP_INLINE void store_halves(BF16* p, __m512i v) {
  typedef uint16_t Unaligned __attribute__((vector_size(64), aligned(2)));
  *reinterpret_cast<Unaligned*>(p) = Unaligned(v);
}
GMP_INLINE void store_two(BF16* p, Vec first, Vec second) {
  store_halves(p, upper_halves(bf16_bits(first), bf16_bits(second)));
}
#elif defined(__AVX2__)
GMP_INLINE void store_two(BF16* p, Vec first, Vec second) {
  const __m256i packed =
      _mm256_packus_epi32(__m256i(bf16_bits(first) >> 16), __m256i(bf16_bits(second) >> 16));
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(p), _mm256_permute4x64_epi64(packed, 0xd8));
}
#endif

// The first n lanes, for n up to kLanes; the others read as zero.
#ifdef __AVX512BF16__
GMP_INLINE __mmask32 first_lanes(int64_t n) { return (uint64_t{1} << n) - 1; }
GMP_INLINE Vec load_part(const float* p, int64_t n) {
  return _mm512_maskz_loadu_ps(first_lanes(n), p);
}
GMP_INLINE void store_part(float* p, Vec v, int64_t n) {
  _mm512_mask_storeu_ps(p, first_lanes(n), v);
}
template <class T>
GMP_INLINE Vec load_part(const T* p, int64_t n) {
  const __m256i lanes = _mm256_maskz_loadu_epi16(first_lanes(n), p);
  return load(reinterpret_cast<const T*>(&lanes));
}
template <class T>
GMP_INLINE void store_part(T* p, Vec v, int64_t n) {
  T lanes[kLanes];
  store(lanes, v);
  _mm256_mask_storeu_epi16(p, first_lanes(n), read<__m256i>(lanes));
}
#else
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
#endif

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

// Transposes a square of vectors.
#ifdef __AVX512BF16__
GMP_INLINE void transpose_lanes(Vec (&v)[kLanes]) {
  // Each round interleaves the upper half of the rows with the lower.
  const Ints low = (lane_numbers() >> 1) + (lane_numbers() & 1) * kLanes, high = low + kLanes / 2;
#pragma GCC unroll 4
  for (int round = 1; round < kLanes; round *= 2) {
    Vec next[kLanes];
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i)
      next[i] = __builtin_shuffle(v[i / 2], v[(i + kLanes) / 2], i % 2 ? high : low);
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) v[i] = next[i];
  }
}
#else
GMP_INLINE void transpose_lanes(Vec (&v)[kLanes]) {
  Vec pairs[kLanes], quads[kLanes];
#pragma GCC unroll 4
  for (int i = 0; i < kLanes; i += 2) {
    pairs[i] = __builtin_shuffle(v[i], v[i + 1], Ints{0, 8, 1, 9, 4, 12, 5, 13});
    pairs[i + 1] = __builtin_shuffle(v[i], v[i + 1], Ints{2, 10, 3, 11, 6, 14, 7, 15});
  }
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i) {
    const int from = i / 2 * 4 + i % 2;
    quads[2 * i] = __builtin_shuffle(pairs[from], pairs[from + 2], Ints{0, 1, 8, 9, 4, 5, 12, 13});
    quads[2 * i + 1] =
        __builtin_shuffle(pairs[from], pairs[from + 2], Ints{2, 3, 10, 11, 6, 7, 14, 15});
  }
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i) {
    v[i] = __builtin_shuffle(quads[i], quads[i + 4], Ints{0, 1, 2, 3, 8, 9, 10, 11});
    v[i + 4] = __builtin_shuffle(quads[i], quads[i + 4], Ints{4, 5, 6, 7, 12, 13, 14, 15});
  }
}
#endif

}  // namespace gmp

// A vector of fp32 lanes, loaded from and stored to fp32, bfloat16 or float16 memory.
//
// Each build names one header in isa/, and nothing outside that folder depends on which. It gives:
//
//   kLanes, kHasFma, kHasPairs   a vector's width; whether products are fused, and run in bfloat16
//   sqrt, transpose_lanes        of a vector; of a square of vectors
//   load, store, store_bits      a vector of 16-bit values
//   load_part, store_part        its first n lanes; the others read as zero
//   store_two                    two adjacent vectors of bfloat16, which share the work of packing
//   read_part, write_part        the first n elements of a pair's memory
//
// and, where it has something faster, its own form of pair.h's functions for bfloat16.
#pragma once

#include <stdexcept>

#include GMP_ISA_HEADER

#define GMP_EXPORT extern "C" __attribute__((visibility("default")))

namespace gmp {

// MXNet's type codes.
enum DType : int { kF32 = 0, kF16 = 2, kBF16 = 12 };
// Those that only indices, lengths and masks may have.
enum : int { kF64 = 1, kUInt8 = 3, kInt32 = 4, kInt8 = 5, kInt64 = 6, kBool = 7 };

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

GMP_INLINE void store(BF16* p, Vec v) { store_bits(p, bf16_bits(v) >> 16); }

template <class T>
GMP_INLINE void store_two(T* p, Vec first, Vec second) {
  store(p, first), store(p + kLanes, second);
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

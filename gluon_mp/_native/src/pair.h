// Loads and stores of two vectors at a time. `paired` says in which order they hold the elements.
#pragma once

#include "simd.h"

namespace gmp {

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

// These take min(n, kPairLanes) elements. The others read as zero.
template <class T>
GMP_INLINE Pair load_pair(const T* p, int64_t n) {
  if (n >= kPairLanes) return load_pair(p);
  T lanes[kPairLanes];
  read_part(lanes, p, n);
  return load_pair(lanes);
}
template <class T>
GMP_INLINE void store(T* p, Pair v, int64_t n) {
  if (n >= kPairLanes) return store(p, v);
  T lanes[kPairLanes];
  store(lanes, v);
  write_part(p, lanes, n);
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

// AVX-512 without bfloat16: Intel's Skylake, Cascade Lake and Ice Lake servers.
#pragma once

#include "isa/sixteen_lanes.h"

namespace gmp {

constexpr bool kHasPairs = false;

GMP_INLINE Halves join_halves(Bits low, Bits high) {
  return Halves((low & 0xffff) | (high & 0xffff0000));
}

}  // namespace gmp

#include "isa/interleaved.h"

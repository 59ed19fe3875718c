// Pairs of bfloat16 as the even elements and then the odd ones, for CPUs that round by integer
// arithmetic. That order takes half the instructions, and none that crosses lanes.
//
// It needs `join_halves(low, high)`: in each lane, the lower half of one and the upper of the
// other.
#pragma once

namespace gmp {

template <>
GMP_INLINE int64_t paired<BF16>(int64_t i) {
  return (i & -kPairLanes) + (i & 1) * kLanes + (i % kPairLanes) / 2;
}
GMP_INLINE Pair load_pair(const BF16* p) {
  const Bits both = read<Bits>(p);
  return {Vec(both << 16), Vec(both & 0xffff0000)};
}
GMP_INLINE Halves upper_halves(Pair v) { return join_halves(Bits(v.a) >> 16, Bits(v.b)); }
GMP_INLINE void store_exact(BF16* p, Pair v) { store_halves(p, upper_halves(v)); }
GMP_INLINE void store(BF16* p, Pair v) {
  const Halves upper = upper_halves(v), lower = join_halves(Bits(v.a), Bits(v.b) << 16);
  // A lower half rounds up if it is past the middle, or on it below an odd upper half.
  const Halves past_middle = lower ^ int16_t(0x8000), is_finite = (upper & 0x7fff) < 0x7f80;
  store_halves(p, upper - ((past_middle > -(upper & 1)) & is_finite));
}

}  // namespace gmp

// The forms in which masters and moments are stored, and their ways to and from float32.
//
// All work on blocks of 32 rows of 16 values. A 32-bit word holds the codes of one column in
// successive rows, and an int8 group is a column, so that no form needs a shuffle or depends on a
// vector's width.
#pragma once

#include <algorithm>

#include "simd.h"

namespace gmp::step {

// Mirrors `Form` in _native/packing.py. Checkpoints hold these forms, so they cannot change.
enum Form : uint8_t {
  kFloat32,
  kSplit,
  kCompactBF16,
  kCompactF16,
  kStochastic,
  kBFloat16,
  kSigned,
  kMagnitude
};

constexpr int kColumns = 16, kRows = 32, kBlock = kColumns * kRows;

constexpr int64_t words_in_block(Form form) {
  if (form == kSplit || form == kBFloat16) return kBlock / 2;
  return kBlock / 4 + (form == kSigned || form == kMagnitude ? kColumns / 2 : 0);
}

// The random numbers of one block: value i gets start + i * stride. Each is uniform, and any two
// are independent, as are those of different keys.
struct Noise {
  uint32_t start = 1u << 31, stride = 0;

  // Key 0 gives the default, which is one half everywhere, and so rounds to nearest.
  static Noise of(uint64_t key, int64_t block, int array) {
    if (!key) return {};
    const uint64_t bits = mix(mix(key) + 4 * block + array);
    return {uint32_t(bits), uint32_t(bits >> 32) | 1};
  }
  static uint64_t mix(uint64_t x) {
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 27) * 0x94d049bb133111eb;
    return x ^ x >> 31;
  }
  bool is_random() const { return stride; }
  GMP_INLINE Bits first_row(int column) const {
    return start + stride * Bits(lane_numbers() + column);
  }
  GMP_INLINE uint32_t row_step() const { return stride * kColumns; }
};

template <class V>
GMP_INLINE V lower(V a, V b) {
  return a < b ? a : b;
}
template <class V>
GMP_INLINE V higher(V a, V b) {
  return a > b ? a : b;
}

// Calls f(offset, codes) for each row of some columns. A code is in its lane's top Width bits.
template <int Width, class F>
GMP_INLINE void read_codes(const uint32_t* words, int column, F f) {
  constexpr int kInWord = 32 / Width;
  for (int row = 0; row < kRows; row += kInWord) {
    const Bits word = read<Bits>(words + row / kInWord * kColumns + column);
#pragma GCC unroll 4
    for (int k = 0; k < kInWord; ++k)
      f((row + k) * kColumns + column, Ints(word << (32 - Width * (k + 1))));
  }
}

// Stores the low Width bits of f(offset, random bits) for each row of some columns.
template <int Width, class F>
GMP_INLINE void write_codes(uint32_t* words, int column, Noise noise, F f) {
  constexpr int kInWord = 32 / Width;
  Bits random = noise.first_row(column);
  for (int row = 0; row < kRows; row += kInWord) {
    Bits word{};
#pragma GCC unroll 4
    for (int k = 0; k < kInWord; ++k, random += noise.row_step())
      word |= (Bits(f((row + k) * kColumns + column, random)) & ((1u << Width) - 1)) << Width * k;
    std::memcpy(words + row / kInWord * kColumns + column, &word, sizeof word);
  }
}

GMP_INLINE Vec with_sign_of(Vec v, Vec magnitude) {
  return Vec(Bits(magnitude) | (Bits(v) & 0x80000000));
}

// Numbers magnitudes in order, so that W's own values are the multiples of 2^kExtra.
template <class W>
struct Ordinal {
  static constexpr int kExtra = 16;
  GMP_INLINE static Ints of(Vec magnitude) { return Ints(magnitude); }
  GMP_INLINE static Vec value(Ints ordinal) { return Vec(ordinal); }
};
template <>
struct Ordinal<F16> {
  static constexpr int kExtra = 13, kBias = 112 << 23;
  GMP_INLINE static Ints of(Vec magnitude) {
    const Vec small = lower(magnitude, splat(0x1p-14f));
    return higher(__builtin_convertvector(small * 0x1p37f, Ints), Ints(magnitude) - kBias);
  }
  GMP_INLINE static Vec value(Ints ordinal) {
    return ordinal < 1 << 23 ? __builtin_convertvector(ordinal, Vec) * 0x1p-37f
                             : Vec(ordinal + kBias);
  }
};

// A master as its nearest W, and Kept more bits that hold the signed rest.
template <class W, int Kept>
struct LowBits {
  using Order = Ordinal<W>;
  static constexpr int kDropped = Order::kExtra - Kept, kPlace = 1 << Order::kExtra;

  // Turns a block of weights into their masters.
  static void add(const uint32_t* words, float* values) {
    for (int column = 0; column < kColumns; column += kLanes) {
      read_codes<Kept>(words, column, [=](int i, Ints code) GMP_LAMBDA {
        const Vec weight = load(values + i), size = abs(weight);
        const Ints ordinal = Order::of(size) + (code >> (32 - Kept)) * (1 << kDropped);
        // A weight that was set from outside meets bits that were not made for it.
        const Vec master = with_sign_of(weight, Order::value(higher(ordinal, Ints{})));
        store(values + i, size < INFINITY ? master : weight);
      });
    }
  }

  // Turns a block of masters into their weights. Without noise, those are rounded to nearest even.
  static void take(uint32_t* words, float* values, Noise noise) {
    for (int column = 0; column < kColumns; column += kLanes) {
      write_codes<Kept>(words, column, noise, [=](int i, Bits random) GMP_LAMBDA {
        const Vec master = load(values + i), size = abs(master);
        Ints ordinal = Order::of(lower(size, splat(INFINITY)));
        if constexpr (kDropped > 0) ordinal += Ints(random >> (32 - kDropped));
        if (!noise.is_random()) {
          ordinal =
              lower(ordinal, Order::of(lower(rounded<W>(size), splat(INFINITY))) + kPlace / 2 - 1);
        }
        const Vec weight = with_sign_of(master, Order::value((ordinal + kPlace / 2) & -kPlace));
        store(values + i, master == master ? weight : splat(NAN));
        return ordinal >> kDropped;
      });
    }
  }
};

// One of v's two neighbours in W, the nearer one more often, so that the mean is v.
template <class W>
GMP_INLINE Vec round_randomly(Vec v, Bits random) {
  using Order = Ordinal<W>;
  const Ints ordinal =
      Order::of(lower(abs(v), splat(INFINITY))) + Ints(random >> (32 - Order::kExtra));
  return v == v ? with_sign_of(v, Order::value(ordinal & -(1 << Order::kExtra))) : splat(NAN);
}

template <class W>
void round_randomly(float* values, Noise noise) {
  Bits random = noise.first_row(0);
  for (int i = 0; i < kBlock; i += kLanes, random += noise.stride * kLanes)
    store(values + i, round_randomly<W>(load(values + i), random));
}

// A moment in one byte: a float with as many bits of significand as its group's range leaves room
// for. So its error is relative, however far below its neighbours it lies, and random rounding has
// no bias. A group's 16-bit header holds its least value, and the shift of float32's bits to a
// code.
template <bool Signed>
struct Bytes {
  static constexpr int kCodes = Signed ? 127 : 255, kFinest = 16, kCoarsest = 21;
  static constexpr int kHeaderShift = 18, kSmallest = 1 << 23, kLargest = 253 << 23;

  static void widen(const uint32_t* words, float* values) {
    for (int column = 0; column < kColumns; column += kLanes) {
      const Bits header =
          Bits(load(reinterpret_cast<const BF16*>(words + kBlock / 4) + column)) >> 16;
      const Bits shift = (header & 7) + kFinest,
                 origin = (header >> 3 << kHeaderShift >> shift) - 1;
      read_codes<8>(words, column, [=](int i, Ints byte) GMP_LAMBDA {
        const Bits code = Bits(byte) >> 24 & kCodes;
        const Vec size = Vec(code == 0 ? Bits{} : (code + origin) << shift);
        store(values + i, Signed ? with_sign_of(Vec(byte), size) : size);
      });
    }
  }

  static void narrow(uint32_t* words, const float* values, Noise noise) {
    for (int column = 0; column < kColumns; column += kLanes) {
      Bits most{}, below_least = ~Bits{};
      for (int row = 0; row < kRows; ++row) {
        const Bits size = Bits(abs(load(values + row * kColumns + column)));
        // Zero has a code of its own, and wraps round out of the minimum.
        most = higher(most, size), below_least = lower(below_least, size - 1);
      }
      const Ints top = higher(lower(Ints(most), Ints{} + kLargest), Ints{} + kSmallest);
      const Ints least = lower(higher(Ints(below_least + 1), Ints{} + kSmallest), top);
      const Ints start = least & -(1 << kHeaderShift);
      Ints shift = Ints{} + kFinest;
      for (int s = kFinest; s < kCoarsest; ++s)
        shift -= ((top - 1) >> s) + 2 - (start >> s) > kCodes;
      const Ints origin = higher((start >> shift) - 1, ((top - 1) >> shift) + 1 - kCodes);
      store_bits(reinterpret_cast<BF16*>(words + kBlock / 4) + column,
                 Bits((origin + 1) << shift >> kHeaderShift << 3 | (shift - kFinest)));
      const Bits spare = Bits(32 - shift);
      write_codes<8>(words, column, noise, [=](int i, Bits random) GMP_LAMBDA {
        const Vec v = load(values + i);
        const Ints size = lower(Ints(abs(v)), top);
        const Ints code = ((size + Ints(random >> spare)) >> shift) - origin;
        // What is out of range gives a shorter step, never a longer one: a first moment becomes
        // zero, and a second one the group's least value.
        if (Signed) return higher(code, Ints{}) | Ints(Bits(v) >> 24 & 0x80);
        return higher(code, lower(size, Ints{} + 1));
      });
    }
  }
};

inline void widen_moment(Form form, const uint32_t* words, float* values) {
  if (form == kSigned) return Bytes<true>::widen(words, values);
  if (form == kMagnitude) return Bytes<false>::widen(words, values);
  for (int column = 0; column < kColumns; column += kLanes) {
    read_codes<16>(words, column,
                   [=](int i, Ints code) GMP_LAMBDA { store(values + i, Vec(code & -0x10000)); });
  }
}

inline void narrow_moment(Form form, uint32_t* words, const float* values, Noise noise) {
  if (form == kSigned) return Bytes<true>::narrow(words, values, noise);
  if (form == kMagnitude) return Bytes<false>::narrow(words, values, noise);
  for (int column = 0; column < kColumns; column += kLanes) {
    write_codes<16>(words, column, noise, [=](int i, Bits random) GMP_LAMBDA {
      return Bits(round_randomly<BF16>(load(values + i), random)) >> 16;
    });
  }
}

}  // namespace gmp::step

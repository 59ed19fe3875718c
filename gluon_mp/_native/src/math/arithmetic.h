// The two ways in which a product's blocks are read and multiplied. Each thread has one object.
#pragma once

#include "math/operand.h"

namespace gmp {

// A block of a stays in the L2 cache while strips of b, of this many columns, pass through.
constexpr i64 kStrip = 64;

struct BlockSize {
  i64 rows, columns, depth;
};

// Where a strip's sums are kept between steps, and where they go after the last.
struct StripSums {
  float* values;
  i64 stride;
  bool add;
  const Located* result;  // null until then
  const Epilogue& epilogue;
};

// fp32, on blocks that are widened as they are read.
class Widened {
 public:
  static BlockSize largest(bool) { return {240, 512, 160}; }
  static i64 floats(BlockSize size);
  Widened(BlockSize size, float* memory);

  void read_left(const Located& a);
  void read_right(const Located& b);
  void multiply(i64 m, i64 n, i64 k, const StripSums& sums, Lines::Range ahead) const;

 private:
  float *left_memory_, *right_, *turned_;
  StridedMatrix left_{};
};

// AVX512-BF16, whose one instruction multiplies two adjacent terms and adds both to an fp32 sum.
// Each such pair takes the place of one float, and a last, odd term is paired with zero.
class Paired {
 public:
  static BlockSize largest(bool left_is_transposed) {
    return left_is_transposed ? BlockSize{512, 512, 256} : BlockSize{240, 512, 1152};
  }
  static i64 floats(BlockSize size);
  Paired(BlockSize size, float* memory);

  void read_left(const Located& a);
  void read_right(const Located& b);
  void multiply(i64 m, i64 n, i64 k, const StripSums& sums, Lines::Range ahead);

 private:
  float *left_memory_, *right_, *gathered_;
  StridedMatrix left_{};
  Shape row_offsets_;
};

}  // namespace gmp

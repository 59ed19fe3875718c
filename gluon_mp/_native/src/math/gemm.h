// A matrix product in fp32 arithmetic that widens its 16-bit operands block by block, in cache.
// It serves CPUs and dtypes for which oneDNN has no 16-bit kernel, where it measures faster than
// widening whole tensors for oneDNN's fp32 kernels.
#pragma once

#include "core/tensor.h"

namespace gmp {

// Part of one matrix of a batch, and the fp32 buffer that it is read into or written from.
struct Block {
  i64 batch, row, rows, column, columns;
  float* values;
  i64 stride;
};
using BlockFunction = std::function<void(const Block&)>;

struct Operand {
  bool rows_are_summed;  // the product sums over its rows, not its columns
  BlockFunction read;
};

// For each of `batch` products, passes the m x n sums of k terms to `write`, block by block.
void gemm(i64 batch, i64 m, i64 n, i64 k, const Operand& a, const Operand& b,
          const BlockFunction& write);

struct StridedMatrix {
  const float* values;
  i64 row_stride, column_stride;
};
// c (+)= a b on this thread. The rows of b and c are padded to whole vectors.
void multiply(i64 m, i64 n, i64 k, StridedMatrix a, const float* b, i64 b_stride, float* c,
              i64 c_stride, bool add);

// A row stride of an odd number of cache lines, so that a column spreads over all cache sets.
inline i64 spread(i64 floats) { return (ceil_div(floats, 16) | 1) * 16; }

}  // namespace gmp

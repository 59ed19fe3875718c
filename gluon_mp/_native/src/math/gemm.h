// A matrix product in fp32 arithmetic that widens its 16-bit operands block by block, in cache.
// It serves CPUs and dtypes for which oneDNN has no 16-bit kernel, where it measures faster than
// widening whole tensors for oneDNN's fp32 kernels.
#pragma once

#include "math/products.h"

namespace gmp {

// Part of one matrix of a batch.
struct Block {
  i64 batch, row, rows, column, columns;
};

// Part of a block, counted from the block's corner, whose rows are evenly spaced in a tensor.
struct Piece {
  static constexpr i64 kZeros = -1;  // the offset of padding
  i64 row, rows, column, columns;
  i64 offset, stride;
};
using Pieces = std::vector<Piece>;

// A batch of matrices whose values lie anywhere in a tensor. A product reads it transposed or not.
struct Operand {
  const Tensor& tensor;
  std::function<void(const Block&, Pieces&)> locate;  // appends the block's pieces
  bool transposed = false;

  Operand t() const { return {tensor, locate, !transposed}; }
};
// Matrices that start `strides.batch` apart, and whose rows are evenly spaced.
Operand strided(const Tensor& tensor, Strides strides);

// c = epilogue(a b). The result cannot be transposed.
void gemm(ProductShape shape, const Operand& a, const Operand& b, const Operand& c,
          const Epilogue& epilogue);

}  // namespace gmp

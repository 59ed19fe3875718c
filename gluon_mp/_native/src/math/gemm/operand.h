// GEMM operands whose elements may be scattered through a tensor, such as the im2col matrix of a
// convolution, which is never built in full.
#pragma once

#include "math/epilogue.h"
#include "math/gemm/multiply.h"

namespace gmp {

// A rectangular range of rows and columns in one matrix of a batch.
struct Block {
  i64 batch, row, rows, column, columns;
};

// A rectangle within a Block that is stored in the tensor with one offset and one row stride. `row`
// and `column` are relative to the block's top left corner.
struct Piece {
  static constexpr i64 kZeros = -1;  // an `offset` that means zero padding, with no memory
  i64 row, rows, column, columns;
  i64 offset, stride;
};
using Pieces = std::vector<Piece>;

// A GEMM operand: a batch of matrices, optionally transposed, and a function that finds any block
// of them in the tensor.
struct Operand {
  const Tensor& tensor;
  std::function<void(const Block&, Pieces&)> locate;  // appends the Pieces that make up a Block
  bool transposed = false;
  bool is_in_strips = false;  // the tensor is already packed; see `in_strips` in gemm.h
  // For an input of a float32 GEMM, whose pieces lie within a pixel: applied as they are read.
  const ChannelMap* map = nullptr;
  // For an output that has one row for each pixel and one column for each channel.
  ChannelSums* sums = nullptr;

  Operand t() const { return {tensor, locate, !transposed, false, map}; }
};
// An Operand for ordinary row-major matrices, with the given strides between matrices and between
// rows.
Operand strided(const Tensor& tensor, Strides strides);

// A block of an operand together with its pieces' addresses. The GEMM locates each block one step
// early, so that it can prefetch it. `rows` and `columns` are those of the stored matrix, before
// any transpose.
struct LocatedBlock {
  const Operand& operand;
  i64 rows = 0, columns = 0;
  Pieces pieces = {};

  void locate(const Block& block);
  // Adds the block's cache lines to a prefetch list. `tensor` is the operand's tensor, or another
  // with the same layout.
  void list(PrefetchList& lines, const Tensor& tensor) const;
  void list(PrefetchList& lines) const { list(lines, operand.tensor); }
  void widen(float* values, i64 stride) const;
  void write(const float* sums, i64 stride, const Epilogue& epilogue) const;
};

}  // namespace gmp

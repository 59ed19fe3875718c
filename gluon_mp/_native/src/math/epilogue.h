// The operations fused into the end of a matmul or convolution: output = clamp(accumulator + bias +
// addend).
#pragma once

#include "math/channel_fusion.h"

namespace gmp {

struct Epilogue {
  const float* bias = nullptr;  // one value per output channel (the last axis), or null
  // A residual with the output's shape. To accumulate into the output, pass the output itself.
  Tensor addend;
  Bounds bounds;
  ChannelSums* sums = nullptr;  // to collect from the stored output, if the kernel can

  static Epilogue into(const Destination& destination) {
    return {nullptr, destination.add ? destination.tensor : Tensor{}, {}};
  }
  // Applies the epilogue to `rows` x `n` float32 accumulators, and stores them in `out` starting at
  // element `offset`. `channel` is the output channel of the first column, which selects the bias.
  void write_rows(const float* sums, i64 sums_stride, i64 rows, i64 n, const Tensor& out,
                  i64 offset, i64 stride, i64 channel) const;
  // Applies the epilogue to a whole tensor of accumulators, and stores the result in `out`. The two
  // may be the same tensor.
  void write_all(const Tensor& sums, const Tensor& out) const;
};

}  // namespace gmp

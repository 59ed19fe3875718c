// What a convolution's kernel can do for a BatchNorm before or after it, while the data is in the
// cache. Each saves a pass over memory.
#pragma once

#include <array>

#include "core/layer.h"

namespace gmp {

// clamp((x - mean) * scale + shift) for each channel, which a kernel applies as it reads x.
struct ChannelMap {
  struct Coefficients {
    const float *mean, *scale, *shift;
  };
  Coefficients in_order;
  Coefficients as_pairs;  // in the order of `load_pair` from x, and padded to a whole Pair
  Bounds bounds;
};

// Some channels of some pixels of a channels-last tensor. The stride and offset are in elements.
struct PixelBlock {
  i64 offset;
  i64 channel, channels;  // the first is a multiple of kPairLanes
  i64 pixels, pixel_stride;
};

// Two sums for each channel of a tensor, which the kernel that writes the tensor collects block by
// block. A kernel is free to ignore this object: `totals` then returns nothing.
//
// Blocks that cover the same pixels share a slot. Slots are added in a fixed order, so the totals
// do not depend on which thread wrote a block.
class ChannelSums {
 public:
  using Totals = std::array<std::vector<double>, 2>;
  // Writes a block's two sums, for each of its channels in the order of `load_pair`.
  using Summer = std::function<void(const PixelBlock&, float*, float*)>;

  ChannelSums(const Tensor& tensor, const Tensor& also_read, Summer summer);

  // A kernel calls this before it writes the whole of `out`, in slots of at most `slot_pixels`. If
  // it returns true, the kernel must `add` each channel of each slot once.
  bool start(const Tensor& out, i64 slots, i64 slot_pixels);
  void add(i64 slot, const PixelBlock& block) const {
    float* sums = slots_.as() + 2 * slot * padded_ + block.channel;
    summer_(block, sums, sums + padded_);
  }
  // The sums, if a kernel has collected them.
  std::optional<Totals> totals() const;

  // Another tensor of the same shape that `add` reads, for the kernel to prefetch; or none.
  const Tensor also_read;

 private:
  // Not a Tensor: a second reference would keep the next layer from overwriting it in place.
  const void* const data_;
  const int dtype_;
  const i64 channels_, padded_;
  Summer summer_;
  Tensor slots_;
};

}  // namespace gmp

// The interface through which a convolution takes over work from a BatchNorm beside it in training.
#pragma once

#include "math/channel_fusion.h"

namespace gmp {

class Normalizer {
 public:
  // For the layer before: the statistics to collect as it writes x, or null if none are needed.
  virtual ChannelSums* sums_of_input(const Tensor& x) = 0;

  // For the layer after, if it is the only reader. If this returns true, the BatchNorm's output is
  // from now on its unchanged input x, and the reader must apply `map` or call `normalized`.
  virtual bool defer() = 0;
  virtual ChannelMap map() const = 0;
  virtual Tensor normalized(const Tensor& x) const = 0;
  // The sums for the backward pass, which the layer after collects as it writes dy.
  virtual ChannelSums* sums_of_gradient(const Tensor& x, const Tensor& dy) = 0;

 protected:
  ~Normalizer() = default;
};

}  // namespace gmp

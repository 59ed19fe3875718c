// Softmax and its gradient on one row of fp32 values, which is padded to whole vectors.
#pragma once

#include <algorithm>

#include "core/tensor.h"
#include "math/functions.h"

namespace gmp {

// The softmax of the first `length` of n values, in place. The rest and the padding become zero.
inline void softmax(float* y, i64 length, i64 n) {
  const i64 end = round_up(length, kLanes);
  std::fill(y + length, y + end, -INFINITY);
  Vec tops = splat(-INFINITY), total = {};
  for (i64 i = 0; i < end; i += kLanes) tops = load(y + i) > tops ? load(y + i) : tops;
  float top = tops[0];
  for (int i = 1; i < kLanes; ++i) top = std::max(top, tops[i]);
  for (i64 i = 0; i < end; i += kLanes) {
    const Vec power = exp(load(y + i) - top);
    store(y + i, power), total += power;
  }
  const float inverse = 1 / sum(total);
  for (i64 i = 0; i < end; i += kLanes) store(y + i, load(y + i) * inverse);
  std::fill(y + length, y + round_up(n, kLanes), 0.f);
}

// Turns the gradient of that result `y` into the gradient of its input.
inline void through_softmax(const float* y, float* gradient, i64 length, i64 n) {
  const i64 end = round_up(length, kLanes);
  std::fill(gradient + length, gradient + round_up(n, kLanes), 0.f);
  Vec total = {};
  for (i64 i = 0; i < end; i += kLanes) total += load(y + i) * load(gradient + i);
  const float mean = sum(total);
  for (i64 i = 0; i < end; i += kLanes)
    store(gradient + i, load(y + i) * (load(gradient + i) - mean));
}

}  // namespace gmp

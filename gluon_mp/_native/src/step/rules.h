// Each optimizer's arithmetic on eight weights. The structs mirror those in _native/step.py.
#pragma once

#include "simd.h"

namespace gmp::step {

enum Rule : int { kSgd, kNag, kAdam, kAdamW, kRmsProp, kCenteredRmsProp, kLars, kLamb };

// What all tensors of a step share. A limit that is not in use is infinite.
struct Settings {
  Rule rule;
  float rescale, clip_gradient;
  float momentum, beta1, beta2, epsilon;
  float clip_weights;
  float eta;
  float lower_bound, upper_bound;
};

// What each tensor has of its own.
struct Rates {
  float lr, wd;
  // Adam's direction is gain * mean / (sqrt(variance) + floor), with bias corrections folded in.
  float gain, floor;
  // Whether LARS scales this tensor's rate: 0 or 1.
  float layerwise;
};

constexpr int kMaxStates = 3;

// Eight lanes of an optimizer state.
struct Slot {
  float* data;
  int64_t lanes;

  GMP_INLINE Vec get() const { return load(data, lanes); }
  GMP_INLINE Vec set(Vec v) const { return store(data, v, lanes), v; }
};

// Keeps a product out of a fused multiply-add. Where two products cancel, MXNet gets zero, while
// fusing would leave a rounding error that Adam and RMSProp magnify into a step.
GMP_INLINE Vec unfused(Vec product) {
  if (kHasFma) asm("" : "+vm"(product));
  return product;
}

// Each rule takes the weight and the rescaled gradient, and returns the new weight.
struct Rules : Settings, Rates {
  GMP_INLINE Vec clipped(Vec g) const {
    return clamp(g, splat(-clip_gradient), splat(clip_gradient));
  }
  GMP_INLINE Vec decayed(Vec w, Vec g) const { return clipped(unfused(g) + unfused(wd * w)); }
  GMP_INLINE Vec bounded(Vec w) const {
    return clamp(w, splat(-clip_weights), splat(clip_weights));
  }
  GMP_INLINE static Vec average(Slot slot, float keep, Vec v) {
    return slot.set(keep * slot.get() + (1 - keep) * v);
  }
  GMP_INLINE Vec descent(Vec w, Vec g) const { return -lr * (clipped(g) + wd * w); }
  GMP_INLINE Vec direction(Vec mean, Vec variance) const {
    return gain * mean / (sqrt(variance) + floor);
  }
  GMP_INLINE Vec adapt(Vec g, Slot mean, Slot variance) const {
    return direction(average(mean, beta1, g), average(variance, beta2, g * g));
  }

  GMP_INLINE Vec sgd(Vec w, Vec g, Slot velocity) const {
    return w + velocity.set(momentum * velocity.get() + descent(w, g));
  }
  GMP_INLINE Vec nag(Vec w, Vec g, Slot velocity) const {
    const Vec coasting = momentum * velocity.get(), step = descent(w, g);
    w += momentum * (coasting + step) + step;
    // MXNet's operator works in place, so its velocity takes the decay of the new weight.
    velocity.set(coasting + descent(w, g));
    return w;
  }
  GMP_INLINE Vec adam(Vec w, Vec g, Slot mean, Slot variance) const {
    return w - lr * adapt(decayed(w, g), mean, variance);
  }
  GMP_INLINE Vec adamw(Vec w, Vec g, Slot mean, Slot variance) const {
    return w - lr * (adapt(clipped(g), mean, variance) + wd * w);
  }
  GMP_INLINE Vec rmsprop(Vec w, Vec g, Slot square) const {
    g = decayed(w, g);
    return bounded(w - lr * g / sqrt(average(square, beta2, g * g) + epsilon));
  }
  GMP_INLINE Vec centered_rmsprop(Vec w, Vec g, Slot square, Slot mean, Slot velocity) const {
    g = decayed(w, g);
    const Vec centre = average(mean, beta2, g);
    const Vec spread = sqrt(average(square, beta2, g * g) - unfused(centre * centre) + epsilon);
    return bounded(w + velocity.set(momentum * velocity.get() - lr * g / spread));
  }

  // The factor on a tensor's rate, from the norms of its weight and of its gradient or update.
  double trust(double weight, double other) const {
    if (rule == kLamb) {
      weight = std::fmin(std::fmax(weight, lower_bound), upper_bound);
      return weight == 0 || other == 0 ? 1 : weight / other;
    }
    if (!(layerwise && weight > 0 && other > 0)) return 1;
    return eta * weight / (other * rescale + wd * weight + epsilon);
  }
};

}  // namespace gmp::step

// Each optimizer's arithmetic on a vector of weights, in float32. The structs mirror those in
// _native/fused_step.py.
#pragma once

#include "simd.h"

namespace gmp::step {

enum Rule : int {
  kSgd,
  kNag,
  kAdam,
  kAdamW,
  kRmsProp,
  kCenteredRmsProp,
  kLars,
  kLamb,
  kSignum,
  kFtml,
  kDcasgd,
  kAdaGrad,
  kAdaDelta,
  kFtrl,
  kAdamax,
  kNadam,
  // No optimizer: its one state is a moving average of the weight, which it does not write.
  kAverage
};

// What becomes of the rows that a sparse gradient lacks.
enum Absent : int { kUnsupported, kLeftAlone, kZero };

// What all tensors of a step share. A limit that is not in use is infinite.
struct Settings {
  Rule rule;
  Absent absent_rows;
  float rescale, clip_gradient;
  float momentum, beta1, beta2, epsilon;
  float clip_weights;
  // LARS's eta, Signum's wd_lh, DCASGD's lamda, Ftrl's lamda1, or an average's share of a new
  // value.
  float strength;
  float lower_bound, upper_bound;
};

// What each tensor has of its own.
struct Rates {
  float lr, wd;
  // Adam's direction is gain * mean / (sqrt(variance) + floor), with bias corrections folded in.
  float gain, floor;
  // Nadam's gain on the gradient itself. For LARS, whether it scales this tensor's rate: 0 or 1.
  float extra;
};

constexpr int kMaxStates = 3;

// One vector of an optimizer state.
struct Slot {
  float* data;
  int64_t lanes;

  GMP_INLINE Vec get() const { return load(data, lanes); }
  GMP_INLINE Vec set(Vec v) const { return store(data, v, lanes), v; }
};

// Keeps a product out of a fused multiply-add. Where two products cancel, MXNet gets zero, while
// fusing would leave a rounding error that Adam and RMSProp magnify into a step.
GMP_INLINE Vec unfused(Vec product) {
  if (kHasFma) asm("" : "+v"(product));
  return product;
}

GMP_INLINE Vec sign_of(Vec v) { return __builtin_convertvector((v < 0) - (v > 0), Vec); }

// Zero where the numerator is, even over zero: 16-bit gradients often underflow.
GMP_INLINE Vec ratio(Vec above, Vec below) { return above == 0 ? above : above / below; }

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
    return ratio(gain * mean, sqrt(variance) + floor);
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
    return bounded(w - ratio(lr * g, sqrt(average(square, beta2, g * g) + epsilon)));
  }
  GMP_INLINE Vec centered_rmsprop(Vec w, Vec g, Slot square, Slot mean, Slot velocity) const {
    g = decayed(w, g);
    const Vec centre = average(mean, beta2, g);
    // Under a steady gradient, rounding can take the variance below zero.
    const Vec variance = average(square, beta2, g * g) - unfused(centre * centre);
    const Vec spread = sqrt((variance < 0 ? Vec{} : variance) + epsilon);
    return bounded(w + velocity.set(momentum * velocity.get() - ratio(lr * g, spread)));
  }
  GMP_INLINE Vec sign_sgd(Vec w, Vec g) const { return (1 - lr * wd) * w - lr * sign_of(g); }
  GMP_INLINE Vec signum(Vec w, Vec g, Slot mean) const {
    // In MXNet's order, since where the terms cancel their rounding decides the sign.
    const float share = 1 - momentum;
    const Vec kept = unfused(momentum * mean.get()) - unfused(share * wd * w);
    return (1 - lr * strength) * w + lr * sign_of(mean.set(kept - unfused(share * clipped(g))));
  }
  GMP_INLINE Vec ftml(Vec w, Vec g, Slot stiffness, Slot variance, Slot leader) const {
    g = decayed(w, g);
    const Vec now = (sqrt(average(variance, beta2, g * g)) + floor) / (lr * gain);
    const Vec z = beta1 * leader.get() + (1 - beta1) * g - (now - beta1 * stiffness.get()) * w;
    const Vec d = stiffness.set(now);
    return d == 0 ? w : -leader.set(z) / d;
  }
  GMP_INLINE Vec compensated(Vec w, Vec g, Slot previous) const {
    g = clipped(g);
    const Vec step = -lr * (g + wd * w + strength * g * g * (w - previous.get()));
    return previous.set(w), step;
  }
  GMP_INLINE Vec dcasgd(Vec w, Vec g, Slot velocity, Slot previous) const {
    return w + velocity.set(momentum * velocity.get() + compensated(w, g, previous));
  }
  GMP_INLINE Vec adagrad(Vec w, Vec g, Slot history) const {
    g = clipped(g);
    return w - lr * (ratio(g, sqrt(history.set(history.get() + g * g) + epsilon)) + wd * w);
  }
  GMP_INLINE Vec adadelta(Vec w, Vec g, Slot square, Slot step_square) const {
    g = clipped(g);
    const Vec spread = sqrt(average(square, beta2, g * g) + epsilon);
    const Vec step = ratio(sqrt(step_square.get() + epsilon) * g, spread);
    average(step_square, beta2, step * step);
    return w - (step + wd * w);
  }
  GMP_INLINE Vec ftrl(Vec w, Vec g, Slot leader, Slot history) const {
    g = clipped(g);
    const Vec before = history.get(), root = sqrt(history.set(before + g * g));
    const Vec z = leader.set(leader.get() + g - (root - sqrt(before)) * w / lr);
    return abs(z) <= strength ? Vec{} : (sign_of(z) * strength - z) / ((beta1 + root) / lr + wd);
  }
  GMP_INLINE Vec adamax(Vec w, Vec g, Slot mean, Slot peak) const {
    g = decayed(w, g);
    const Vec faded = beta2 * peak.get(), top = peak.set(faded > abs(g) ? faded : abs(g));
    const Vec step = lr * gain * average(mean, beta1, g);
    return top == 0 ? w : w - step / top;
  }
  GMP_INLINE Vec nadam(Vec w, Vec g, Slot mean, Slot variance) const {
    g = decayed(w, g);
    const Vec ahead = extra * g + gain * average(mean, beta1, g);
    return w - lr * ratio(ahead, sqrt(average(variance, beta2, g * g)) + floor);
  }

  // The factor on a tensor's rate, from the norms of its weight and of its gradient or update.
  double trust(double weight, double other) const {
    if (rule == kLamb) {
      weight = std::fmin(std::fmax(weight, lower_bound), upper_bound);
      return weight == 0 || other == 0 ? 1 : weight / other;
    }
    if (!(extra && weight > 0 && other > 0)) return 1;
    return strength * weight / (other * rescale + wd * weight + epsilon);
  }
};

}  // namespace gmp::step

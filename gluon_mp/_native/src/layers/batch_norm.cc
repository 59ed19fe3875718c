// bounds(BatchNorm(x) + residual) over the last axis, with fp32 statistics.
#include "core/layer.h"
#include "layers/channels.h"

namespace gmp {
namespace {

class BatchNorm : public Layer {
  enum { kData, kGamma, kBeta, kMean, kVariance, kResidual };

 public:
  explicit BatchNorm(const Attrs& attrs)
      : bounds_(attrs),
        eps_(attrs.number("eps")),
        momentum_(attrs.number("momentum")),
        fix_gamma_(attrs.flag("fix_gamma")),
        batch_statistics_(attrs.flag("batch_statistics")) {}

  Shape prepare(const std::vector<Shape>& in) override {
    for (int i = kGamma; i <= kVariance; ++i)
      require_shape(in[i], {in[kData].back()}, "a BatchNorm parameter");
    has_residual_ = in.size() > kResidual;
    if (has_residual_) require_shape(in[kResidual], in[kData], "the residual");
    return in[kData];
  }
  bool keeps_input(size_t i) const override { return i == kData || (i == kResidual && bounds_); }
  bool is_cheap() const override { return !has_residual_; }

  void forward(const Tensors& in, const Tensor& out) override {
    const ChannelRows rows(out.shape);
    with_type(out.dtype, [&](auto tag) {
      using T = decltype(tag);
      if (!repeated) find_coefficients<T>(rows, in);
      rows.each([before = before_bounds<T>(in), bounds = bounds_, y = out.as<T>()](
                    i64 at, i64 c, i64 m) { store(y + at, bounds.apply(before(at, c, m)), m); });
    });
  }

  void backward(const Tensors& in, const Tensor&, const Tensor& gradient,
                Gradients& gradients) override {
    with_type(gradient.dtype,
              [&](auto tag) { backward_as<decltype(tag)>(in, gradient, gradients); });
  }

 private:
  template <class T>
  struct BeforeBounds {
    const T *x, *residual;
    const float *mean, *scale, *shift;

    GMP_INLINE Vec centred(i64 at, i64 c, i64 m) const {
      return load(x + at, m) - load(mean + c, m);
    }
    GMP_INLINE Vec operator()(i64 at, i64 c, i64 m) const {
      const Vec v = centred(at, c, m) * load(scale + c, m) + load(shift + c, m);
      return residual ? v + load(residual + at, m) : v;
    }
  };
  template <class T>
  BeforeBounds<T> before_bounds(const Tensors& in) const {
    return {in[kData].as<T>(), has_residual_ ? in[kResidual].as<T>() : nullptr, mean_.data(),
            scale_.data(), shift_.data()};
  }

  template <class T>
  void find_coefficients(const ChannelRows& rows, const Tensors& in) {
    std::vector<float> mean = floats_of(in[kMean]), variance = floats_of(in[kVariance]);
    const i64 channels = mean.size(), size = in[kData].size();
    if (batch_statistics_ && size > 0) {
      // Sums around a pixel of the data itself do not cancel when the mean is large.
      std::vector<float> pixel(channels);
      in[kData].read(size / channels / 3 * channels, channels, pixel.data());
      const auto pivots = rows.repeat([&](i64 c) { return pixel[c]; });
      const auto sums =
          rows.sums<2>([x = in[kData].as<T>(), pivot = pivots.data()](i64 at, i64 c, i64 m) {
            const Vec v = load(x + at, m) - load(pivot + c, m);
            return std::array{v, v * v};
          });
      const std::vector<float> old_mean = mean, old_variance = variance;
      for (i64 c = 0; c < channels; ++c) {
        const double count = size / channels, offset = sums[0][c] / count;
        mean[c] = pixel[c] + offset;
        variance[c] = std::max(sums[1][c] / count - offset * offset, 0.);
      }
      // Stock MXNet on a CPU moves its running statistics only if a gradient is computed.
      if (recording) {
        const auto blend = [&](float old, float now) {
          return old * momentum_ + now * (1 - momentum_);
        };
        write_each({in[kMean]}, [&](i64 c) { return blend(old_mean[c], mean[c]); });
        write_each({in[kVariance]}, [&](i64 c) { return blend(old_variance[c], variance[c]); });
      }
    }
    const std::vector<float> gamma = floats_of(in[kGamma]), beta = floats_of(in[kBeta]);
    mean_ = rows.repeat([&](i64 c) { return mean[c]; });
    inverse_ = rows.repeat([&](i64 c) { return 1 / std::sqrt(variance[c] + eps_); });
    scale_ = rows.repeat([&](i64 c) { return inverse_[c] * (fix_gamma_ ? 1 : gamma[c]); });
    shift_ = rows.repeat([&](i64 c) { return beta[c]; });
  }

  template <class T>
  void backward_as(const Tensors& in, const Tensor& gradient, Gradients& gradients) {
    const ChannelRows rows(gradient.shape);
    const BeforeBounds<T> before = before_bounds<T>(in);
    // The first pass leaves the gradient before the bounds, which is also the residual's.
    const bool bounded = bool(bounds_), in_place = gradient.owner.use_count() == 1;
    const Tensor fresh =
        bounded && !in_place ? Tensor::empty(gradient.shape, gradient.dtype) : Tensor{};
    const Tensor& passed = fresh ? fresh : gradient;
    std::array<std::vector<double>, 2> sums;
    if (bounded || batch_statistics_ || gradients.wanted(kGamma) || gradients.wanted(kBeta))
      sums = rows.sums<2>([before, bounded, bounds = bounds_, dy = gradient.as<T>(),
                           to = passed.as<T>()](i64 at, i64 c, i64 m) {
        Vec g = load(dy + at, m);
        const Vec centred = before.centred(at, c, m);
        if (bounded) store_exact(to + at, g = bounds.pass(before(at, c, m), g), m);
        return std::array{g, g * centred};
      });
    write_each(gradients.target(kBeta), [&](i64 c) { return sums[0][c]; });
    write_each(gradients.target(kGamma),
               [&](i64 c) { return fix_gamma_ ? 0 : sums[1][c] * inverse_[c]; });

    const bool shared = gradients.wanted(kResidual);
    if (const Target dx = shared ? gradients.target(kData) : gradients.target(kData, passed)) {
      const double count = gradient.size() / gradient.shape.back();
      const auto offsets = rows.repeat(
          [&](i64 c) { return batch_statistics_ ? -scale_[c] * sums[0][c] / count : 0; });
      const auto slopes = rows.repeat([&](i64 c) {
        return batch_statistics_ ? -scale_[c] * inverse_[c] * inverse_[c] * sums[1][c] / count : 0;
      });
      rows.each([before, g = passed.as<T>(), to = dx.tensor.as<T>(), add = dx.add,
                 offset = offsets.data(), slope = slopes.data()](i64 at, i64 c, i64 m) {
        const Vec v = load(g + at, m) * load(before.scale + c, m) +
                      (before.centred(at, c, m) * load(slope + c, m) + load(offset + c, m));
        store(to + at, add ? v + load(to + at, m) : v, m);
      });
    }
    gradients.give(kResidual, passed);
  }

  Bounds bounds_;
  float eps_, momentum_;
  bool fix_gamma_, batch_statistics_, has_residual_ = false;
  std::vector<float> mean_, inverse_, scale_, shift_;  // each repeated along a row
};

const Register<BatchNorm> batch_norm("batch_norm");

}  // namespace
}  // namespace gmp

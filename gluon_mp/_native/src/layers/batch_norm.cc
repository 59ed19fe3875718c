// BatchNorm over the last axis, fused with an optional residual addition and ReLU. Statistics are
// computed in float32. In training, neighbouring convolutions do much of the work. With the
// attribute `channels_first` it normalises axis 1 of a float32 tensor, and does all the work
// itself.
#include <utility>

#include "layers/common/channels.h"
#include "layers/common/normalizer.h"

namespace gmp {
namespace {

// Sums u and u * v over a block's pixels. terms(channel) returns a function for the Pair of
// channels that starts there, which returns u and v for a pixel's (offset, number of valid lanes).
template <class Terms>
ChannelSums::Summer summer(Terms terms) {
  return [terms](const PixelBlock& block, float* first, float* second) {
    for_pairs(block.channels, [=, b = block](i64 i, i64 m) {
      const auto term = terms(b.channel + i);
      Pair totals[2] = {};
      for (i64 n = b.pixels, at = b.offset + i; n > 0; --n, at += b.pixel_stride) {
        const auto [u, v] = term(at, m);
        totals[0] = totals[0] + u, totals[1] = totals[1] + u * v;
      }
      store(first + i, totals[0]), store(second + i, totals[1]);
    });
  };
}

class BatchNorm : public Layer, public Normalizer {
  enum { kData, kGamma, kBeta, kMean, kVariance, kResidual };

 public:
  explicit BatchNorm(const Attrs& attrs)
      : bounds_(attrs),
        eps_(attrs.number("eps")),
        momentum_(attrs.number("momentum")),
        fix_gamma_(attrs.flag("fix_gamma")),
        batch_statistics_(attrs.flag("batch_statistics")),
        is_first_(attrs.flag("channels_first")) {}

  Shape prepare(const std::vector<Shape>& in) override {
    require(in[kData].size() > is_first_, "the input has no axis of channels");
    for (int i = kGamma; i <= kVariance; ++i)
      require_shape(in[i], {is_first_ ? in[kData][1] : in[kData].back()}, "a BatchNorm parameter");
    has_residual_ = in.size() > kResidual;
    if (has_residual_) require_shape(in[kResidual], in[kData], "the residual");
    return in[kData];
  }
  bool keeps_input(size_t i) const override {
    return i == kData || i == kGamma || (i == kResidual && bounds_ && !keeps_output());
  }
  // With a residual and a ReLU, get the ReLU's mask from the output, which the next layer saves
  // anyway, instead of saving the residual.
  bool keeps_output() const override { return has_residual_ && bounds_.is_relu(); }
  bool is_cheap() const override { return true; }
  bool is_view() const override { return is_deferred_; }

  ChannelSums* sums_of_input(const Tensor& x) override {
    if (!batch_statistics_ || is_first_) return nullptr;
    with_type(x.dtype, [&](auto tag) {
      collected_.emplace(x, Tensor{}, summer([x = x.as<decltype(tag)>()](i64) {
                           return [x](i64 at, i64 m) {
                             const Pair v = load_pair(x + at, m);
                             return std::pair(v, v);
                           };
                         }));
    });
    return &*collected_;
  }
  bool defer() override { return is_deferred_ = batch_statistics_ && !has_residual_ && !is_first_; }
  ChannelMap map() const override {
    return {{centre_.data(), factor_.data(), beta_.data()},
            {mean_.data(), scale_.data(), shift_.data()},
            bounds_};
  }
  Tensor normalized(const Tensor& x) const override {
    const Tensor y = Tensor::empty(x.shape, x.dtype);
    normalize({x}, y);
    return y;
  }
  ChannelSums* sums_of_gradient(const Tensor& x, const Tensor& dy) override {
    with_type(x.dtype, [&](auto tag) {
      using T = decltype(tag);
      const auto terms = [k = before_bounds<T>({x}), bounds = bounds_, dy = dy.as<T>()](i64 c) {
        return [=, x = k.x, mean = load_pair(k.mean + c), scale = load_pair(k.scale + c),
                shift = load_pair(k.shift + c)](i64 at, i64 m) {
          const Pair centred = load_pair(x + at, m) - mean;
          return std::pair(bounds.pass(centred * scale + shift, load_pair(dy + at, m)), centred);
        };
      };
      collected_.emplace(dy, x, summer(terms));
    });
    return &*collected_;
  }

  void forward(const Tensors& in, const Tensor& out) override {
    if (!repeated) with_rows(out, [&](const auto& rows) { find_coefficients(rows, in); });
    if (!is_deferred_) normalize(in, out);
  }

  void backward(const Tensors& in, const Tensor& out, const Tensor& gradient,
                Gradients& gradients) override {
    // Update the running mean and variance here, in the backward pass, because that is when stock
    // MXNet updates them on a CPU.
    move_towards(batch_mean_, in[kMean]), move_towards(batch_variance_, in[kVariance]);
    // Stock resets a fixed gamma at each step, so weight decay never shrinks the one that is saved.
    if (fix_gamma_ && gradients.wanted(kGamma)) write_each({in[kGamma]}, [](i64) { return 1; });
    with_rows(gradient, [&](const auto& rows) { backward_in(rows, in, out, gradient, gradients); });
  }

 private:
  // Calls f with the ChannelRows or ChannelPlanes that loops over tensors like this one.
  template <class F>
  void with_rows(const Tensor& like, F&& f) const {
    if (!is_first_)
      return with_type(like.dtype, [&](auto tag) { f(ChannelRows<decltype(tag)>(like.shape)); });
    require(like.dtype == kF32, "a channels-first input must be float32");
    f(ChannelPlanes(like.shape));
  }

  template <class T>
  struct BeforeBounds {
    const T *x, *residual;
    const float *mean, *scale, *shift;

    GMP_INLINE Pair centred(i64 at, i64 c, i64 m) const {
      return load_pair(x + at, m) - load_pair(mean + c);
    }
    GMP_INLINE Pair operator()(i64 at, i64 c, i64 m) const {
      Pair v = centred(at, c, m) * load_pair(scale + c) + load_pair(shift + c);
      if (residual) v = v + load_pair(residual + at, m);
      return v;
    }
  };
  template <class T>
  BeforeBounds<T> before_bounds(const Tensors& in) const {
    return {in[kData].as<T>(), has_residual_ ? in[kResidual].as<T>() : nullptr, mean_.data(),
            scale_.data(), shift_.data()};
  }

  void normalize(const Tensors& in, const Tensor& out) const {
    with_rows(out, [&](auto rows) {
      using T = typename decltype(rows)::Element;
      rows.each([before = before_bounds<T>(in), bounds = bounds_, y = out.as<T>()](
                    i64 at, i64 c, i64 m) { store(y + at, bounds.apply(before(at, c, m)), m); });
    });
  }

  // The sums that a neighbouring layer has collected in this pass, if it has.
  std::optional<ChannelSums::Totals> take_collected() {
    auto totals = collected_ ? collected_->totals() : std::nullopt;
    collected_.reset();
    return totals;
  }

  template <class Rows>
  void find_coefficients(const Rows& rows, const Tensors& in) {
    std::vector<float> mean = floats_of(in[kMean]), variance = floats_of(in[kVariance]);
    const i64 channels = mean.size(), size = in[kData].size();
    std::optional<ChannelSums::Totals> sums = take_collected();
    if (batch_statistics_ && size > 0) {
      // The variance is computed from differences to a guess at the mean, which must be close to
      // avoid cancellation. The guess is zero for collected sums, and otherwise one sample pixel.
      // If it was far off, repeat with the mean from the first attempt.
      if (sums)
        mean.assign(channels, 0);
      else if (is_first_)
        for (i64 c = 0, pixels = product(in[kData].shape, 2); c < channels; ++c)
          mean[c] = in[kData].as()[c * pixels + pixels / 3];
      else
        in[kData].read(size / channels / 3 * channels, channels, mean.data());
      if (!sums) sums = sum_differences(rows, in[kData], mean);
      if (!find_moments(*sums, size / channels, mean, variance))
        find_moments(sum_differences(rows, in[kData], mean), size / channels, mean, variance);
      batch_mean_ = mean, batch_variance_ = variance;
    }
    inverse_.resize(channels);
    for_lanes(channels, [&](i64 c, i64 m) {
      store(&inverse_[c], 1 / sqrt(load(&variance[c], m) + eps_), m);
    });
    centre_ = std::move(mean), factor_ = factors(in[kGamma]), beta_ = floats_of(in[kBeta]);
    mean_ = rows.repeat([&](i64 c) { return centre_[c]; });
    scale_ = rows.repeat([&](i64 c) { return factor_[c]; });
    shift_ = rows.repeat([&](i64 c) { return beta_[c]; });
  }

  // Sums each channel's differences from `guess`, and their squares.
  template <class Rows>
  static ChannelSums::Totals sum_differences(const Rows& rows, const Tensor& data,
                                             const std::vector<float>& guess) {
    using T = typename Rows::Element;
    const auto pivots = rows.repeat([&](i64 c) { return guess[c]; });
    return rows.template sums<2>(
        [x = data.as<T>(), pivot = pivots.data()](i64 at, i64 c, i64 m, auto add) {
          const Pair v = load_pair(x + at, m) - load_pair(pivot + c);
          add(0, v), add(1, v * v);
        });
  }

  // Computes each channel's mean and variance from those sums, and the guess that is passed in
  // `mean`. Returns whether every guess was close enough for the variance to be accurate.
  static bool find_moments(const ChannelSums::Totals& sums, i64 count, std::vector<float>& mean,
                           std::vector<float>& variance) {
    constexpr double kFarthest = 16;  // in standard deviations
    bool is_close = true;
    for (size_t c = 0; c < mean.size(); ++c) {
      const double offset = sums[0][c] / count;
      mean[c] += offset;
      variance[c] = std::max(sums[1][c] / count - offset * offset, 0.);
      is_close &=
          !(offset * offset > kFarthest * kFarthest * variance[c]) && !std::isinf(variance[c]);
    }
    return is_close;
  }

  std::vector<float> factors(const Tensor& gamma) const {
    std::vector<float> values = floats_of(gamma);
    for (size_t c = 0; c < values.size(); ++c)
      values[c] = inverse_[c] * (fix_gamma_ ? 1 : values[c]);
    return values;
  }

  void move_towards(const std::vector<float>& batch, const Tensor& running) const {
    if (batch.empty()) return;
    const std::vector<float> old = floats_of(running);
    write_each({running}, [&](i64 c) { return old[c] * momentum_ + batch[c] * (1 - momentum_); });
  }

  template <class Rows>
  void backward_in(const Rows& rows, const Tensors& in, const Tensor& out, const Tensor& gradient,
                   Gradients& gradients) {
    using T = typename Rows::Element;
    const BeforeBounds<T> before = before_bounds<T>(in);
    // With a residual, the first pass over the data stores the ReLU's backward pass, which is the
    // residual's gradient. Without one, it is cheaper to apply that again in the second pass.
    const bool bounded = bool(bounds_), stores = bounded && has_residual_;
    const Tensor fresh = stores && gradient.owner.use_count() != 1
                             ? Tensor::empty(gradient.shape, gradient.dtype)
                             : Tensor{};
    const Tensor& passed = fresh ? fresh : gradient;
    ChannelSums::Totals sums;
    if (auto collected = take_collected())
      sums = std::move(*collected);
    else if (stores || batch_statistics_ || gradients.wanted(kGamma) || gradients.wanted(kBeta))
      sums =
          rows.template sums<2>([before, bounded, stores, bounds = bounds_, dy = gradient.as<T>(),
                                 y = keeps_output() ? out.as<T>() : nullptr,
                                 to = passed.as<T>()](i64 at, i64 c, i64 m, auto add) {
            Pair g = load_pair(dy + at, m);
            const Pair centred = before.centred(at, c, m);
            if (bounded) g = bounds.pass(y ? load_pair(y + at, m) : before(at, c, m), g);
            if (stores) store_exact(to + at, g, m);
            add(0, g), add(1, g * centred);
          });
    write_each(gradients.destination(kBeta), [&](i64 c) { return sums[0][c]; });
    write_each(gradients.destination(kGamma),
               [&](i64 c) { return fix_gamma_ ? 0 : sums[1][c] * inverse_[c]; });

    const bool shared = gradients.wanted(kResidual);
    if (const Destination dx =
            shared ? gradients.destination(kData) : gradients.destination(kData, passed)) {
      const double count = gradient.size() / std::max<i64>(inverse_.size(), 1);
      const std::vector<float> factor = factors(in[kGamma]);
      const auto scales = rows.repeat([&](i64 c) { return factor[c]; });
      const auto offsets = rows.repeat(
          [&](i64 c) { return batch_statistics_ ? -factor[c] * sums[0][c] / count : 0; });
      const auto slopes = rows.repeat([&](i64 c) {
        return batch_statistics_ ? -factor[c] * inverse_[c] * inverse_[c] * sums[1][c] / count : 0;
      });
      rows.each([before, is_fixed = !batch_statistics_, clamps = bounded && !stores,
                 bounds = bounds_, g = passed.as<T>(), to = dx.tensor.as<T>(), add = dx.add,
                 scale = scales.data(), offset = offsets.data(),
                 slope = slopes.data()](i64 at, i64 c, i64 m) {
        Pair v = load_pair(g + at, m);
        if (clamps) v = bounds.pass(before(at, c, m), v);
        // With fixed statistics the slope is 0, which would turn an infinite input into a NaN.
        const Pair centred = is_fixed ? Pair{} : before.centred(at, c, m);
        v = v * load_pair(scale + c) + (centred * load_pair(slope + c) + load_pair(offset + c));
        if (add) v = v + load_pair(to + at, m);
        store(to + at, v, m);
      });
    }
    gradients.give(kResidual, passed);
  }

  Bounds bounds_;
  float eps_, momentum_;
  bool fix_gamma_, batch_statistics_, is_first_, has_residual_ = false, is_deferred_ = false;
  std::optional<ChannelSums> collected_;
  std::vector<float> centre_, factor_, beta_;  // the forward pass's coefficients, in order
  std::vector<float> batch_mean_, batch_variance_;
  std::vector<float> inverse_;               // 1 / sqrt(variance + eps) for each channel
  std::vector<float> mean_, scale_, shift_;  // the same, laid out by `ChannelRows::repeat`
};

const Register<BatchNorm> batch_norm(
    "batch_norm",
    {.inputs = "data:own gamma:any beta:any mean:any variance:any residual:own?",
     .results = "own",
     .attrs = "eps momentum fix_gamma batch_statistics channels_first? relu? low? high?",
     .rereads = "gamma",
     .updates = "mean variance"});

}  // namespace
}  // namespace gmp

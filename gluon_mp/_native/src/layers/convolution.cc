// The convolution and transposed convolution layers. In inference, a BatchNorm, a residual addition
// and a ReLU can be fused into them. In training, a convolution collects the statistics for a
// BatchNorm after it, and applies one that comes before it (common/normalizer.h).
#include <utility>

#include "core/parameters.h"
#include "layers/common/channels.h"
#include "layers/common/image.h"
#include "layers/common/normalizer.h"
#include "math/cost.h"

namespace gmp {
namespace {

Triple triple(const Shape& values, i64 otherwise) {
  Triple result{otherwise, otherwise, otherwise};
  std::copy(values.begin(), values.end(), result.end() - values.size());
  return result;
}

// The inputs are the data and the weight, followed by these if present: a bias, the four parameters
// of a folded BatchNorm, and a residual. The attribute `once` disables caching of the packed
// weight. A transposed convolution runs as the input gradient of the ordinary convolution that
// `shape_` describes.
//
// The input and the output are channels-last, unless core/fold.cc has folded their transposes into
// this layer. It then sets `folded_input` or `folded_output` to the dtype that they are rounded to.
class Convolution : public Layer {
 public:
  explicit Convolution(const Attrs& attrs)
      : attrs_(attrs),
        bounds_(attrs),
        transposed_(attrs.flag("transposed")),
        has_bias_(attrs.flag("bias")),
        has_norm_(attrs.flag("norm")),
        input_is_first_(attrs.has("folded_input")),
        output_is_first_(attrs.has("folded_output")),
        caches_(!attrs.flag("once")),
        trains_weight_(attrs.flag("trains_weight")),
        fix_gamma_(attrs.flag("fix_gamma")),
        eps_(attrs.number("eps", 0)) {}

  Shape prepare(const std::vector<Shape>& in) override {
    const Shape kernel = attrs_.list("kernel");
    Shape x = in[0];
    require(x.size() == kernel.size() + 2, "the input's rank does not suit the kernel");
    require(!kernel.empty() && kernel.size() <= 3, "it needs one to three spatial axes");
    require(in.size() == residual() + attrs_.flag("residual"), "an input is missing");
    if (input_is_first_) std::rotate(x.begin() + 1, x.begin() + 2, x.end());
    const i64 filters = attrs_.number("filters");
    const Triple size = triple({x.begin() + 1, x.end() - 1}, 1),
                 extra = triple(attrs_.list("adj"), 0);
    ConvShape& s = shape_ = {x[0],
                             x.back(),
                             filters,
                             i64(attrs_.number("groups")),
                             size,
                             {},
                             triple(kernel, 1),
                             triple(attrs_.list("stride"), 1),
                             triple(attrs_.list("pad"), 0),
                             triple(attrs_.list("dilate"), 1)};
    require(s.groups > 0 && volume(s.stride) > 0, "the groups and strides must be positive");
    Shape out{x[0]};
    for (size_t axis = 0; axis < 3; ++axis) {
      const i64 overhang = (s.kernel[axis] - 1) * s.dilation[axis] + 1 - 2 * s.pad[axis];
      require(transposed_ || size[axis] >= overhang, "the kernel is larger than the padded input");
      s.out[axis] = transposed_ ? (size[axis] - 1) * s.stride[axis] + overhang + extra[axis]
                                : (size[axis] - overhang) / s.stride[axis] + 1;
      require(s.out[axis] > 0, "the output would be empty");
      if (axis + kernel.size() >= 3) out.push_back(s.out[axis]);
    }
    out.push_back(filters);
    if (transposed_) std::swap(s.in, s.out), std::swap(s.in_channels, s.out_channels);
    require(s.in_channels % s.groups == 0 && s.out_channels % s.groups == 0,
            "the channels do not divide into the groups");
    Shape weight{s.out_channels, s.group_in()};
    weight.insert(weight.end(), kernel.begin(), kernel.end());
    require_shape(in[1], weight, "for this input, the weight");
    for (size_t i = 2; i < in.size(); ++i)
      require_shape(in[i], i == residual() ? out : Shape{filters}, "a bias or a residual");
    if (output_is_first_) std::rotate(out.begin() + 1, out.end() - 1, out.end());
    return out;
  }
  bool keeps_input(size_t i) const override { return i == 1 || (i == 0 && trains_weight_); }
  bool keeps_output() const override { return bool(bounds_); }
  void set_producer(Operation& producer, bool is_only_reader) override {
    auto* norm = dynamic_cast<Normalizer*>(&producer);
    if (norm && is_only_reader && !transposed_ && !input_is_first_ && norm->defer())
      norm_before_ = norm;
  }
  void add_reader(Operation& reader) override {
    if (!norm_after_ && !output_is_first_) norm_after_ = dynamic_cast<Normalizer*>(&reader);
  }
  const char* kernel() const override { return kernel_; }
  const char* reason() const override { return reason_; }

  void forward(const Tensors& in, const Tensor& out) override {
    dtype_ = input_is_first_ ? attrs_.number("folded_input") : in[0].dtype;
    result_dtype_ = output_is_first_ ? attrs_.number("folded_output") : out.dtype;
    std::vector<float> bias, scale;
    if (has_bias_) bias = rounded_bias(in[2], result_dtype_);
    if (has_norm_) fold_norm(&in[2 + has_bias_], bias, scale);
    const Epilogue epilogue{bias.empty() ? nullptr : bias.data(),
                            in.size() > residual() ? in[residual()] : Tensor{}, bounds_,
                            norm_after_ && !repeated ? norm_after_->sums_of_input(out) : nullptr};
    const ConvPass pass = transposed_ ? ConvPass::kInputGradient : ConvPass::kForward;
    Convolver& convolver = choose(pass);
    packed_ = pack(convolver, in[1], scale), packed_by_ = &convolver;
    const Tensor x = input_for(convolver, in[0]);
    convolve(convolver, pass, x, Image::of(out.rounded_to(result_dtype_), output_is_first_),
             epilogue);
    // Keep the packed weight for the backward pass only if we own its memory. One that needed no
    // packing points into MXNet's array, which may move.
    if (!recording || !packed_.owner) packed_ = {};
  }

  void backward(const Tensors& in, const Tensor& out, const Tensor& gradient,
                Gradients& gradients) override {
    const Tensor passed = bounds_ ? relu_backward(bounds_, out, gradient) : gradient;
    const Image dy = Image::of(passed.rounded_to(result_dtype_), output_is_first_);
    if (has_bias_) dy.sum_channels(gradients.destination(2));
    Tensor dy_by_layout[2];
    const auto dy_for = [&](const Convolver& convolver) {
      Tensor& known = dy_by_layout[convolver.is_channels_first()];
      return known ? known : known = dy.read_as(convolver.is_channels_first(), dtype_);
    };
    if (const Destination dw = gradients.destination(1)) {
      Convolver& convolver = choose(ConvPass::kWeightGradient);
      const Tensor x = input_for(convolver, in[0]);
      const Tensor g = dy_for(convolver);
      convolver.backward_weight(transposed_ ? g : x, transposed_ ? x : g, dw);
    }
    if (const Destination dx = gradients.destination(0)) {
      const ConvPass pass = transposed_ ? ConvPass::kForward : ConvPass::kInputGradient;
      const Convolver& convolver = choose(pass);
      if (!packed_ || inputs_changed || packed_by_ != &convolver)
        packed_ = pack(convolver, in[1], {});
      Epilogue epilogue = Epilogue::into(dx);
      if (norm_before_ && in[0]) epilogue.sums = norm_before_->sums_of_gradient(in[0], dx.tensor);
      convolve(convolver, pass, dy_for(convolver),
               Image::of(dx.tensor.rounded_to(dtype_), input_is_first_), epilogue);
    }
    packed_ = {};
  }

 private:
  // Asks the cost model for this pass's kernel, and records the answer for `amp.explain`. A graph
  // with static memory runs this layer many times, so the answer is kept.
  Convolver& choose(ConvPass pass) {
    if (const i64 threads = thread_count(); std::exchange(chosen_for_, threads) != threads)
      choices_ = {}, convolvers_.clear(), packed_by_ = nullptr;
    Choice& choice = choices_[int(pass)];
    if (!choice.convolver) {
      const Layouts layouts = transposed_ ? Layouts{output_is_first_, input_is_first_}
                                          : Layouts{input_is_first_, output_is_first_};
      const auto [kernel, reason] = choose_kernel(shape_, pass, layouts, dtype_, purpose());
      std::unique_ptr<Convolver>& convolver = convolvers_[kernel];
      if (!convolver) convolver = make_convolver(kernel, shape_, dtype_, purpose());
      choice = {convolver.get(), reason};
    }
    kernel_ = choice.convolver->name(), reason_ = choice.reason;
    return *choice.convolver;
  }

  // The input as `convolver` needs it. A deferred BatchNorm runs now, unless the kernel applies it.
  Tensor input_for(Convolver& convolver, const Tensor& data) const {
    // For a float32 result, a kernel may widen its whole input first, and the map is for 16 bits.
    const bool normalizes =
        norm_before_ && !(result_dtype_ == dtype_ && convolver.map_input(norm_before_->map()));
    return Image::of(normalizes ? norm_before_->normalized(data) : data, input_is_first_)
        .read_as(convolver.is_channels_first(), dtype_);
  }

  void convolve(const Convolver& convolver, ConvPass pass, const Tensor& from, const Image& to,
                const Epilogue& epilogue) const {
    to.write_from(convolver.is_channels_first(), epilogue,
                  [&](const Tensor& out, const Epilogue& e) {
                    pass == ConvPass::kForward ? convolver.forward(from, packed_, out, e)
                                               : convolver.backward_data(from, packed_, out, e);
                  });
  }

  Tensor pack(const Convolver& convolver, const Tensor& weight,
              const std::vector<float>& scale) const {
    const auto make = [&] { return convolver.pack(has_norm_ ? scaled(weight, scale) : weight); };
    if (!caches_) return make();
    const std::string variant =
        describe({dtype_}) +
        std::string(reinterpret_cast<const char*>(scale.data()), scale.size() * sizeof(float));
    return cached_weight(weight, convolver.layout() + variant, make);
  }
  ConvPurpose purpose() const {
    if (result_dtype_ != dtype_)
      return attrs_.flag("exact") ? ConvPurpose::kExactResult : ConvPurpose::kWideResult;
    if (transposed_)
      return has_bias_ || has_norm_ ? ConvPurpose::kBiasedTranspose : ConvPurpose::kAllPasses;
    return recording ? ConvPurpose::kAllPasses : ConvPurpose::kForwardOnly;
  }
  size_t residual() const { return 2 + has_bias_ + 4 * has_norm_; }

  // The weight with each output channel multiplied by a folded BatchNorm's scale, rounded once.
  Tensor scaled(const Tensor& weight, const std::vector<float>& scale) const {
    const Destination result{Tensor::empty(weight.shape, dtype_)};
    std::vector<float> values(product(weight.shape, 1));
    for (i64 row = 0, length = values.size(); row < shape_.out_channels; ++row) {
      weight.read(row * length, length, values.data());
      for (float& value : values) value *= scale[row];
      result.write(row * length, length, values.data());
    }
    return result.tensor;
  }

  void fold_norm(const Tensor* norm, std::vector<float>& bias, std::vector<float>& scale) const {
    const i64 channels = norm[0].size();
    bias.resize(channels), scale.resize(channels);
    for (i64 at = 0; at < channels; at += kChunk) {
      float buffers[4][kChunk];
      const i64 n = std::min(kChunk, channels - at);
      const auto values = [&](int i) { return norm[i].peek(at, n, buffers[i]); };
      for_lanes(n, [=, gamma = values(0), beta = values(1), mean = values(2), variance = values(3),
                    scale = &scale[at], bias = &bias[at]](i64 c, i64 m) {
        const Vec factor =
            (fix_gamma_ ? splat(1) : load(gamma + c, m)) / sqrt(load(variance + c, m) + eps_);
        store(scale + c, factor, m);
        store(bias + c, (load(bias + c, m) - load(mean + c, m)) * factor + load(beta + c, m), m);
      });
    }
  }

  const Attrs& attrs_;
  Bounds bounds_;
  bool transposed_, has_bias_, has_norm_, input_is_first_, output_is_first_;
  bool caches_, trains_weight_, fix_gamma_;
  float eps_;
  ConvShape shape_;
  int dtype_ = kF32, result_dtype_ = kF32;
  std::map<ConvKernel, std::unique_ptr<Convolver>> convolvers_;
  struct Choice {
    Convolver* convolver;
    const char* reason;
  };
  std::array<Choice, 3> choices_{};  // for each ConvPass
  i64 chosen_for_ = 0;               // the thread count for which the kernels were chosen
  Normalizer *norm_before_ = nullptr, *norm_after_ = nullptr;
  Tensor packed_;
  const Convolver* packed_by_ = nullptr;
  const char *kernel_ = "", *reason_ = "";
};

const Register<Convolution> convolution(
    "convolution",
    {.inputs = "data:own weight:rounded rest:rounded*",
     .results = "sums",
     .attrs = "kernel stride dilate pad adj filters groups transposed bias trains_weight exact "
              "once? folded_input? folded_output? norm? eps? fix_gamma? residual? relu? low? high?",
     .traits = "half channels_last",
     .rereads = "data weight"});

}  // namespace
}  // namespace gmp

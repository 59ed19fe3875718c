#include "core/screen.h"

#include <atomic>
#include <cmath>
#include <numeric>

#include "layers/common/image.h"

namespace gmp {
namespace {

// A layer is suspicious if it may lose this share of its information. The exact test allows 0.04,
// and measures rounding errors that are on average 0.7 times those assumed here.
constexpr double kLimit = 0.03;
// The exact test keeps a layer whose values come within a factor of 4 of float16's largest.
constexpr double kNearOverflow = 65504. / 8;
// These are `_FEWEST_ROWS`, `_SERVED_DEVIATION` and `_GATE_RANGE` of the exact test.
constexpr i64 kFewestRows = 4;
constexpr double kServedDeviation = 0.25, kGateRange = 2;
constexpr double kLeastActive = 1. / 16;
// A sample of a wide tensor has fewer rows, as in the exact test, which takes half as many values.
constexpr i64 kSampledRows = 64, kSampledValues = 1 << 13, kSampledFilters = 32;
// The position of an RNN's first weight among its inputs.
constexpr size_t kRecurrentWeights = 4;
// The number of a BatchNorm's inputs, without a residual.
constexpr size_t kNormInputs = 5;

std::atomic<int> screening_threads{0}, suspicious_layers{0};
// Whether a layer's error has been small beside its result, but large beside the result's
// variation. That matters only if a normalisation removes the result's mean, perhaps in a later
// program.
std::atomic<bool> has_offset_result{false};

using Numbers = std::vector<double>;

double sum(const Numbers& values) { return std::accumulate(values.begin(), values.end(), 0.); }

Numbers read(const Tensor& tensor, i64 offset, i64 count) {
  std::vector<float> values(count);
  tensor.read(offset, count, values.data());
  return {values.begin(), values.end()};
}

// Up to `most` indices below `count`, evenly spread. An odd step avoids staying in one column of
// an image.
Shape spread(i64 count, i64 most) {
  const i64 step = ceil_div(count, most) | 1;
  Shape indices;
  for (i64 index = step / 2; index < count; index += step) indices.push_back(index);
  return indices;
}

// The largest mean squared error of rounding values with this mean square to `dtype`.
GMP_INLINE double rounding_noise(double mean_square, int dtype) {
  const double spacing = dtype == kF16 ? 0x1p-10 : 0x1p-7, subnormal = dtype == kF16 ? 0x1p-24 : 0;
  return std::max(mean_square * spacing * spacing, subnormal * subnormal) * (1. / 12);
}

// The error's share of a signal, from their mean squares. It is 1 at most, and 1 for a NaN.
double share(double noise, double signal) {
  return noise == 0 ? 0 : std::fmin(std::sqrt(noise / signal), 1);
}

// The share for all channels together or for the average channel, whichever is larger.
double share(const Numbers& noise, const Numbers& signal) {
  double each = 0;
  for (size_t c = 0; c < noise.size(); ++c) each += share(noise[c], signal[c]) / noise.size();
  return std::max(share(sum(noise), sum(signal)), each);
}

// Statistics of each channel of a tensor, from a sample of its rows.
struct Moments {
  // A row is `channels` adjacent values. `offset`, if given, is subtracted from the tensor first.
  Moments(const Tensor& tensor, i64 channels, const Tensor& offset = {})
      : mean(channels), mean_square(channels), nonzero(channels) {
    const Shape sampled =
        spread(tensor.size() / channels,
               std::clamp(kSampledValues / channels, kSampledRows / 4, kSampledRows));
    rows = sampled.size();
    std::vector<float> values(channels), less(channels), peaks(channels);
    for (i64 row : sampled) {
      tensor.read(row * channels, channels, values.data());
      if (offset) offset.read(row * channels, channels, less.data());
#pragma omp simd
      for (i64 c = 0; c < channels; ++c) {
        const double value = values[c] - less[c];
        mean[c] += value, mean_square[c] += value * value, nonzero[c] += values[c] != 0;
        peaks[c] = std::max(peaks[c], std::abs(values[c]));
      }
    }
    for (i64 c = 0; c < channels; ++c) mean[c] /= rows, mean_square[c] /= rows, nonzero[c] /= rows;
    largest = *std::max_element(peaks.begin(), peaks.end());
  }
  double variance(i64 c) const { return std::max(mean_square[c] - mean[c] * mean[c], 0.); }
  double overall_mean_square() const { return sum(mean_square) / mean.size(); }
  double overall_variance() const {
    return std::max(overall_mean_square() - std::pow(sum(mean) / mean.size(), 2), 0.);
  }

  Numbers mean, mean_square;
  Numbers nonzero;  // the share of the tensor's values that are not 0
  i64 rows;
  double largest;
};

// A BatchNorm's parameters. `in` points at gamma, which beta, the mean and the variance follow.
struct Normalisation {
  Normalisation(const Tensor* in, const Attrs& attrs)
      : gamma(read(in[0], 0, in[0].size())),
        mean(read(in[2], 0, in[2].size())),
        variance(read(in[3], 0, in[3].size())) {
    if (attrs.flag("fix_gamma")) gamma.assign(gamma.size(), 1);
    const double eps = attrs.number("eps");
    for (double& value : variance) value += eps;
  }
  // The share that is lost if its input has this relative error: subtracting a mean magnifies it.
  double loss(double error) const {
    Numbers noise;
    for (size_t c = 0; c < mean.size(); ++c)
      noise.push_back(error * error * (mean[c] * mean[c] + variance[c]));
    return share(noise, variance);
  }

  Numbers gamma, mean, variance;
};

// The share of a model input's variation that rounding may have removed.
double loss_of_input(const Moments& data, int dtype) {
  const double overall =
      share(rounding_noise(data.overall_mean_square(), dtype), data.overall_variance());
  if (data.rows < kFewestRows) return overall;
  Numbers noise, signal;
  for (size_t c = 0; c < data.mean.size(); ++c) {
    noise.push_back(rounding_noise(data.mean_square[c], dtype));
    signal.push_back(std::max(data.variance(c), kServedDeviation * kServedDeviation));
  }
  return std::max(overall, share(noise, signal));
}

// The mean squared error that rounding the data and a filter of `length` weights adds to its sum.
double noise_of_sum(const Moments& data, const Tensor& weight, i64 filter, i64 length, int dtype) {
  const Numbers values = read(weight, filter * length, length);
  const i64 kernel_size = length / data.mean.size();
  Numbers squares(data.mean.size());
  for (i64 k = 0; k < kernel_size; ++k)
    for (size_t c = 0; c < squares.size(); ++c)
      squares[c] += values[c * kernel_size + k] * values[c * kernel_size + k];
  double noise = 0;
#pragma omp simd reduction(+ : noise)
  for (size_t c = 0; c < squares.size(); ++c) {
    const double w = squares[c], x = data.mean_square[c];
    noise += w * rounding_noise(x, dtype) + rounding_noise(w, dtype) * x;
  }
  return noise;
}

// That error, as a share of the layer's result, and of how much the result varies. Where a fused
// ReLU gives 0, it removes the error along with the variation.
std::pair<double, double> loss_of_sums(const Moments& data, const Tensor& weight,
                                       const Normalisation* norm, const Moments& result,
                                       int dtype) {
  const i64 filters = weight.shape[0], length = weight.size() / filters;
  double noise = 0, size = 0, variation = 0;
  for (i64 filter : spread(filters, kSampledFilters)) {
    // A result may be 0 because of the error, so some error always counts.
    double gain = std::max(result.nonzero[filter], kLeastActive);
    if (norm) gain *= std::pow(norm->gamma[filter], 2) / norm->variance[filter];
    noise += gain * noise_of_sum(data, weight, filter, length, dtype);
    size += result.mean_square[filter], variation += result.variance(filter);
  }
  return {share(noise, size), share(noise, result.rows < kFewestRows ? size : variation)};
}

// That error in an RNN's first gate, whose matrix starts `weights`, as a share of a gate's range.
double loss_of_gate(const Moments& data, const Tensor& weights, i64 units, int dtype) {
  const Shape sampled = spread(units, kSampledFilters);
  double noise = 0;
  for (i64 unit : sampled) noise += noise_of_sum(data, weights, unit, data.mean.size(), dtype);
  return share(noise / sampled.size(), kGateRange * kGateRange);
}

// The share that an InstanceNorm loses of its first sample, if its input is rounded.
double loss_of_instance(const Tensor& x, double eps, int dtype) {
  const Moments sample(x.view(Shape(x.shape.begin() + 1, x.shape.end())), x.shape.back());
  Numbers noise, signal;
  for (size_t c = 0; c < sample.mean.size(); ++c) {
    noise.push_back(rounding_noise(sample.mean_square[c], dtype));
    signal.push_back(sample.variance(c) + eps);
  }
  return share(noise, signal);
}

// The share of a sum that rounding one of its terms may have removed. Terms that
// cancel are equally large, so it does not matter which.
double loss_of_term(const Tensor& term, const Tensor& result, int dtype) {
  const double size = Moments(term, term.shape.back()).overall_mean_square();
  return share(rounding_noise(size, dtype),
               Moments(result, result.shape.back()).overall_mean_square());
}

// One of the terms that an instruction adds, such as a fused residual; null if it adds none.
const Tensor* term_of(const Instruction& instruction, const Tensors& inputs) {
  const std::string& op = instruction.op;
  const Attrs& attrs = instruction.attrs;
  const bool adds =
      (op == "binary" && !attrs.flag("multiply")) || (op == "affine" && attrs.has("shift")) ||
      (op == "convolution" && attrs.flag("residual")) ||
      (op == "batch_norm" && inputs.size() > kNormInputs) || (op == "dropout" && inputs.size() > 1);
  return adds ? &inputs.back() : nullptr;
}

bool is_layer(const Instruction& instruction, const Tensors& inputs) {
  const std::string& op = instruction.op;
  return (op == "convolution" || op == "dense" || op == "recurrent") && inputs[0].dtype != kF32;
}

// A layer's input or output as it would be without folding (fold.cc): rounded, and channels-last.
// `key` is the attribute that says whether that side was folded.
Tensor unfolded(const Instruction& instruction, const char* key, const Tensor& tensor) {
  if (!instruction.attrs.has(key)) return tensor;
  const int dtype = instruction.attrs.number(key);
  if (instruction.op == "dense") return converted(tensor, dtype);
  return Image::of(tensor, true).read_as(false, dtype);
}

}  // namespace

Screen::Screen(const Program& program) {
  if (screening_threads == 0) return;
  is_hidden_.resize(program.input_count + program.steps.size());
  for (size_t value = 0; value < is_hidden_.size(); ++value)
    if (program.dtype_of(value) == kF16) dtype_ = kF16;
}

void Screen::check(const Instruction& instruction, Tensors inputs, Tensor result) {
  const bool is_convolution = instruction.op == "convolution";
  if (is_convolution || instruction.op == "dense")
    inputs[0] = unfolded(instruction, "folded_input", inputs[0]);
  if (is_convolution) result = unfolded(instruction, "folded_output", result);
  if (inputs[0].dtype == kF16) dtype_ = kF16;
  const bool has_values = inputs[0].size() > 0 && result.size() > 0;
  const Tensor* term = term_of(instruction, inputs);
  if (has_values && (loss_of(instruction, inputs, result) > kLimit ||
                     (term && loss_of_term(*term, result, dtype_) > kLimit)))
    ++suspicious_layers;
  bool is_hidden = is_layer(instruction, inputs);
  // A broadcast takes only shapes from its inputs after the first.
  const size_t operands = instruction.op == "broadcast" ? 1 : inputs.size();
  for (size_t i = 0; i < operands; ++i) is_hidden |= is_hidden_[instruction.inputs[i]];
  std::fill_n(is_hidden_.begin() + instruction.first_result, instruction.dtypes.size(), is_hidden);
}

// An upper estimate of the share of information that is lost at an instruction.
double Screen::loss_of(const Instruction& instruction, const Tensors& inputs,
                       const Tensor& result) {
  const std::string& op = instruction.op;
  const Attrs& attrs = instruction.attrs;
  const auto is_hidden = [&](size_t i) { return is_hidden_[instruction.inputs[i]]; };
  const double rounding = std::sqrt(rounding_noise(1, dtype_));
  const bool is_instance_norm = op == "group_norm" && !attrs.has("groups");
  if ((op == "batch_norm" || is_instance_norm) && has_offset_result) return 1;
  if (op == "batch_norm")
    return Normalisation(&inputs[1], attrs).loss(std::max(rounding, latest_error_));
  if (is_instance_norm) return loss_of_instance(inputs[0], attrs.number("eps"), dtype_);
  if (!is_layer(instruction, inputs)) return 0;

  const bool is_dense = op == "dense", is_convolution = op == "convolution";
  const bool has_norm = is_convolution && attrs.flag("norm");
  const Moments data(inputs[0], is_dense ? inputs[1].shape[1] : inputs[0].shape.back());
  const Moments sums(result, result.shape.back(),
                     is_convolution && attrs.flag("residual") ? inputs.back() : Tensor{});
  const bool is_finite = std::isfinite(data.overall_mean_square() + sums.overall_mean_square());
  if (!is_finite || (dtype_ == kF16 && std::max(data.largest, sums.largest) > kNearOverflow))
    return 1;
  std::optional<Normalisation> norm;
  if (has_norm) norm.emplace(&inputs[2 + attrs.flag("bias")], attrs);
  double loss = 0;
  if (op == "recurrent") {
    loss = loss_of_gate(data, inputs[kRecurrentWeights], attrs.number("units"), dtype_);
  } else if (is_dense || (attrs.number("groups") == 1 && !attrs.flag("transposed"))) {
    const auto [of_size, of_variation] =
        loss_of_sums(data, inputs[1], norm ? &*norm : nullptr, sums, dtype_);
    loss = norm ? of_variation : of_size;
    if (of_variation > kLimit) has_offset_result = true;
  }
  latest_error_ = sums.rows < kFewestRows ? loss : 0;
  if (norm) loss = std::max(loss, norm->loss(rounding));
  return is_hidden(0) ? loss : std::max(loss, loss_of_input(data, dtype_));
}

// A thread passes 1 before the pass that it wants screened, and -1 after it. Returns the number of
// suspicious layers so far. Other threads' passes count too, which at worst costs an exact test.
GMP_EXPORT int gmp_screen(int change) {
  if ((screening_threads += change) == 0) has_offset_result = false;
  return suspicious_layers;
}

}  // namespace gmp

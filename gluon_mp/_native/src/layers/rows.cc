// Softmax and LayerNorm over the last axis. They compute in float32, and their inputs and outputs
// may have any dtype.
#include "layers/common/channels.h"
#include "layers/common/indices.h"
#include "math/softmax.h"

namespace gmp {
namespace {

// Copies one row to `buffer` as float32, and pads it with zeros to a multiple of the SIMD width.
float* read_row(const Tensor& tensor, i64 row, float* buffer) {
  const i64 n = tensor.shape.back();
  store(buffer + n / kLanes * kLanes, Vec{});
  tensor.read(row * n, n, buffer);
  return buffer;
}

template <class F>
GMP_INLINE float sum_over(i64 n, F&& term) {
  Vec total = {};
  for (i64 i = 0; i < n; i += kLanes) total += term(i);
  return sum(total);
}

i64 row_count(const Shape& shape) { return product(shape, 0, shape.size() - 1); }

// Calls f(row index, scratch row, second scratch row) for the rows [begin, end), of n values each.
template <class F>
void for_some_rows(i64 begin, i64 end, i64 n, F&& f) {
  const i64 stride = round_up(n, 16) + 16;
  float* const memory = thread_memory(2 * stride);
  for (i64 row = begin; row < end; ++row) f(row, memory, memory + stride);
}

// The same for all rows, in parallel.
template <class F>
void for_rows(const Shape& shape, F&& f) {
  parallel_parts(row_count(shape), shape.back(),
                 [&](i64 begin, i64 end, i64) { for_some_rows(begin, end, shape.back(), f); });
}

// Softmax, with an optional second input that holds each row's valid length. The backward pass
// recomputes the probabilities in float32, because the rounded 16-bit output would bias the
// gradient.
class Softmax : public Layer {
 public:
  explicit Softmax(const Attrs&) {}
  Shape prepare(const std::vector<Shape>& in) override {
    require(!in[0].empty(), "the input has no axis");
    if (in.size() > 1) require_shape(in[1], {in[0].begin(), in[0].end() - 1}, "length");
    return in[0];
  }
  bool keeps_input(size_t i) const override { return i == 0; }

  void forward(const Tensors& in, const Tensor& out) override {
    const Destination to{out};
    const i64 n = out.shape.back();
    if (in.size() > 1) lengths_ = lengths_of(in[1], n);
    for_rows(out.shape, [&](i64 row, float* y, float*) {
      softmax(read_row(in[0], row, y), length(row, n), n);
      to.write(row * n, n, y);
    });
  }

  void backward(const Tensors& in, const Tensor&, const Tensor& gradient,
                Gradients& gradients) override {
    const Destination dx = gradients.destination(0, gradient);
    if (!dx) return;
    const i64 n = gradient.shape.back();
    for_rows(gradient.shape, [&](i64 row, float* y, float* dy) {
      softmax(read_row(in[0], row, y), length(row, n), n);
      softmax_backward(y, read_row(gradient, row, dy), length(row, n), n);
      dx.write(row * n, n, dy);
    });
  }

 private:
  i64 length(i64 row, i64 n) const { return lengths_.empty() ? n : lengths_[row]; }

  Shape lengths_;
};

class LayerNorm : public Layer {
 public:
  explicit LayerNorm(const Attrs& attrs) : eps_(attrs.number("eps")) {}

  Shape prepare(const std::vector<Shape>& in) override {
    require(!in[0].empty(), "the input has no axis");
    for (int i : {1, 2}) require_shape(in[i], {in[0].back()}, "a LayerNorm parameter");
    return in[0];
  }
  bool keeps_input(size_t i) const override { return i < 2; }
  bool is_cheap() const override { return true; }

  void forward(const Tensors& in, const Tensor& out) override {
    const Destination to{out};
    const i64 n = out.shape.back();
    const std::vector<float> gamma = padded(in[1]), beta = padded(in[2]);
    for_rows(out.shape, [&](i64 row, float* x, float*) {
      const float inverse = centre(in[0], row, x);
      for (i64 i = 0; i < n; i += kLanes)
        store(x + i, load(x + i) * inverse * load(&gamma[i]) + load(&beta[i]));
      to.write(row * n, n, x);
    });
  }

  void backward(const Tensors& in, const Tensor&, const Tensor& gradient,
                Gradients& gradients) override {
    const Destination dx = gradients.destination(0, gradient);
    const i64 n = gradient.shape.back(), stride = round_up(n, kLanes);
    const std::vector<float> gamma = padded(in[1]);
    // `sums` has the gradient of gamma, and then that of beta.
    const auto add_row = [&](i64 row, float* x, float* g, float* sums) {
      const float inverse = centre(in[0], row, x);
      read_row(gradient, row, g);
      Vec plain = {}, weighted = {};
      for (i64 i = 0; i < n; i += kLanes) {
        const Vec unit = load(x + i) * inverse, dy = load(g + i), scaled = dy * load(&gamma[i]);
        store(sums + i, load(sums + i) + dy * unit);
        store(sums + stride + i, load(sums + stride + i) + dy);
        store(g + i, scaled);
        plain += scaled, weighted += scaled * unit;
      }
      const float offset = sum(plain) / n, slope = sum(weighted) / n * inverse;
      for (i64 i = 0; i < n; i += kLanes)
        store(g + i, (load(g + i) - offset - load(x + i) * slope) * inverse);
      if (dx) dx.write(row * n, n, g);
    };
    const auto totals = parallel_sums(
        row_count(gradient.shape), n, 2 * stride, [&](i64 begin, i64 end, i64, float* sums) {
          for_some_rows(begin, end, n,
                        [&](i64 row, float* x, float* g) { add_row(row, x, g, sums); });
        });
    if (const Destination to = gradients.destination(1)) to.write(0, n, totals.get());
    if (const Destination to = gradients.destination(2)) to.write(0, n, totals.get() + stride);
  }

 private:
  static std::vector<float> padded(const Tensor& tensor) {
    std::vector<float> values = floats_of(tensor);
    values.resize(round_up(values.size(), kLanes));
    return values;
  }

  // Copies one row to x with its mean subtracted, and returns 1 / sqrt(variance + eps).
  float centre(const Tensor& tensor, i64 row, float* x) const {
    const i64 n = tensor.shape.back();
    read_row(tensor, row, x);
    const float mean = sum_over(n, [&](i64 i) { return load(x + i); }) / n;
    for_lanes(n, [&](i64 i, i64 m) { store(x + i, load(x + i) - mean, m); });
    return 1 / std::sqrt(sum_over(n, [&](i64 i) { return load(x + i) * load(x + i); }) / n + eps_);
  }

  float eps_;
};

const Register<Softmax> softmax("softmax", {.inputs = "data:any lengths:index?"});
const Register<LayerNorm> layer_norm("layer_norm", {.inputs = "data:any gamma:any beta:any",
                                                    .attrs = "eps",
                                                    .rereads = "gamma"});

}  // namespace
}  // namespace gmp

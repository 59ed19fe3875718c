// The matmul layers: FullyConnected (Gluon's Dense) and batch_dot.
#include "core/parameters.h"
#include "layers/common/channels.h"
#include "math/cost.h"

namespace gmp {
namespace {

class Dense : public Layer {
 public:
  explicit Dense(const Attrs& attrs) : attrs_(attrs), bounds_(attrs) {}

  Shape prepare(const std::vector<Shape>& in) override {
    Shape out = in[0];
    require(!out.empty(), "the input has no axis");
    const size_t leading = attrs_.flag("flatten") ? 1 : out.size() - 1;
    rows_ = product(out, 0, leading), inputs_ = product(out, leading),
    units_ = attrs_.number("units");
    require_shape(in[1], {units_, inputs_}, "for this input, the weight");
    require(in.size() == 2 || product(in[2]) == units_, "the bias does not have one value a unit");
    out.resize(leading);
    out.push_back(units_);
    return out;
  }
  bool keeps_input(size_t i) const override {
    return i == 1 || (i == 0 && attrs_.flag("trains_weight"));
  }
  bool keeps_output() const override { return bool(bounds_); }
  const char* kernel() const override { return kernel_; }
  const char* reason() const override {
    return is_direct_ ? "it has so few units that it rounds its float32 input while reading it"
                      : "";
  }

  void forward(const Tensors& in, const Tensor& out) override {
    dtype_ = attrs_.number("folded_input", in[0].dtype);
    is_direct_ = in[0].dtype != dtype_ && reads_float32_directly(units_, dtype_);
    const std::vector<float> bias =
        in.size() > 2 ? rounded_bias(in[2], out.dtype) : std::vector<float>();
    const Epilogue epilogue{bias.empty() ? nullptr : bias.data(), {}, bounds_};
    const ProductShape shape{1, rows_, units_, inputs_};
    const Tensor x = rounded_input(in[0]);
    if (!recording && !attrs_.flag("once") && in[1].version)
      if (const char* name = matmul_by_cached_weight(shape, x, in[1], out, epilogue))
        return void(kernel_ = name);
    weight_ = rounded_weight(in[1]);
    kernel_ = matmul(shape, {x}, {weight_, true}, out, epilogue);
    if (!recording || !weight_.owner) weight_ = {};
  }

  void backward(const Tensors& in, const Tensor& out, const Tensor& gradient,
                Gradients& gradients) override {
    const Tensor passed = bounds_ ? relu_backward(bounds_, out, gradient) : gradient;
    sum_rows(passed, gradients.destination(2));
    const Matrices dy{converted(passed, dtype_)};
    if (gradients.wanted(1))
      gradients.add_product(1, dy.tensor.view({rows_, units_}), rounded_input(in[0]));
    if (const Destination dx = gradients.destination(0)) {
      if (!weight_ || inputs_changed) weight_ = rounded_weight(in[1]);
      const bool casts = dx.tensor.dtype != dtype_ && !is_direct_;
      const Destination to = casts ? Destination{Tensor::empty(dx.tensor.shape, dtype_)}
                                   : Destination{dx.tensor.rounded_to(dtype_), dx.add};
      matmul({1, rows_, inputs_, units_}, dy, {weight_}, to.tensor, Epilogue::into(to));
      if (casts) copy(to.tensor, dx);
    }
    weight_ = {};
  }

 private:
  // The input is float32 if its cast was folded into this layer (core/fold.cc).
  Tensor rounded_input(const Tensor& x) const {
    return (is_direct_ ? x.rounded_to(dtype_) : converted(x, dtype_)).view({rows_, inputs_});
  }
  Tensor rounded_weight(const Tensor& weight) const {
    if (weight.dtype == dtype_ || attrs_.flag("once")) return converted(weight, dtype_);
    return cached_weight(weight, describe({dtype_}), [&] { return converted(weight, dtype_); });
  }

  const Attrs& attrs_;
  Bounds bounds_;
  i64 rows_ = 0, inputs_ = 0, units_ = 0;
  int dtype_ = kF32;
  bool is_direct_ = false;
  Tensor weight_;
  const char* kernel_ = "";
};

class BatchDot : public Layer {
 public:
  explicit BatchDot(const Attrs& attrs)
      : transpose_a_(attrs.flag("transpose_a")),
        transpose_b_(attrs.flag("transpose_b")),
        contracted_(attrs.number("contracted", -1)) {}

  Shape prepare(const std::vector<Shape>& in) override {
    const Shape &a = in[0], &b = in[1];
    if (contracted_ >= 0) return prepare_tensordot(a, b);
    require(a.size() >= 2 && a.size() == b.size(), "the operands' ranks differ");
    const size_t last = a.size() - 1;
    s_ = {product(a, 0, last - 1), a[last - !transpose_a_], b[last - transpose_b_],
          a[last - transpose_a_]};
    Shape out = a;
    out[last - transpose_b_] = s_.n, out[last - !transpose_b_] = s_.k;
    require_shape(b, out, "the second operand");
    out[last - 1] = s_.m, out[last] = s_.n;
    return out;
  }
  bool keeps_input(size_t) const override { return true; }
  const char* kernel() const override { return kernel_; }

  void forward(const Tensors& in, const Tensor& out) override {
    kernel_ = matmul(s_, {in[0], transpose_a_}, {in[1], transpose_b_}, out, {});
  }

  void backward(const Tensors& in, const Tensor&, const Tensor& gradient,
                Gradients& gradients) override {
    const Matrices a{in[0], transpose_a_}, b{in[1], transpose_b_},
        dc{converted(gradient, in[0].dtype)};
    write({s_.batch, s_.m, s_.k, s_.n}, dc, b.t(), transpose_a_, gradients.destination(0));
    write({s_.batch, s_.k, s_.n, s_.m}, a.t(), dc, transpose_b_, gradients.destination(1));
  }

 private:
  // With the attribute `contracted`, the layer is a tensordot. It sums over that many last axes of
  // `a` and first axes of `b`, or over those at the other end of an operand that is transposed.
  Shape prepare_tensordot(const Shape& a, const Shape& b) {
    const auto split = [&](const Shape& shape, bool sums_first) {
      require(i64(shape.size()) >= contracted_, "an operand has too few axes");
      const auto middle = sums_first ? shape.begin() + contracted_ : shape.end() - contracted_;
      const Shape head(shape.begin(), middle), tail(middle, shape.end());
      return sums_first ? std::pair(tail, head) : std::pair(head, tail);
    };
    auto [out, a_summed] = split(a, transpose_a_);
    const auto [columns, b_summed] = split(b, !transpose_b_);
    require_shape(b_summed, a_summed, "the summed part of the second operand");
    s_ = {1, product(out), product(columns), product(a_summed)};
    out.insert(out.end(), columns.begin(), columns.end());
    return out;
  }

  static void write(ProductShape s, const Matrices& a, const Matrices& b, bool transposed,
                    const Destination& to) {
    if (to && transposed) return write({s.batch, s.n, s.m, s.k}, b.t(), a.t(), false, to);
    if (to) matmul(s, a, b, to.tensor, Epilogue::into(to));
  }

  bool transpose_a_, transpose_b_;
  i64 contracted_;
  ProductShape s_{};
  const char* kernel_ = "";
};

const Register<Dense> dense(
    "dense", {.inputs = "data:own weight:rounded bias:rounded?",
              .results = "sums",
              .attrs = "units flatten trains_weight once? folded_input? relu? low? high?",
              .traits = "half",
              .rereads = "data weight"});
const Register<BatchDot> batch_dot("batch_dot", {.inputs = "a:own b:own",
                                                 .results = "sums",
                                                 .attrs = "transpose_a? transpose_b? contracted?",
                                                 .traits = "half",
                                                 .rereads = "a b"});

}  // namespace

}  // namespace gmp

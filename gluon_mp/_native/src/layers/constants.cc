// Layers that write a constant: everywhere, or where a mask says.
#include "core/layer.h"
#include "core/parallel.h"
#include "layers/indices.h"

namespace gmp {
namespace {

// Its input only lends the sizes that `shape` gives as 0.
class Constant : public Layer {
 public:
  explicit Constant(const Attrs& attrs) : attrs_(attrs) {}
  Shape prepare(const std::vector<Shape>& in) override {
    Shape out = attrs_.list("shape");
    for (size_t axis = 0; axis < out.size(); ++axis)
      if (!out[axis]) out[axis] = in[0].at(axis);
    return out;
  }
  bool has_gradient() const override { return false; }
  void forward(const Tensors&, const Tensor& out) override {
    const std::vector<float> values(kChunk, attrs_.number("value"));
    const Target to{out};
    parallel_chunks(out.size(), [&](i64 at, i64 n) { to.write(at, n, values.data()); });
  }
  void backward(const Tensors&, const Tensor&, const Tensor&, Gradients&) override {}

 private:
  const Attrs& attrs_;
};

// The first input, with `value` wherever the truth of the second is `where`.
class Fill : public Layer {
 public:
  explicit Fill(const Attrs& attrs) : value_(attrs.number("value")), where_(attrs.flag("where")) {}
  Shape prepare(const std::vector<Shape>& in) override {
    require_shape(in[1], in[0], "the condition");
    return in[0];
  }
  bool keeps_input(size_t i) const override { return i == 1; }
  void forward(const Tensors& in, const Tensor& out) override { fill(in[0], in[1], value_, {out}); }
  void backward(const Tensors& in, const Tensor&, const Tensor& gradient,
                Gradients& gradients) override {
    if (const Target dx = gradients.target(0, gradient)) fill(gradient, in[1], 0, dx);
  }

 private:
  void fill(const Tensor& from, const Tensor& mask, float value, const Target& to) const {
    parallel_chunks(from.size(), [&](i64 at, i64 n) {
      float x[kChunk], truth[kChunk];
      from.read(at, n, x), read_numbers(mask, at, n, truth);
      for_lanes(n, [&x, &truth, value, fills = Ints{} - where_](i64 i, i64 m) {
        store(x + i, (load(truth + i, m) != 0) == fills ? splat(value) : load(x + i, m), m);
      });
      to.write(at, n, x);
    });
  }

  float value_;
  bool where_;
};

const Register<Constant> constant("constant");
const Register<Fill> fill("fill");

}  // namespace
}  // namespace gmp

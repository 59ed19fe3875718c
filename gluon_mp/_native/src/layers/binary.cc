// Elementwise add, subtract and multiply of two tensors, with broadcasting, for any dtypes.
#include "core/parallel.h"
#include "layers/common/lanewise.h"

namespace gmp {
namespace {

class Binary : public Layer {
 public:
  explicit Binary(const Attrs& attrs)
      : multiplies_(attrs.flag("multiply")),
        broadcasts_(attrs.flag("broadcast")),
        sign_(attrs.flag("subtract") ? -1 : 1) {}

  Shape prepare(const std::vector<Shape>& in) override {
    if (!broadcasts_) require_shape(in[1], in[0], "the second operand");
    const size_t rank = std::max(in[0].size(), in[1].size());
    Shape out(rank);
    i64 strides[2] = {1, 1};
    for (size_t back = 0; back < rank; ++back) {
      const auto size_of = [&](const Shape& s) { return back < s.size() ? s.rbegin()[back] : 1; };
      const i64 a = size_of(in[0]), b = size_of(in[1]), size = out.rbegin()[back] = a == 1 ? b : a;
      if (b != 1 && b != size)
        throw std::invalid_argument("shapes " + describe(in[0]) + " and " + describe(in[1]) +
                                    " do not broadcast");
      if (size == 1) continue;
      const Axis axis{size, {a == 1 ? 0 : strides[0], b == 1 ? 0 : strides[1]}};
      if (!axes_.empty() && !axes_.back().stride[0] == !axis.stride[0] &&
          !axes_.back().stride[1] == !axis.stride[1])
        axes_.back().size *= size;
      else
        axes_.push_back(axis);
      strides[0] *= a, strides[1] *= b;
    }
    if (axes_.empty()) axes_.push_back({1, {1, 1}});
    size_ = product(out);
    return out;
  }
  bool keeps_input(size_t) const override { return multiplies_; }
  bool is_cheap() const override { return multiplies_; }

  void forward(const Tensors& in, const Tensor& out) override {
    const Destination to{out};
    for_runs([&](i64 at, i64 n, const i64* offsets) {
      const Operand a(*this, in, 0, offsets, n), b(*this, in, 1, offsets, n);
      if (multiplies_) return lanewise(n, a.at(), b.at(), to, at, times);
      lanewise(n, a.at(), b.at(), to, at,
               [sign = sign_](Vec x, Vec y, Bits) { return x + sign * y; });
    });
  }

  void backward(const Tensors& in, const Tensor&, const Tensor& gradient,
                Gradients& gradients) override {
    for (int side = 0; side < 2; ++side) {
      if (!gradients.wanted(side)) continue;
      const float sign = side ? sign_ : 1;
      const bool reduces = in[side].size() != size_;
      if (!multiplies_ && !reduces && sign > 0) {
        gradients.give(side, gradient);
        continue;
      }
      const Destination to = gradients.destination(side);
      if (reduces) {
        reduce(in, side, gradient, to);
        continue;
      }
      for_runs([&](i64 at, i64 n, const i64* offsets) {
        const At dy{gradient, at};
        if (!multiplies_) return lanewise(n, dy, dy, to, at, [](Vec g, Vec, Bits) { return -g; });
        lanewise(n, dy, Operand(*this, in, 1 - side, offsets, n).at(), to, at, times);
      });
    }
  }

 private:
  struct Axis {
    i64 size, stride[2];  // one stride per operand; zero means that it is broadcast
  };

  i64 run_length() const { return std::min(axes_[0].size, kChunk); }
  i64 run_count() const {
    return size_ ? size_ / axes_[0].size * ceil_div(axes_[0].size, kChunk) : 0;
  }

  // The output's innermost axis is split into chunks, called runs. Calls f(output offset, element
  // count, the two operands' offsets) for the runs [begin, end).
  template <class F>
  void for_some_runs(i64 begin, i64 end, F&& f) const {
    const i64 length = axes_[0].size, runs_in_row = ceil_div(length, kChunk);
    for (i64 run = begin; run < end; ++run) {
      const i64 row = run / runs_in_row, start = run % runs_in_row * kChunk;
      i64 offsets[2] = {start * axes_[0].stride[0], start * axes_[0].stride[1]}, rest = row;
      for (size_t a = 1; a < axes_.size(); rest /= axes_[a++].size)
        for (int side = 0; side < 2; ++side)
          offsets[side] += rest % axes_[a].size * axes_[a].stride[side];
      f(row * length + start, std::min(kChunk, length - start), offsets);
    }
  }
  // The same for all runs, in parallel.
  template <class F>
  void for_runs(F&& f) const {
    parallel_parts(run_count(), run_length(),
                   [&](i64 begin, i64 end, i64) { for_some_runs(begin, end, f); });
  }

  // One operand's values for a chunk of the output. If the operand is broadcast along the innermost
  // axis, its single value is repeated in a buffer.
  class Operand {
   public:
    Operand(const Binary& layer, const Tensors& in, int side, const i64* offsets, i64 n)
        : tensor_(in[side]), offset_(offsets[side]) {
      if (layer.axes_[0].stride[side]) return;
      const Vec value = splat(*tensor_.peek(offset_, 1, buffer_));
      for (i64 i = 0; i < n; i += kLanes) store(buffer_ + i, value);
      repeated_.data = reinterpret_cast<char*>(buffer_);
    }
    At at() const { return repeated_ ? At{repeated_, 0} : At{tensor_, offset_}; }
    void read(i64 n, float* to) const { at().tensor.read(at().offset, n, to); }

   private:
    const Tensor& tensor_;
    i64 offset_;
    Tensor repeated_;
    float buffer_[kChunk];
  };
  static constexpr auto times = [](Vec x, Vec y, Bits) { return x * y; };

  // Computes the gradient of a broadcast operand, by summing over the broadcast axes.
  void reduce(const Tensors& in, int side, const Tensor& gradient, const Destination& to) const {
    const auto add_run = [&](i64 at, i64 n, const i64* offsets, float* sums) {
      float first[kChunk], second[kChunk];
      const float *dy = gradient.peek(at, n, first), *other = nullptr;
      if (multiplies_) Operand(*this, in, 1 - side, offsets, n).read(n, second), other = second;
      float* own = sums + offsets[side];
      const auto term = [=, sign = splat(side ? sign_ : 1)](i64 i, i64 m) {
        return load(dy + i, m) * (other ? load(other + i, m) : sign);
      };
      if (axes_[0].stride[side])
        return for_lanes(n,
                         [=](i64 i, i64 m) { store(own + i, load(own + i, m) + term(i, m), m); });
      Vec total = {};
      for_lanes(n, [&](i64 i, i64 m) { total += term(i, m); });
      *own += sum(total);
    };
    const auto totals = parallel_sums(
        run_count(), run_length(), in[side].size(), [&](i64 begin, i64 end, i64, float* sums) {
          for_some_runs(begin, end,
                        [&](i64 at, i64 n, const i64* offsets) { add_run(at, n, offsets, sums); });
        });
    to.write(0, in[side].size(), totals.get());
  }

  bool multiplies_, broadcasts_;
  float sign_;
  // The output's axes, innermost first. Adjacent axes with the same broadcasting are merged.
  std::vector<Axis> axes_;
  i64 size_ = 0;
};

const Register<Binary> binary("binary", {.inputs = "a:any b:any",
                                         .attrs = "multiply? subtract? broadcast?",
                                         .rereads = "a b"});

}  // namespace
}  // namespace gmp

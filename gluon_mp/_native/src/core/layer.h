// The base classes of native layers, and what a running program passes to them.
#pragma once

#include <map>
#include <optional>

#include "core/tensor.h"
#include "pair.h"

namespace gmp {

// The attributes of one instruction of a program, as strings. A list is comma-separated. Reading an
// attribute throws if the layer's `Signature` does not declare it, or if it is absent and no
// default is given.
class Attrs {
 public:
  void set(const std::string& key, const std::string& value) { values_[key] = value; }
  // Checks the attributes against a list of names in the format of `Signature::attrs`. Throws if
  // one is unknown, or a required one is missing.
  void declare(const std::string& declaration);
  bool has(const std::string& key) const { return find(key); }
  const std::string& text(const std::string& key) const;
  double number(const std::string& key) const;
  double number(const std::string& key, double otherwise) const;
  bool flag(const std::string& key) const { return number(key, 0) != 0; }
  Shape list(const std::string& key) const;

 private:
  const std::string* find(const std::string& key) const;
  // An optional attribute that was left out has an entry without a value.
  std::map<std::string, std::optional<std::string>> values_;
};

// A ReLU, ReLU6 or clip that is fused into another layer, given as the range to which the output is
// clamped.
struct Bounds {
  float low = -INFINITY, high = INFINITY;
  // The smallest input at which the gradient is non-zero. For `clip` it is `low` itself, but ReLU's
  // gradient is zero at zero.
  float lowest_passed = low;

  Bounds() = default;
  explicit Bounds(const Attrs& attrs)
      : low(attrs.number("low", -INFINITY)), high(attrs.number("high", INFINITY)) {
    if (attrs.flag("relu")) low = 0, lowest_passed = 0x1p-126f;
  }
  explicit operator bool() const { return low > -INFINITY || high < INFINITY; }
  bool is_relu() const { return lowest_passed > low; }
  GMP_INLINE Vec apply(Vec v) const { return clamp(v, splat(low), splat(high)); }
  // The backward pass of the clamp: returns `gradient` where the input v was within the range, and
  // zero elsewhere.
  GMP_INLINE Vec pass(Vec v, Vec gradient) const {
    return Vec(Ints(gradient) & ~((v < lowest_passed) | (v > high)));
  }
  GMP_INLINE Pair apply(Pair v) const { return {apply(v.a), apply(v.b)}; }
  GMP_INLINE Pair pass(Pair v, Pair g) const { return {pass(v.a, g.a), pass(v.b, g.b)}; }
};

using Tensors = std::vector<Tensor>;

// The interface through which a layer's backward pass delivers the gradients of its inputs.
class Gradients {
 public:
  virtual bool wanted(size_t input) const = 0;
  // The tensor into which to write or add the gradient of an input; empty if that gradient is not
  // needed. If nothing else refers to `spare`, its memory may be reused for the result.
  virtual Destination destination(size_t input, const Tensor& spare = {}) = 0;
  // Delivers an already computed tensor as an input's gradient, without copying it if possible.
  virtual void give(size_t input, const Tensor& gradient) = 0;
  // Adds dy^T @ x to the gradient of the weight that is input number `input`. The matmul may be
  // deferred and batched with others.
  virtual void add_product(size_t input, const Tensor& dy, const Tensor& x) = 0;
};

// The base class of all native layers. One instance is created per instruction for each forward
// pass, so it may store small state for its backward pass. Layers with one output derive from
// `Layer` instead.
class Operation {
 public:
  virtual ~Operation() = default;

  // Validates the input shapes and returns the output shapes. It is called exactly once, before any
  // other method.
  virtual std::vector<Shape> prepare_results(const std::vector<Shape>& inputs) = 0;
  virtual void forward_results(const Tensors& in, const Tensors& out) = 0;
  // The backward pass. Inputs and outputs that the layer did not ask to keep have a shape and a
  // dtype but no data. The gradient of an unused output is empty.
  virtual void backward_results(const Tensors& in, const Tensors& out, const Tensors& gradient,
                                Gradients& gradients) = 0;

  // False for a layer whose outputs do not depend on its inputs' values, so that no gradient flows
  // through it.
  virtual bool has_gradient() const { return true; }
  virtual bool keeps_input(size_t) const { return false; }
  // Whether the backward pass reads the layer's (first) output.
  virtual bool keeps_output() const { return false; }
  // True if the output shares the first input's memory, as with a reshape.
  virtual bool is_view() const { return false; }
  // True if the layer is so cheap that its output should be recomputed in the backward pass rather
  // than kept in memory.
  virtual bool is_cheap() const { return false; }
  // These introduce two layers, before any pass, if one's first output is the other's first input.
  // A layer may then take over work from its neighbour. `is_only_reader` says that nothing else
  // sees that output.
  virtual void set_producer(Operation&, bool /*is_only_reader*/) {}
  virtual void add_reader(Operation&) {}
  // The name of the kernel that this layer ran, which `amp.explain` shows.
  virtual const char* kernel() const { return ""; }
  // Why the cost model chose that kernel rather than the usual one, or "" if it did not.
  virtual const char* reason() const { return ""; }

  bool recording = false;  // a backward pass may follow
  bool repeated = false;   // forward is being recomputed, on the same inputs as before
  bool retained = false;   // backward may run again (retain_graph), so keep the saved state
  // True if an input such as the weight was modified after the forward pass, so that any packed
  // copy of it is stale.
  bool inputs_changed = false;
  uint64_t seed = 0;
};

// The base class of native layers that have exactly one output, as most do.
class Layer : public Operation {
 public:
  virtual Shape prepare(const std::vector<Shape>& inputs) = 0;
  virtual void forward(const Tensors& in, const Tensor& out) = 0;
  virtual void backward(const Tensors& in, const Tensor& out, const Tensor& gradient,
                        Gradients& gradients) = 0;

  std::vector<Shape> prepare_results(const std::vector<Shape>& inputs) final {
    return {prepare(inputs)};
  }
  void forward_results(const Tensors& in, const Tensors& out) final { forward(in, out[0]); }
  void backward_results(const Tensors& in, const Tensors& out, const Tensors& gradient,
                        Gradients& gradients) final {
    backward(in, out[0], gradient[0], gradients);
  }
};

// A native layer's declaration of its inputs, outputs and attributes. The core checks each
// instruction against it, and exports it to the Python compiler (_native/signatures.py). Each field
// is a space-separated list of words.
struct Signature {
  // `name:port` for each input. A final `?` makes it optional, and `*` lets it come any number of
  // times. The port says which dtypes the input may have:
  //   any      any floating dtype, which is read exactly (or, as a result, rounded once)
  //   own      the one dtype that the layer computes in
  //   rounded  any floating dtype, which the layer rounds to its own as it reads
  //   index    any dtype at all, as of indices, lengths or a mask
  //   sums     for a result: the layer's own dtype, or float32 for the unrounded sums
  const char* inputs = "data:any";
  // The allowed dtypes of each output, in the words listed for `inputs`. Only the first output is
  // required.
  const char* results = "any";
  // The attributes' names. A final `?` makes one optional, and `stage#` means stage0, stage1, ...
  const char* attrs = "";
  // Properties that the compiler needs to know, from this list:
  //   half           its own dtype must have 16 bits
  //   channels_last  its first input and its result have the channels on their last axis
  //   exact          it copies values without changing them
  //   random         it needs a seed from MXNet's generator
  const char* traits = "";
  // The inputs that stock's operator reads again in its backward pass, so that it sees a write
  // between the passes. All other inputs keep the values that the forward pass saw.
  const char* rereads = "";
  // The inputs that the layer modifies when its `batch_statistics` attribute is set, such as
  // BatchNorm's running mean.
  const char* updates = "";
};

struct Registration {
  std::unique_ptr<Operation> (*make)(const Attrs&);
  Signature signature;
};
std::map<std::string, Registration>& registered_layers();

// A global of this type makes the class L available to programs under `name`:
//   const Register<Map<Leaky>> leaky("leaky_relu", {.attrs = "slope"});
template <class L>
struct Register {
  explicit Register(const char* name, Signature signature = {}) {
    const auto make = [](const Attrs& attrs) -> std::unique_ptr<Operation> {
      return std::make_unique<L>(attrs);
    };
    registered_layers()[name] = {make, signature};
  }
};

}  // namespace gmp

// Convolution and matmul through oneDNN: in bfloat16 if the CPU supports it, and otherwise on
// float32 copies of the operands.
#include <malloc.h>

#include <dnnl.hpp>

#include "core/lru.h"
#include "core/parallel.h"
#include "core/parameters.h"
#include "math/products.h"

namespace gmp {
namespace {

using Desc = dnnl::memory::desc;
using Tag = dnnl::memory::format_tag;

const dnnl::engine& engine() {
  static const auto* cpu = [] {
    // Disable oneDNN's own cache, which would keep alive the kernels that `cached_kernel` evicts.
    dnnl::set_primitive_cache_capacity(0);
    return new dnnl::engine(dnnl::engine::kind::cpu, 0);
  }();
  return *cpu;
}

dnnl::memory::data_type type_of(int dtype) {
  return dtype == kBF16 ? dnnl::memory::data_type::bf16 : dnnl::memory::data_type::f32;
}

dnnl::primitive_attr attributes(const dnnl::post_ops& after = {}) {
  dnnl::primitive_attr attr;
  attr.set_scratchpad_mode(dnnl::scratchpad_mode::user);
  attr.set_post_ops(after);
  return attr;
}

dnnl::post_ops adding(bool adds) {
  dnnl::post_ops after;
  if (adds) after.append_sum();
  return after;
}

constexpr int kAddend = DNNL_ARG_ATTR_MULTIPLE_POST_OP(0) | DNNL_ARG_SRC_1;

// A oneDNN memory descriptor, with a precomputed string for use as a cache key.
struct Layout {
  Desc desc;
  std::string key;

  explicit Layout(const Desc& d)
      : desc(d),
        key(describe(d.get_dims()) + describe(d.get_padded_dims()) + describe(d.get_strides()) +
            describe(d.get_inner_blks()) + describe(d.get_inner_idxs()) +
            std::to_string(int(d.get_data_type()))) {}
};

// A oneDNN primitive, together with the memory layouts that it expects for its arguments.
class Kernel {
 public:
  Kernel(const dnnl::primitive_desc_base& desc, const std::vector<int>& arguments)
      : name(desc.impl_info_str()), primitive_(desc.get()) {
    for (int argument : arguments)
      layouts_.emplace(argument, desc.query_md(dnnl::query::exec_arg_md, argument));
    scratch_ = desc.scratchpad_desc();
  }

  const Layout& layout(int argument) const { return layouts_.at(argument); }
  size_t scratch_bytes() const { return scratch_.get_size(); }

  void run(std::initializer_list<std::pair<int, const void*>> arguments,
           std::shared_ptr<char> scratch = {}) const {
    release_team();
    if (!scratch) scratch = allocate(scratch_bytes());
    std::unordered_map<int, dnnl::memory> bound{
        {DNNL_ARG_SCRATCHPAD, dnnl::memory(scratch_, engine(), scratch.get())}};
    for (auto [argument, data] : arguments)
      if (data)
        bound[argument] = dnnl::memory(layout(argument).desc, engine(), const_cast<void*>(data));
    dnnl::stream stream(engine());
    primitive_.execute(stream, bound);
    stream.wait();
  }

  const std::string name;

 private:
  dnnl::primitive primitive_;
  std::map<int, Layout> layouts_;
  Desc scratch_;
};

// The result of looking up a kernel. It is null if oneDNN does not implement the operation.
using Found = std::shared_ptr<const Kernel>;

bool is_usable(const Found& kernel, bool any_kernel) {
  return kernel && (any_kernel || kernel->name.rfind("ref", 0) != 0);
}

std::string bytes_of(const Shape& numbers) {
  return {reinterpret_cast<const char*>(numbers.data()), numbers.size() * sizeof(i64)};
}

// The cache sizes. Each JIT-compiled kernel takes a few hundred kilobytes, and a large model needs
// a few hundred kernels for one input shape.
constexpr size_t kMostKernels = 768, kMostVerdicts = 4096;

template <class Make>
Found cached_kernel(const std::string& key, const std::vector<int>& arguments, Make&& make) {
  static auto& kernels = *new Lru<Found>(kMostKernels);
  return kernels.get(key + bytes_of({thread_count()}), [&]() -> Found {
    // Evicted kernels fragment the heap, so periodically return the free pages to the operating
    // system.
    static size_t made = 0;
    if (++made % kMostKernels == 0) malloc_trim(0);
    release_team();  // inside an OpenMP region, oneDNN would plan for one thread
    try {
      return std::make_shared<Kernel>(make(), arguments);
    } catch (const dnnl::error& error) {
      if (error.status != dnnl_unimplemented) throw;
      return nullptr;
    }
  });
}

void reorder(const Layout& from, const void* source, const Layout& to, void* destination) {
  const Found kernel = cached_kernel(from.key + to.key, {DNNL_ARG_FROM, DNNL_ARG_TO}, [&] {
    return dnnl::reorder::primitive_desc(engine(), from.desc, engine(), to.desc, attributes());
  });
  require(bool(kernel), "oneDNN cannot reorder a weight");
  kernel->run({{DNNL_ARG_FROM, source}, {DNNL_ARG_TO, destination}});
}

Tensor reordered(const Layout& from, const Tensor& source, const Layout& to) {
  if (from.key == to.key) return source;
  const Tensor result =
      Tensor::empty({ceil_div(to.desc.get_size(), width(source.dtype))}, source.dtype);
  reorder(from, source.data, to, result.data);
  return result;
}

// Runs `compute`, which writes a result of `dtype`, and then applies the rest of the epilogue into
// `out`. It needs a temporary only if `out` has another dtype or is being accumulated into.
template <class Compute>
void produce(const Tensor& out, int dtype, const Epilogue& rest, Compute&& compute) {
  const bool direct = out.dtype == dtype && rest.addend.data != out.data;
  const Tensor sums = direct ? out : Tensor::empty(out.shape, dtype);
  compute(sums.data);
  rest.write_all(sums, out);
}

class OnednnConvolver : public Convolver {
 public:
  OnednnConvolver(const ConvShape& shape, int dtype, int arithmetic, ConvPurpose purpose)
      : s_(shape),
        dtype_(dtype),
        arithmetic_(arithmetic),
        data_sums_(purpose == ConvPurpose::kBiasedTranspose ? kF32 : arithmetic),
        forward_only_(purpose == ConvPurpose::kForwardOnly) {
    // Drop a depth axis of size 1, because oneDNN's 2-D kernels are faster than its 3-D ones.
    first_axis_ = s_.in[0] == 1 && s_.out[0] == 1 && s_.kernel[0] == 1 && s_.pad[0] == 0;
    if (first_axis_) s_.stride[0] = s_.dilation[0] = 1;
    plain_forward_ = forward_kernel(false, false);
  }

  bool usable(bool any_kernel) const {
    // oneDNN has bugs that depend on the CPU and the thread count, so self-test each new shape
    // once, and cache the outcome.
    static auto& verdicts = *new Lru<bool>(kMostVerdicts);
    return verdicts.get(key_of({forward_only_, data_sums_, any_kernel, thread_count()}), [&] {
      OnednnConvolver trial = *this;
      trial.forward_only_ = false;
      return is_usable(plain_forward_, any_kernel) && is_usable(data_kernel(), any_kernel) &&
             (forward_only_ || is_usable(weight_kernel(), any_kernel)) &&
             passes_agree(trial, s_, dtype_, !forward_only_);
    });
  }
  const char* name() const override { return arithmetic_ == kBF16 ? "onednn-bf16" : "onednn-fp32"; }

  // Inference caches the weight in oneDNN's blocked layout. Training keeps the plain layout,
  // because forward and backward each need a different blocked one.
  std::string layout() const override { return forward_only_ ? stored().key : "plain"; }
  Tensor pack(const Tensor& weight) const override {
    const Tensor cast = converted(weight, dtype_);
    return forward_only_ ? reordered(plain(arithmetic_), widened(cast), stored()) : cast;
  }

  void forward(const Tensor& x, const Tensor& packed, const Tensor& y,
               const Epilogue& epilogue) const override {
    const Found whole = whole_kernel(y, epilogue);
    const Found kernel = whole ? whole : forward_kernel(epilogue.bias, false);
    const Tensor in = widened(x),
                 w = reordered(stored(), widened(packed), kernel->layout(DNNL_ARG_WEIGHTS));
    const Epilogue rest = whole ? Epilogue{} : Epilogue{nullptr, epilogue.addend, epilogue.bounds};
    produce(y, arithmetic_, rest, [&](void* sums) {
      kernel->run({{DNNL_ARG_SRC, in.data},
                   {DNNL_ARG_WEIGHTS, w.data},
                   {DNNL_ARG_BIAS, epilogue.bias},
                   {kAddend, whole ? epilogue.addend.data : nullptr},
                   {DNNL_ARG_DST, sums}});
    });
  }

  void backward_data(const Tensor& dy, const Tensor& packed, const Tensor& dx,
                     const Epilogue& epilogue) const override {
    const Tensor in = widened(dy), weight = widened(packed);
    if (epilogue.addend.data == dx.data && dx.dtype == arithmetic_ && s_.is_pointwise() &&
        s_.groups == 1 && add_pointwise_gradient(in, weight, dx))
      return;
    const Found kernel = data_kernel();
    const Tensor w = reordered(stored(), weight, kernel->layout(DNNL_ARG_WEIGHTS));
    produce(dx, data_sums_, epilogue, [&](void* sums) {
      kernel->run(
          {{DNNL_ARG_DIFF_DST, in.data}, {DNNL_ARG_WEIGHTS, w.data}, {DNNL_ARG_DIFF_SRC, sums}});
    });
  }

  void backward_weight(const Tensor& x, const Tensor& dy, const Destination& dw) const override {
    const Found kernel = weight_kernel();
    const Layout& blocked = kernel->layout(DNNL_ARG_DIFF_WEIGHTS);
    const auto sums = allocate(blocked.desc.get_size());
    // Zero the scratchpad and allocate a little extra. oneDNN's weight-gradient kernels multiply
    // uninitialized scratch memory by zero, which gives NaN if it holds one, and read slightly past
    // its end.
    const Tensor scratch = Tensor::zeros({ceil_div(kernel->scratch_bytes(), 4) + kChunk});
    kernel->run({{DNNL_ARG_SRC, widened(x).data},
                 {DNNL_ARG_DIFF_DST, widened(dy).data},
                 {DNNL_ARG_DIFF_WEIGHTS, sums.get()}},
                scratch.owner);
    produce(dw.tensor, kF32, Epilogue::into(dw),
            [&](void* out) { reorder(blocked, sums.get(), plain(kF32), out); });
  }

 private:
  // Adds the input gradient of a 1x1 convolution to dx by running it as a forward convolution, the
  // only oneDNN primitive that can accumulate into its output. That saves a pass over memory where
  // a residual block's two gradients are summed. Returns false if oneDNN has no such kernel.
  bool add_pointwise_gradient(const Tensor& dy, const Tensor& weight, const Tensor& dx) const {
    OnednnConvolver reverse = *this;
    std::swap(reverse.s_.in_channels, reverse.s_.out_channels);
    const Found kernel = reverse.forward_kernel(false, true);
    if (!is_usable(kernel, !is_usable(plain_forward_, false))) return false;
    const Layout transposed(
        Desc(reverse.weight_dims(), type_of(arithmetic_), first_axis_ ? Tag::iohw : Tag::iodhw));
    const Tensor w = reordered(transposed, weight, kernel->layout(DNNL_ARG_WEIGHTS));
    kernel->run({{DNNL_ARG_SRC, dy.data}, {DNNL_ARG_WEIGHTS, w.data}, {DNNL_ARG_DST, dx.data}});
    return true;
  }

  Tensor widened(const Tensor& tensor) const { return converted(tensor, arithmetic_); }
  Shape spatial(const Triple& t, Shape front = {}, i64 shift = 0) const {
    for (int axis = first_axis_; axis < 3; ++axis) front.push_back(t[axis] + shift);
    return front;
  }
  Desc image(i64 channels, const Triple& size, int dtype) const {
    return {spatial(size, {s_.batch, channels}), type_of(dtype),
            first_axis_ ? Tag::nhwc : Tag::ndhwc};
  }
  Desc input(int dtype) const { return image(s_.in_channels, s_.in, dtype); }
  Desc output() const { return image(s_.out_channels, s_.out, arithmetic_); }
  Shape weight_dims() const {
    if (s_.groups == 1) return spatial(s_.kernel, {s_.out_channels, s_.in_channels});
    return spatial(s_.kernel, {s_.groups, s_.group_out(), s_.group_in()});
  }
  Desc any_weight(int dtype) const { return {weight_dims(), type_of(dtype), Tag::any}; }
  Layout plain(int dtype) const {
    const Shape dims = weight_dims();
    const Tag tag = dims.size() == 4 ? Tag::abcd : dims.size() == 5 ? Tag::abcde : Tag::abcdef;
    return Layout(Desc(dims, type_of(dtype), tag));
  }
  Layout stored() const {
    return forward_only_ ? plain_forward_->layout(DNNL_ARG_WEIGHTS) : plain(arithmetic_);
  }

  std::string key_of(Shape key) const {
    key.insert(key.end(), {arithmetic_, s_.batch, s_.in_channels, s_.out_channels, s_.groups});
    for (const Triple& t : {s_.in, s_.out, s_.kernel, s_.stride, s_.pad, s_.dilation})
      key.insert(key.end(), t.begin(), t.end());
    return bytes_of(key);
  }
  template <class Make>
  Found kernel(const Shape& variant, const std::vector<int>& arguments, Make&& make) const {
    return cached_kernel(key_of(variant), arguments, make);
  }
  dnnl::convolution_forward::primitive_desc forward_desc(bool bias,
                                                         const dnnl::post_ops& after) const {
    return {engine(),
            dnnl::prop_kind::forward_training,
            dnnl::algorithm::convolution_direct,
            input(arithmetic_),
            any_weight(arithmetic_),
            bias ? Desc({s_.out_channels}, type_of(kF32), Tag::a) : Desc(),
            output(),
            spatial(s_.stride),
            spatial(s_.dilation, {}, -1),
            spatial(s_.pad),
            spatial(s_.pad),
            attributes(after)};
  }
  template <class Pass>
  typename Pass::primitive_desc backward_desc(int input_dtype, int weight_dtype) const {
    return {engine(),
            dnnl::algorithm::convolution_direct,
            input(input_dtype),
            any_weight(weight_dtype),
            output(),
            spatial(s_.stride),
            spatial(s_.dilation, {}, -1),
            spatial(s_.pad),
            spatial(s_.pad),
            forward_desc(false, {}),
            attributes()};
  }
  Found forward_kernel(bool bias, bool adds) const {
    return kernel({0, bias, adds}, {DNNL_ARG_SRC, DNNL_ARG_WEIGHTS, DNNL_ARG_BIAS, DNNL_ARG_DST},
                  [&] { return forward_desc(bias, adding(adds)); });
  }
  // The forward kernel with the residual and the clamp fused in, or null if fusing them would
  // select a slower kernel. Used only in inference, because oneDNN's clamp replaces a NaN with a
  // number (as in stock MXNet), which would hide an overflow in training.
  Found whole_kernel(const Tensor& y, const Epilogue& e) const {
    if (!forward_only_ || y.dtype != arithmetic_ || !(e.addend || e.bounds)) return nullptr;
    const Shape key{1, e.bias != nullptr, bool(e.addend), read<int32_t>(&e.bounds.low),
                    read<int32_t>(&e.bounds.high)};
    std::vector<int> arguments{DNNL_ARG_SRC, DNNL_ARG_WEIGHTS, DNNL_ARG_BIAS, DNNL_ARG_DST};
    if (e.addend) arguments.push_back(kAddend);
    const Found whole = kernel(key, arguments, [&] {
      dnnl::post_ops after;
      if (e.addend) after.append_binary(dnnl::algorithm::binary_add, output());
      if (e.bounds)
        after.append_eltwise(dnnl::algorithm::eltwise_clip, e.bounds.low, e.bounds.high);
      return forward_desc(e.bias, after);
    });
    return whole && whole->name == plain_forward_->name ? whole : nullptr;
  }
  Found data_kernel() const {
    return kernel({2, data_sums_}, {DNNL_ARG_DIFF_DST, DNNL_ARG_WEIGHTS, DNNL_ARG_DIFF_SRC}, [&] {
      return backward_desc<dnnl::convolution_backward_data>(data_sums_, arithmetic_);
    });
  }
  Found weight_kernel() const {
    return kernel({3}, {DNNL_ARG_SRC, DNNL_ARG_DIFF_DST, DNNL_ARG_DIFF_WEIGHTS}, [&] {
      return backward_desc<dnnl::convolution_backward_weights>(arithmetic_, kF32);
    });
  }

  ConvShape s_;
  int dtype_, arithmetic_, first_axis_;
  // The output dtype of oneDNN's backward-data kernel. It is float32 if we must add a bias
  // afterwards, so that the result is rounded only once.
  int data_sums_;
  bool forward_only_;
  Found plain_forward_;
};

// Returns false for shapes that oneDNN 3.2 accepts but computes wrongly, or for which it writes out
// of bounds. tests/native/test_products.py has a case for each.
bool has_no_known_bug(const ConvShape& s, bool forward_only) {
  for (int axis = 0; axis < 3; ++axis) {
    const i64 kernel = s.kernel[axis], stride = s.stride[axis], dilation = s.dilation[axis];
    if (s.in[axis] < kernel || s.pad[axis] > (kernel - 1) * dilation) return false;
    if (stride > 1 && (dilation > 1 || (s.taps() > 1 && stride > kernel))) return false;
  }
  // oneDNN reads channels in pairs. With an odd count above 16, it pairs the last channel with
  // unrelated memory.
  const auto is_unpaired = [&](i64 channels) { return channels % 2 && channels > 16; };
  if (s.taps() > 1 && (is_unpaired(s.group_in()) || is_unpaired(s.group_out()))) return false;
  // For dilated kernels and strided 1x1 kernels, oneDNN's weight gradient is wrong unless the input
  // channels are a multiple of 16.
  const bool needs_whole_vectors = s.taps() > 1 ? volume(s.dilation) > 1 : volume(s.stride) > 1;
  return forward_only || !needs_whole_vectors || s.group_in() % 16 == 0;
}

bool has_isa(dnnl::cpu_isa isa) {
  return (unsigned(dnnl::get_effective_cpu_isa()) & unsigned(isa)) == unsigned(isa);
}

}  // namespace

bool onednn_accepts(const ConvShape& shape, ConvPurpose purpose) {
  return has_no_known_bug(shape, purpose == ConvPurpose::kForwardOnly);
}
bool onednn_has_bf16() { return has_isa(dnnl::cpu_isa::avx512_core_bf16); }
bool onednn_has_amx() { return has_isa(dnnl::cpu_isa::avx512_core_amx); }

std::unique_ptr<Convolver> onednn_convolver(const ConvShape& shape, int dtype, int arithmetic,
                                            ConvPurpose purpose, bool any_kernel) {
  if (!onednn_accepts(shape, purpose)) return nullptr;
  auto convolver = std::make_unique<OnednnConvolver>(shape, dtype, arithmetic, purpose);
  return convolver->usable(any_kernel) ? std::move(convolver) : nullptr;
}

bool onednn_matmul(ProductShape shape, const Matrices& a, const Matrices& b, const Tensor& c,
                   const Epilogue& epilogue, int arithmetic, bool any_kernel, bool caches_b) {
  // Run each matrix of the batch separately. For a transposed left operand with a long k, oneDNN
  // 3.2 splits k among threads and then mixes up the matrices of a batch.
  if (shape.batch > 1 && a.transposed && shape.k >= 2048) {
    const auto [batch, m, n, k] = shape;
    for (i64 i = 0; i < batch; ++i) {
      const auto part = [&](const Tensor& whole, i64 rows, i64 columns) {
        return whole ? whole.from(i * rows * columns).view({rows, columns}) : whole;
      };
      if (!onednn_matmul({1, m, n, k}, {part(a.tensor, m, k), true},
                         {part(b.tensor, k, n), b.transposed}, part(c, m, n),
                         {epilogue.bias, part(epilogue.addend, m, n), epilogue.bounds}, arithmetic,
                         any_kernel))
        return false;
    }
    return true;
  }
  const int result = c.dtype == arithmetic ? arithmetic : kF32;
  const bool adds = epilogue.addend.data == c.data && c.dtype == result;
  const auto layout = [&](i64 rows, i64 columns, bool transposed, int dtype) {
    if (shape.batch == 1)
      return Desc({rows, columns}, type_of(dtype), transposed ? Tag::ba : Tag::ab);
    return Desc({shape.batch, rows, columns}, type_of(dtype), transposed ? Tag::acb : Tag::abc);
  };
  const Shape key{shape.batch,  shape.m,    shape.n, shape.k, a.transposed,
                  b.transposed, arithmetic, result,  adds,    epilogue.bias != nullptr,
                  caches_b};
  const Desc plain = layout(shape.k, shape.n, b.transposed, arithmetic);
  const Found kernel = cached_kernel(
      bytes_of(key), {DNNL_ARG_SRC, DNNL_ARG_WEIGHTS, DNNL_ARG_BIAS, DNNL_ARG_DST}, [&] {
        return dnnl::matmul::primitive_desc(
            engine(), layout(shape.m, shape.k, a.transposed, arithmetic),
            caches_b ? Desc(plain.get_dims(), type_of(arithmetic), Tag::any) : plain,
            epilogue.bias ? layout(1, shape.n, false, kF32) : Desc(),
            layout(shape.m, shape.n, false, result), attributes(adding(adds)));
      });
  if (!is_usable(kernel, any_kernel)) return false;
  const Layout& blocked = kernel->layout(DNNL_ARG_WEIGHTS);
  const auto pack = [&] {
    return reordered(Layout(plain), converted(b.tensor, arithmetic), blocked);
  };
  // A weight that already has the kernel's dtype and layout is MXNet's own array, and is not
  // cached.
  const bool is_ready = b.tensor.dtype == arithmetic && blocked.desc == plain;
  const Tensor right = caches_b && !is_ready ? cached_weight(b.tensor, blocked.key, pack)
                                             : converted(b.tensor, arithmetic);
  produce(c, result, {nullptr, adds ? Tensor{} : epilogue.addend, epilogue.bounds},
          [&](void* sums) {
            kernel->run({{DNNL_ARG_SRC, converted(a.tensor, arithmetic).data},
                         {DNNL_ARG_WEIGHTS, right.data},
                         {DNNL_ARG_BIAS, epilogue.bias},
                         {DNNL_ARG_DST, sums}});
          });
  return true;
}

}  // namespace gmp

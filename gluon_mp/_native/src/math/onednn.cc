// Convolutions and matrix products on oneDNN: in bfloat16 where the CPU has it, and otherwise in
// fp32 on widened copies.
#include <dnnl.hpp>

#include "core/lru.h"
#include "core/parallel.h"
#include "math/products.h"

namespace gmp {
namespace {

using Desc = dnnl::memory::desc;
using Tag = dnnl::memory::format_tag;

const dnnl::engine& engine() {
  static const auto& cpu = *new dnnl::engine(dnnl::engine::kind::cpu, 0);
  return cpu;
}

dnnl::memory::data_type type_of(int dtype) {
  return dtype == kBF16 ? dnnl::memory::data_type::bf16 : dnnl::memory::data_type::f32;
}

dnnl::primitive_attr attributes(bool adds = false) {
  dnnl::primitive_attr attr;
  attr.set_scratchpad_mode(dnnl::scratchpad_mode::user);
  if (adds) {
    dnnl::post_ops sum;
    sum.append_sum();
    attr.set_post_ops(sum);
  }
  return attr;
}

// A primitive with the layouts of its arguments. It is empty where oneDNN has no kernel.
class Kernel {
 public:
  Kernel() = default;
  explicit Kernel(const dnnl::primitive_desc_base& desc) : desc_(desc), primitive_(desc.get()) {}

  bool usable(bool any_kernel) const {
    return primitive_ && (any_kernel || std::strncmp(desc_.impl_info_str(), "ref", 3) != 0);
  }
  Desc layout(int argument) const { return desc_.query_md(dnnl::query::exec_arg_md, argument); }

  size_t scratch_bytes() const { return layout(DNNL_ARG_SCRATCHPAD).get_size(); }

  void run(std::initializer_list<std::pair<int, const void*>> arguments,
           std::shared_ptr<char> scratch = {}) const {
    if (!scratch) scratch = allocate(scratch_bytes());
    std::unordered_map<int, dnnl::memory> bound;
    const auto bind = [&](int argument, const void* data) {
      if (data) bound[argument] = dnnl::memory(layout(argument), engine(), const_cast<void*>(data));
    };
    for (auto [argument, data] : arguments) bind(argument, data);
    bind(DNNL_ARG_SCRATCHPAD, scratch.get());
    dnnl::stream stream(engine());
    primitive_.execute(stream, bound);
    stream.wait();
  }

 private:
  dnnl::primitive_desc_base desc_;
  dnnl::primitive primitive_;
};

std::string bytes_of(const Shape& numbers) {
  return {reinterpret_cast<const char*>(numbers.data()), numbers.size() * sizeof(i64)};
}

template <class Make>
Kernel cached_kernel(const std::string& key, Make&& make) {
  static auto& kernels = *new Lru<Kernel>(2048);
  return kernels.get(key + bytes_of({thread_count()}), [&] {
    try {
      return Kernel(make());
    } catch (const dnnl::error& error) {
      if (error.status != dnnl_unimplemented) throw;
      return Kernel();
    }
  });
}

std::string key_of(const Desc& desc) {
  return describe(desc.get_dims()) + describe(desc.get_padded_dims()) +
         describe(desc.get_strides()) + describe(desc.get_inner_blks()) +
         describe(desc.get_inner_idxs()) + std::to_string(int(desc.get_data_type()));
}

void reorder(const Desc& from, const void* source, const Desc& to, void* destination) {
  cached_kernel(key_of(from) + key_of(to), [&] {
    return dnnl::reorder::primitive_desc(engine(), from, engine(), to, attributes());
  }).run({{DNNL_ARG_FROM, source}, {DNNL_ARG_TO, destination}});
}

Tensor reordered(const Desc& from, const Tensor& source, const Desc& to) {
  if (from == to) return source;
  const Tensor result = Tensor::empty({ceil_div(to.get_size(), width(source.dtype))}, source.dtype);
  reorder(from, source.data, to, result.data);
  return result;
}

// Lets `compute` write `out` itself where nothing is lost by that, then finishes the epilogue.
template <class Compute>
void produce(const Tensor& out, int dtype, const Epilogue& rest, Compute&& compute) {
  const bool direct = out.dtype == dtype && rest.addend.data != out.data;
  const Tensor sums = direct ? out : Tensor::empty(out.shape, dtype);
  compute(sums.data);
  rest.write_all(sums, out);
}

class OnednnConvolver : public Convolver {
 public:
  OnednnConvolver(const ConvShape& shape, int dtype, int arithmetic, bool forward_only)
      : s_(shape), dtype_(dtype), arithmetic_(arithmetic), forward_only_(forward_only) {
    // oneDNN's fastest kernels are two-dimensional.
    first_axis_ = s_.in[0] == 1 && s_.out[0] == 1 && s_.kernel[0] == 1 && s_.pad[0] == 0;
    if (first_axis_) s_.stride[0] = s_.dilation[0] = 1;
  }

  bool usable(bool any_kernel) const {
    return forward_kernel(false, false).usable(any_kernel) &&
           (forward_only_ ||
            (data_kernel().usable(any_kernel) && weight_kernel().usable(any_kernel)));
  }
  const char* name() const override { return arithmetic_ == kBF16 ? "onednn-bf16" : "onednn-fp32"; }

  // Each pass wants its own layout, so in training the cast weight stays plain.
  std::string layout() const override { return forward_only_ ? key_of(stored()) : "plain"; }
  Tensor pack(const Tensor& weight) const override {
    const Tensor cast = converted(weight, dtype_);
    return forward_only_ ? reordered(plain(arithmetic_), widened(cast), stored()) : cast;
  }

  void forward(const Tensor& x, const Tensor& packed, const Tensor& y,
               const Epilogue& epilogue) const override {
    const Kernel kernel = forward_kernel(epilogue.bias, false);
    const Tensor in = widened(x),
                 w = reordered(stored(), widened(packed), kernel.layout(DNNL_ARG_WEIGHTS));
    produce(y, arithmetic_, {nullptr, epilogue.addend, epilogue.bounds}, [&](void* sums) {
      kernel.run({{DNNL_ARG_SRC, in.data},
                  {DNNL_ARG_WEIGHTS, w.data},
                  {DNNL_ARG_BIAS, epilogue.bias},
                  {DNNL_ARG_DST, sums}});
    });
  }

  void backward_data(const Tensor& dy, const Tensor& packed, const Tensor& dx,
                     const Epilogue& epilogue) const override {
    const Tensor in = widened(dy), weight = widened(packed);
    if (epilogue.addend.data == dx.data && dx.dtype == arithmetic_ && s_.is_pointwise() &&
        s_.groups == 1 && add_pointwise_gradient(in, weight, dx))
      return;
    const Kernel kernel = data_kernel();
    const Tensor w = reordered(stored(), weight, kernel.layout(DNNL_ARG_WEIGHTS));
    produce(dx, arithmetic_, epilogue, [&](void* sums) {
      kernel.run(
          {{DNNL_ARG_DIFF_DST, in.data}, {DNNL_ARG_WEIGHTS, w.data}, {DNNL_ARG_DIFF_SRC, sums}});
    });
  }

  void backward_weight(const Tensor& x, const Tensor& dy, const Target& dw) const override {
    const Kernel kernel = weight_kernel();
    const Desc blocked = kernel.layout(DNNL_ARG_DIFF_WEIGHTS);
    const auto sums = allocate(blocked.get_size());
    // These kernels multiply unwritten scratch memory, and a little past its end, by zero.
    const Tensor scratch = Tensor::zeros({ceil_div(kernel.scratch_bytes(), 4) + kChunk});
    kernel.run({{DNNL_ARG_SRC, widened(x).data},
                {DNNL_ARG_DIFF_DST, widened(dy).data},
                {DNNL_ARG_DIFF_WEIGHTS, sums.get()}},
               scratch.owner);
    produce(dw.tensor, kF32, Epilogue::into(dw),
            [&](void* out) { reorder(blocked, sums.get(), plain(kF32), out); });
  }

 private:
  // Only the forward primitive can add to its output, and a pointwise backward pass is one. This
  // is how a residual block's two gradients meet without a further pass over memory.
  bool add_pointwise_gradient(const Tensor& dy, const Tensor& weight, const Tensor& dx) const {
    OnednnConvolver reverse = *this;
    std::swap(reverse.s_.in_channels, reverse.s_.out_channels);
    const Kernel kernel = reverse.forward_kernel(false, true);
    if (!kernel.usable(!forward_kernel(false, false).usable(false))) return false;
    const Desc turned(reverse.weight_dims(), type_of(arithmetic_),
                      first_axis_ ? Tag::iohw : Tag::iodhw);
    const Tensor w = reordered(turned, weight, kernel.layout(DNNL_ARG_WEIGHTS));
    kernel.run({{DNNL_ARG_SRC, dy.data}, {DNNL_ARG_WEIGHTS, w.data}, {DNNL_ARG_DST, dx.data}});
    return true;
  }

  Tensor widened(const Tensor& tensor) const { return converted(tensor, arithmetic_); }
  Shape spatial(const Triple& t, Shape front = {}, i64 shift = 0) const {
    for (int axis = first_axis_; axis < 3; ++axis) front.push_back(t[axis] + shift);
    return front;
  }
  Desc image(i64 channels, const Triple& size) const {
    return {spatial(size, {s_.batch, channels}), type_of(arithmetic_),
            first_axis_ ? Tag::nhwc : Tag::ndhwc};
  }
  Desc input() const { return image(s_.in_channels, s_.in); }
  Desc output() const { return image(s_.out_channels, s_.out); }
  Shape weight_dims() const {
    if (s_.groups == 1) return spatial(s_.kernel, {s_.out_channels, s_.in_channels});
    return spatial(s_.kernel, {s_.groups, s_.group_out(), s_.group_in()});
  }
  Desc any_weight(int dtype) const { return {weight_dims(), type_of(dtype), Tag::any}; }
  Desc plain(int dtype) const {
    const Shape dims = weight_dims();
    return {dims, type_of(dtype),
            dims.size() == 4   ? Tag::abcd
            : dims.size() == 5 ? Tag::abcde
                               : Tag::abcdef};
  }
  Desc stored() const {
    return forward_only_ ? forward_kernel(false, false).layout(DNNL_ARG_WEIGHTS)
                         : plain(arithmetic_);
  }

  template <class Make>
  Kernel kernel(i64 variant, Make&& make) const {
    Shape key{variant, arithmetic_, s_.batch, s_.in_channels, s_.out_channels, s_.groups};
    for (const Triple& t : {s_.in, s_.out, s_.kernel, s_.stride, s_.pad, s_.dilation})
      key.insert(key.end(), t.begin(), t.end());
    return cached_kernel(bytes_of(key), make);
  }
  dnnl::convolution_forward::primitive_desc forward_desc(bool bias, bool adds) const {
    return {engine(),
            dnnl::prop_kind::forward_training,
            dnnl::algorithm::convolution_direct,
            input(),
            any_weight(arithmetic_),
            bias ? Desc({s_.out_channels}, type_of(kF32), Tag::a) : Desc(),
            output(),
            spatial(s_.stride),
            spatial(s_.dilation, {}, -1),
            spatial(s_.pad),
            spatial(s_.pad),
            attributes(adds)};
  }
  template <class Pass>
  typename Pass::primitive_desc backward_desc(int weight_dtype) const {
    return {engine(),
            dnnl::algorithm::convolution_direct,
            input(),
            any_weight(weight_dtype),
            output(),
            spatial(s_.stride),
            spatial(s_.dilation, {}, -1),
            spatial(s_.pad),
            spatial(s_.pad),
            forward_desc(false, false),
            attributes()};
  }
  Kernel forward_kernel(bool bias, bool adds) const {
    return kernel(bias + 2 * adds, [&] { return forward_desc(bias, adds); });
  }
  Kernel data_kernel() const {
    return kernel(4, [&] { return backward_desc<dnnl::convolution_backward_data>(arithmetic_); });
  }
  Kernel weight_kernel() const {
    return kernel(5, [&] { return backward_desc<dnnl::convolution_backward_weights>(kF32); });
  }

  ConvShape s_;
  int dtype_, arithmetic_, first_axis_;
  bool forward_only_;
};

// oneDNN 3.2 accepts the convolutions that this refuses, and then gives wrong sums or writes
// outside its buffers. Each is a case in tests/native/test_products.py.
bool is_sound(const ConvShape& s, bool forward_only) {
  for (int axis = 0; axis < 3; ++axis)
    if (s.in[axis] < s.kernel[axis] || (s.stride[axis] > 1 && s.dilation[axis] > 1) ||
        s.pad[axis] > (s.kernel[axis] - 1) * s.dilation[axis])
      return false;
  // Channels are read in pairs, and a long sum pairs the last of an odd number with stray memory.
  const auto is_unpaired = [&](i64 channels) { return channels % 2 && channels > 16; };
  if (s.taps() > 1 && (is_unpaired(s.group_in()) || is_unpaired(s.group_out()))) return false;
  // These weight gradients mishandle input channels that do not fill their last vector.
  const bool needs_whole_vectors = s.taps() > 1 ? volume(s.dilation) > 1 : volume(s.stride) > 1;
  return forward_only || !needs_whole_vectors || s.group_in() % 16 == 0;
}

bool has_isa(dnnl::cpu_isa isa) {
  return (unsigned(dnnl::get_effective_cpu_isa()) & unsigned(isa)) == unsigned(isa);
}

}  // namespace

bool onednn_has_avx512() { return has_isa(dnnl::cpu_isa::avx512_core); }
bool onednn_has_bf16() { return has_isa(dnnl::cpu_isa::avx512_core_bf16); }

std::unique_ptr<Convolver> onednn_convolver(const ConvShape& shape, int dtype, int arithmetic,
                                            bool forward_only, bool any_kernel) {
  if (!is_sound(shape, forward_only)) return nullptr;
  auto convolver = std::make_unique<OnednnConvolver>(shape, dtype, arithmetic, forward_only);
  return convolver->usable(any_kernel) ? std::move(convolver) : nullptr;
}

bool onednn_matmul(ProductShape shape, const Matrices& a, const Matrices& b, const Tensor& c,
                   const Epilogue& epilogue, int arithmetic, bool any_kernel) {
  // oneDNN 3.2 splits such long sums among its threads, and then mixes up a batch's matrices.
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
                  b.transposed, arithmetic, result,  adds,    epilogue.bias != nullptr};
  const Kernel kernel = cached_kernel(bytes_of(key), [&] {
    return dnnl::matmul::primitive_desc(engine(),
                                        layout(shape.m, shape.k, a.transposed, arithmetic),
                                        layout(shape.k, shape.n, b.transposed, arithmetic),
                                        epilogue.bias ? layout(1, shape.n, false, kF32) : Desc(),
                                        layout(shape.m, shape.n, false, result), attributes(adds));
  });
  if (!kernel.usable(any_kernel)) return false;
  produce(c, result, {nullptr, adds ? Tensor{} : epilogue.addend, epilogue.bounds},
          [&](void* sums) {
            kernel.run({{DNNL_ARG_SRC, converted(a.tensor, arithmetic).data},
                        {DNNL_ARG_WEIGHTS, converted(b.tensor, arithmetic).data},
                        {DNNL_ARG_BIAS, epilogue.bias},
                        {DNNL_ARG_DST, sums}});
          });
  return true;
}

}  // namespace gmp

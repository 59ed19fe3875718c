// The interface to convolutions and matmuls. products.cc chooses which kernel computes each one.
#pragma once

#include <array>

#include "math/epilogue.h"

namespace gmp {

using Triple = std::array<i64, 3>;
inline i64 volume(const Triple& t) { return t[0] * t[1] * t[2]; }

// A convolution over three spatial axes; one over fewer has leading axes of size 1.
// Activations are channels-last unless the convolver says otherwise, and weights are in Gluon's
// layout, [out][in / groups][kernel].
struct ConvShape {
  i64 batch, in_channels, out_channels, groups;
  Triple in, out, kernel, stride, pad, dilation;

  i64 taps() const { return volume(kernel); }
  i64 group_in() const { return in_channels / groups; }
  i64 group_out() const { return out_channels / groups; }
  bool is_depthwise() const { return groups > 1 && group_in() == 1 && group_out() == 1; }
  bool is_pointwise() const { return taps() == 1 && volume(stride) == 1 && pad == Triple{}; }
};

class Convolver {
 public:
  virtual ~Convolver() = default;
  virtual const char* name() const = 0;
  // Whether x, y and their gradients are channels-first. If so, they may also be float32 tensors
  // with a 16-bit `precision`.
  virtual bool is_channels_first() const { return false; }

  // Asks `forward` and `backward_weight` to apply `map` to x as they read it. Returns false if this
  // kernel cannot.
  virtual bool map_input(const ChannelMap&) { return false; }

  // `pack` rounds the weight to 16 bits and reorders it for the forward and backward passes below.
  // `layout` names that order, and is the key under which packed weights are cached.
  virtual Tensor pack(const Tensor& weight) const = 0;
  virtual std::string layout() const = 0;

  virtual void forward(const Tensor& x, const Tensor& packed, const Tensor& y,
                       const Epilogue& epilogue) const = 0;
  virtual void backward_data(const Tensor& dy, const Tensor& packed, const Tensor& dx,
                             const Epilogue& epilogue) const = 0;
  virtual void backward_weight(const Tensor& x, const Tensor& dy, const Destination& dw) const = 0;
};

// What the caller needs from a Convolver, which limits the choice of kernel.
//
// - kAllPasses, kForwardOnly: training, or inference.
// - kBiasedTranspose: a transposed convolution with a bias, which `backward_data` must add.
// - kWideResult: a float32 output, which oneDNN's bfloat16 kernels would round to 16 bits.
// - kExactResult: a float32 output that must be summed directly, without Winograd's error.
enum class ConvPurpose { kAllPasses, kForwardOnly, kBiasedTranspose, kWideResult, kExactResult };

enum class ConvPass { kForward, kInputGradient, kWeightGradient };

// The families of kernels among which the cost model (cost.h) chooses for each pass.
// kChannelsLast is im2col, Winograd, depthwise or oneDNN's bfloat16, whichever suits the CPU.
enum class ConvKernel { kChannelsLast, kPlanar, kOnednnFloat32, kFlattened };
std::unique_ptr<Convolver> make_convolver(ConvKernel kernel, const ConvShape& shape, int dtype,
                                          ConvPurpose purpose);

// The value of GLUON_MP_ENGINE if it names an engine, and otherwise an empty string.
std::string forced_engine();

// Self-test: runs a convolver's forward and backward passes on synthetic data, and returns whether
// they are exactly consistent with each other. See conv/agreement.cc.
bool passes_agree(const Convolver& convolver, const ConvShape& shape, int dtype, bool with_weight);

// A batch of row-major matrices, with a flag that tells matmul to use their transposes.
struct Matrices {
  Tensor tensor;
  bool transposed = false;

  Matrices t() const { return {tensor, !transposed}; }
};
struct ProductShape {
  i64 batch, m, n, k;
};
// Batched matmul, c = epilogue(a @ b), accumulated in float32. Returns the name of the kernel that
// ran.
const char* matmul(ProductShape shape, const Matrices& a, const Matrices& b, const Tensor& c,
                   const Epilogue& epilogue);

// For inference: computes epilogue(a @ weight^T) with the weight cached in oneDNN's blocked
// bfloat16 layout, which saves AMX a repacking at each call. `weight` is the parameter itself, of
// any dtype. Returns null, and does nothing, unless `matmul` would use oneDNN's bfloat16 kernel.
const char* matmul_by_cached_weight(ProductShape shape, const Tensor& a, const Tensor& weight,
                                    const Tensor& c, const Epilogue& epilogue);

// The dtype in which our own (not oneDNN's) kernels multiply operands of `dtype` on this CPU:
// bfloat16 or float32.
int own_arithmetic(int dtype);

// The implementations among which `make_convolver` and `matmul` choose. `arithmetic` is the dtype
// in which they multiply: bfloat16 or float32.
std::unique_ptr<Convolver> im2col_convolver(const ConvShape& shape, int dtype, int arithmetic,
                                            ConvPurpose purpose);
std::unique_ptr<Convolver> planar_convolver(const ConvShape& shape, int dtype);
std::unique_ptr<Convolver> flattened_convolver(const ConvShape& shape, int dtype);
// `with_merged_groups` returns the shape in which narrow groups are merged into wider ones.
// `merging_convolver` adapts a convolver for that shape to the original one.
ConvShape with_merged_groups(ConvShape shape, ConvPurpose purpose);
std::unique_ptr<Convolver> merging_convolver(const ConvShape& shape, const ConvShape& merged,
                                             std::unique_ptr<Convolver> inner);
// Computes a @ b^T as separate dot products, in float32. It suits a few rows or a few columns.
void dots(ProductShape shape, const Tensor& a, const Tensor& b, const Tensor& c,
          const Epilogue& epilogue);
// The oneDNN implementations. They return null or false if oneDNN has no kernel for the shape, or
// has only its slow reference kernel and `any_kernel` is false.
std::unique_ptr<Convolver> onednn_convolver(const ConvShape& shape, int dtype, int arithmetic,
                                            ConvPurpose purpose, bool any_kernel);
bool onednn_matmul(ProductShape shape, const Matrices& a, const Matrices& b, const Tensor& c,
                   const Epilogue& epilogue, int arithmetic, bool any_kernel,
                   bool caches_b = false);
// False for the shapes that oneDNN is known to compute wrongly.
bool onednn_accepts(const ConvShape& shape, ConvPurpose purpose);
bool onednn_has_bf16();
bool onednn_has_amx();

}  // namespace gmp

#include "math/products.h"

#include "core/parallel.h"
#include "math/conv/windows.h"
#include "math/cost.h"
#include "math/gemm/gemm.h"

namespace gmp {
namespace {

struct Choice {
  bool is_onednn;
  int arithmetic;
  bool forced = false;

  // The multiply dtype for our own kernels, which are also the fallback when oneDNN rejects a
  // shape.
  int own_arithmetic() const { return kHasPairs ? arithmetic : kF32; }
};

// True if our im2col kernel would copy each pixel once per kernel tap with no gain from Winograd or
// from skipping padding. oneDNN reads the image in place, and is then faster. The exception is
// inference with many output channels, which amortize the copies. With a single input channel,
// oneDNN unfolds the image too, and more slowly.
bool im2col_gains_nothing(const ConvShape& s, ConvPurpose purpose) {
  if (purpose == ConvPurpose::kForwardOnly && s.group_out() >= kTileColumns) return false;
  if (s.group_in() == 1) return false;
  return s.taps() > 1 && !winograd_is_faster(s, kBF16) && Windows::forward(s).coverage() == 1;
}

Choice choose(int dtype, bool suits_onednn = false) {
  const std::string forced = forced_engine();
  if (forced == "widening" || forced == "planar") return {false, kF32};
  if (forced == "onednn-fp32") return {true, kF32, true};
  if (dtype == kBF16 && forced == "onednn-bf16") return {true, kBF16, true};
  if (dtype == kBF16 && forced == "paired" && kHasPairs) return {false, kBF16};
  if (dtype == kBF16 && onednn_has_bf16()) {
    if (!kHasPairs) return {true, kBF16};
    return {onednn_has_amx() || suits_onednn, kBF16};
  }
  // The sse2 build uses oneDNN's float32 kernels, because most CPUs that need that build have AVX,
  // which oneDNN uses and our kernels there do not.
  return {!kHasFma, kF32};
}

Operand operand(const Matrices& matrices, i64 rows, i64 columns) {
  const Operand stored =
      strided(matrices.tensor, {rows * columns, matrices.transposed ? rows : columns});
  return matrices.transposed ? stored.t() : stored;
}

std::unique_ptr<Convolver> channels_last_convolver(const ConvShape& shape, int dtype,
                                                   ConvPurpose purpose) {
  const Choice choice = choose(dtype, im2col_gains_nothing(shape, purpose));
  const bool is_wide = purpose == ConvPurpose::kWideResult || purpose == ConvPurpose::kExactResult;
  // Depthwise convolutions never go to oneDNN: memory bandwidth limits them, so its bfloat16
  // arithmetic would not make them faster.
  if (choice.is_onednn && !shape.is_depthwise() && shape.batch > 0 &&
      (!is_wide || choice.arithmetic == kF32))
    if (auto found = onednn_convolver(shape, dtype, choice.arithmetic, purpose, choice.forced))
      return found;
  return im2col_convolver(shape, dtype, choice.own_arithmetic(), purpose);
}

}  // namespace

std::string forced_engine() {
  const char* setting = std::getenv("GLUON_MP_ENGINE");
  for (const char* name : {"widening", "planar", "paired", "onednn-fp32", "onednn-bf16"})
    if (setting && !std::strcmp(setting, name)) return name;
  return "";
}

std::unique_ptr<Convolver> make_convolver(ConvKernel kernel, const ConvShape& shape, int dtype,
                                          ConvPurpose purpose) {
  if (kernel == ConvKernel::kPlanar) return planar_convolver(shape, dtype);
  if (kernel == ConvKernel::kFlattened) return flattened_convolver(shape, dtype);
  const ConvShape merged = with_merged_groups(shape, purpose);
  std::unique_ptr<Convolver> convolver;
  if (kernel == ConvKernel::kOnednnFloat32)
    convolver = onednn_convolver(merged, dtype, kF32, purpose, false);
  if (!convolver) convolver = channels_last_convolver(merged, dtype, purpose);
  return merging_convolver(shape, merged, std::move(convolver));
}

const char* matmul(ProductShape shape, const Matrices& a, const Matrices& b, const Tensor& c,
                   const Epilogue& epilogue) {
  const auto [batch, m, n, k] = shape;
  // Only our float32 kernels can round a float32 tensor to its `precision` on the fly.
  const bool rounds =
      a.tensor.precision != kF32 || b.tensor.precision != kF32 || c.precision != kF32;
  const Choice choice = rounds ? Choice{false, kF32} : choose(a.tensor.dtype);
  if (!choice.forced && batch * m * n > 0 && dots_are_faster(shape, a, b, choice.arithmetic)) {
    dots(shape, a.tensor, b.tensor, c, epilogue);
    return "dots";
  }
  if (choice.is_onednn && batch * m * n * k > 0 &&
      onednn_matmul(shape, a, b, c, epilogue, choice.arithmetic, choice.forced))
    return choice.arithmetic == kBF16 ? "onednn-bf16" : "onednn-fp32";
  gemm(shape, operand(a, m, k), operand(b, k, n), operand({c}, m, n), epilogue,
       choice.own_arithmetic());
  return gemm_name(choice.own_arithmetic());
}

const char* matmul_by_cached_weight(ProductShape shape, const Tensor& a, const Tensor& weight,
                                    const Tensor& c, const Epilogue& epilogue) {
  const Choice choice = choose(a.dtype);
  if (!choice.is_onednn || choice.arithmetic != kBF16 || c.precision != kF32 ||
      shape.m * shape.n * shape.k == 0)
    return nullptr;
  if (!choice.forced && dots_are_faster(shape, {a}, {{weight.shape, kBF16}, true}, kBF16))
    return nullptr;
  return onednn_matmul(shape, {a}, {weight, true}, c, epilogue, kBF16, choice.forced, true)
             ? "onednn-bf16"
             : nullptr;
}

int own_arithmetic(int dtype) { return choose(dtype).own_arithmetic(); }

GMP_EXPORT int gmp_has_native_bf16() { return onednn_has_bf16(); }
GMP_EXPORT int gmp_thread_count() { return thread_count(); }

}  // namespace gmp

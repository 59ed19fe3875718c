#include "math/products.h"

#include "core/parallel.h"
#include "math/gemm.h"

namespace gmp {
namespace {

enum class Engine { kWidening, kOnednnFp32, kOnednnBf16 };

struct Choice {
  Engine engine;
  bool forced;

  int arithmetic() const { return engine == Engine::kOnednnBf16 ? kBF16 : kF32; }
};

Choice choose(int dtype) {
  const char* setting = std::getenv("GLUON_MP_ENGINE");
  const std::string forced = setting ? setting : "";
  if (forced == "widening") return {Engine::kWidening, true};
  if (forced == "onednn-fp32") return {Engine::kOnednnFp32, true};
  if (dtype == kBF16 && forced == "onednn-bf16") return {Engine::kOnednnBf16, true};
  if (dtype == kBF16 && onednn_has_bf16()) return {Engine::kOnednnBf16, false};
#ifdef __AVX2__
  // Our kernels are AVX2's width: half of what oneDNN's fp32 ones use on Intel's AVX-512.
  if (!(onednn_has_avx512() && __builtin_cpu_is("intel"))) return {Engine::kWidening, false};
#endif
  return {Engine::kOnednnFp32, false};
}

Operand operand(const Matrices& matrices, i64 rows, i64 columns) {
  const Operand stored =
      strided(matrices.tensor, {rows * columns, matrices.transposed ? rows : columns});
  return matrices.transposed ? stored.t() : stored;
}

}  // namespace

std::unique_ptr<Convolver> make_convolver(const ConvShape& shape, int dtype, bool forward_only) {
  const Choice choice = choose(dtype);
  // A depthwise convolution is bound by memory, so 16-bit arithmetic has nothing to add.
  if (choice.engine != Engine::kWidening && !shape.is_depthwise() && shape.batch > 0)
    if (auto found =
            onednn_convolver(shape, dtype, choice.arithmetic(), forward_only, choice.forced))
      return found;
  return widening_convolver(shape, dtype);
}

const char* matmul(ProductShape shape, const Matrices& a, const Matrices& b, const Tensor& c,
                   const Epilogue& epilogue) {
  const auto [batch, m, n, k] = shape;
  const Choice choice = choose(a.tensor.dtype);
  if (choice.engine != Engine::kWidening && batch * m * n * k > 0 &&
      onednn_matmul(shape, a, b, c, epilogue, choice.arithmetic(), choice.forced))
    return choice.engine == Engine::kOnednnBf16 ? "onednn-bf16" : "onednn-fp32";
  gemm(shape, operand(a, m, k), operand(b, k, n), operand({c}, m, n), epilogue);
  return "gemm";
}

GMP_EXPORT int gmp_has_native_bf16() { return onednn_has_bf16(); }
GMP_EXPORT int gmp_thread_count() { return thread_count(); }

}  // namespace gmp

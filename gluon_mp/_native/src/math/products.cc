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

Operand matrix_operand(const Matrices& matrices, i64 rows, i64 columns, bool rows_are_summed) {
  const i64 stride = matrices.transposed ? rows : columns;
  return {rows_are_summed != matrices.transposed, [=, &matrices](const Block& b) {
            matrices.tensor.read_rows(b.batch * rows * columns + b.row * stride + b.column, stride,
                                      b.rows, b.columns, b.values, b.stride);
          }};
}

}  // namespace

void Epilogue::write_rows(const float* sums, i64 sums_stride, i64 rows, i64 n, const Tensor& out,
                          i64 offset, i64 stride, i64 channel) const {
  if (!bias && !bounds && (!addend || addend.data == out.data))
    return out.write_rows(offset, stride, rows, n, sums, sums_stride, bool(addend));
  for (i64 row = 0; row < rows; ++row)
    write(sums + row * sums_stride, n, out, offset + row * stride, channel);
}

void Epilogue::write(const float* sums, i64 n, const Tensor& out, i64 offset, i64 channel) const {
  with_type(out.dtype, [&](auto tag) {
    using T = decltype(tag);
    T* to = out.as<T>() + offset;
    const float* shift = bias ? bias + channel : nullptr;
    const T* extra = addend ? addend.as<T>() + offset : nullptr;
    for_lanes(n, [=, bounds = bounds](i64 i, i64 m) {
      Vec v = load(sums + i, m);
      if (shift) v += load(shift + i, m);
      if (extra) v += load(extra + i, m);
      store(to + i, bounds.apply(v), m);
    });
  });
}

void Epilogue::write_all(const Tensor& sums, const Tensor& out) const {
  if (sums.data == out.data && !bias && !addend && !bounds) return;
  const i64 row = bias ? out.shape.back() : out.size();
  parallel_chunks(out.size(), [&](i64 at, i64 n) {
    float buffer[kChunk];
    const float* values = sums.peek(at, n, buffer);
    for (i64 i = 0, count; i < n; i += count) {
      const i64 channel = (at + i) % row;
      count = std::min(n - i, row - channel);
      write(values + i, count, out, at + i, channel);
    }
  });
}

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
  gemm(batch, m, n, k, matrix_operand(a, m, k, false), matrix_operand(b, k, n, true),
       [&](const Block& block) {
         epilogue.write_rows(block.values, block.stride, block.rows, block.columns, c,
                             (block.batch * shape.m + block.row) * shape.n + block.column, shape.n,
                             block.column);
       });
  return "gemm";
}

GMP_EXPORT int gmp_has_native_bf16() { return onednn_has_bf16(); }
GMP_EXPORT int gmp_thread_count() { return thread_count(); }

}  // namespace gmp

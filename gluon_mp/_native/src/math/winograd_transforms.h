// The matrices of Winograd's F(4x4, 3x3), written out as sums of vectors.
//
// With d a 6x6 input tile and g a kernel, y = A'[(G g G') * (B' d B)]A. The weight gradient is the
// transpose of that: dg = G'[(A dy A') * (B' d B)]G.
#pragma once

#include "simd.h"

namespace gmp {

// Each maps a line of `In` vectors to one of `Out`.
struct InputTransform {  // B'
  static constexpr int In = 6, Out = 6;
  GMP_INLINE static void apply(const Vec* d, Vec* v) {
    const Vec a = d[4] - 4 * d[2], b = d[3] - 4 * d[1], c = d[4] - d[2], e = d[3] - d[1];
    v[0] = 4 * d[0] + (a - d[2]), v[1] = a + b, v[2] = a - b;
    v[3] = c + 2 * e, v[4] = c - 2 * e, v[5] = (d[5] - d[3]) - 4 * e;
  }
};
// Kernels are transformed most often, so G's fractions are left for A' to apply.
struct KernelTransform {  // G
  static constexpr int In = 3, Out = 6;
  GMP_INLINE static void apply(const Vec* g, Vec* u) {
    const Vec a = g[0] + g[2], b = g[0] + 4 * g[2];
    u[0] = g[0], u[1] = a + g[1], u[2] = a - g[1];
    u[3] = b + 2 * g[1], u[4] = b - 2 * g[1], u[5] = g[2];
  }
};
struct OutputTransform {  // A'
  static constexpr int In = 6, Out = 4;
  GMP_INLINE static void apply(const Vec* m, Vec* y) {
    const Vec a = (m[1] + m[2]) * (-1.f / 6), b = (m[2] - m[1]) * (1.f / 6);
    const Vec c = m[3] + m[4], e = m[3] - m[4];
    y[0] = a + m[0] * 0.25f + c * (1.f / 24), y[1] = b + e * (1.f / 12);
    y[2] = a + c * (1.f / 6), y[3] = b + e * (1.f / 3) + m[5];
  }
};
struct OutputGradientTransform {  // A
  static constexpr int In = 4, Out = 6;
  GMP_INLINE static void apply(const Vec* y, Vec* m) {
    const Vec a = y[0] + y[2], b = y[1] + y[3], c = y[0] + 4 * y[2], e = y[1] + 4 * y[3];
    m[0] = y[0], m[1] = a + b, m[2] = a - b, m[3] = c + 2 * e, m[4] = c - 2 * e, m[5] = y[3];
  }
};
struct KernelGradientTransform {  // G'
  static constexpr int In = 6, Out = 3;
  GMP_INLINE static void apply(const Vec* u, Vec* g) {
    const Vec a = (u[1] + u[2]) * (1.f / 6), b = u[3] + u[4];
    g[0] = u[0] * 0.25f - a + b * (1.f / 24);
    g[1] = (u[2] - u[1]) * (1.f / 6) + (u[3] - u[4]) * (1.f / 12);
    g[2] = b * (1.f / 6) - a + u[5];
  }
};

// Applies a transform down the columns of a square of vectors, then along its rows.
template <class T, class Get, class Put>
GMP_INLINE void transform(Get&& get, Put&& put) {
  Vec half[T::Out][T::In];
#pragma GCC unroll 6
  for (int j = 0; j < T::In; ++j) {
    Vec in[T::In], out[T::Out];
#pragma GCC unroll 6
    for (int i = 0; i < T::In; ++i) in[i] = get(i * T::In + j);
    T::apply(in, out);
#pragma GCC unroll 6
    for (int i = 0; i < T::Out; ++i) half[i][j] = out[i];
  }
#pragma GCC unroll 6
  for (int i = 0; i < T::Out; ++i) {
    Vec out[T::Out];
    T::apply(half[i], out);
#pragma GCC unroll 6
    for (int j = 0; j < T::Out; ++j) put(i * T::Out + j, out[j]);
  }
}

}  // namespace gmp

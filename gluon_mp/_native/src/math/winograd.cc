// 3x3 convolution at stride 1 by Winograd's F(4x4, 3x3): 36 products for a tile where the direct
// sum takes 144. All of it is fp32, and its error, near 1e-5, is far below a 16-bit rounding.
//
// With d a 6x6 input tile and g a kernel, y = A'[(G g G') * (B' d B)]A. The weight gradient is the
// transpose of that: dg = G'[(A dy A') * (B' d B)]G.
#include "core/parallel.h"
#include "math/tiles.h"
#include "math/windows.h"

namespace gmp {
namespace {

constexpr i64 kPlanes = 36, kStrip = 32;

// Each maps a line of `In` vectors to one of `Out`.
struct InputTransform {  // B'
  static constexpr int In = 6, Out = 6;
  GMP_INLINE static void apply(const Vec* d, Vec* v) {
    const Vec a = d[4] - 4 * d[2], b = d[3] - 4 * d[1], c = d[4] - d[2], e = d[3] - d[1];
    v[0] = 4 * d[0] + (a - d[2]), v[1] = a + b, v[2] = a - b;
    v[3] = c + 2 * e, v[4] = c - 2 * e, v[5] = (d[5] - d[3]) - 4 * e;
  }
};
struct KernelTransform {  // G
  static constexpr int In = 3, Out = 6;
  GMP_INLINE static void apply(const Vec* g, Vec* u) {
    const Vec a = (g[0] + g[2]) * (-1.f / 6), b = g[0] * (1.f / 24) + g[2] * (1.f / 6);
    u[0] = g[0] * 0.25f, u[1] = a - g[1] * (1.f / 6), u[2] = a + g[1] * (1.f / 6);
    u[3] = b + g[1] * (1.f / 12), u[4] = b - g[1] * (1.f / 12), u[5] = g[2];
  }
};
struct OutputTransform {  // A'
  static constexpr int In = 6, Out = 4;
  GMP_INLINE static void apply(const Vec* m, Vec* y) {
    const Vec a = m[1] + m[2], b = m[1] - m[2], c = m[3] + m[4], e = m[3] - m[4];
    y[0] = m[0] + a + c, y[1] = b + 2 * e, y[2] = a + 4 * c, y[3] = b + 8 * e + m[5];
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

// The 4x4 output tiles. A dilated convolution tiles each of its interleaved lattices.
class Tiles {
 public:
  explicit Tiles(const ConvShape& s) : s_(s), tops_(origins(1)), lefts_(origins(2)) {}
  i64 count() const { return s_.batch * s_.out[0] * tops_.size() * lefts_.size(); }

  // The indices of a tile's 6x6 input or 4x4 output pixels; -1 outside the image.
  template <int Side>
  void pixels(i64 tile, i64* indices) const {
    const Triple size = Side == 6 ? s_.in : s_.out, pad = Side == 6 ? s_.pad : Triple{};
    const i64 image = tile / (tops_.size() * lefts_.size());
    const i64 top = tops_[tile / lefts_.size() % tops_.size()] - pad[1];
    const i64 left = lefts_[tile % lefts_.size()] - pad[2];
    for (int i = 0; i < Side; ++i)
      for (int j = 0; j < Side; ++j) {
        const i64 y = top + i * s_.dilation[1], x = left + j * s_.dilation[2];
        const bool inside = y >= 0 && y < size[1] && x >= 0 && x < size[2];
        *indices++ = inside ? (image * size[1] + y) * size[2] + x : -1;
      }
  }

 private:
  Shape origins(int axis) const {
    Shape found;
    for (i64 at = 0; at < s_.out[axis]; ++at)
      if (at / s_.dilation[axis] % 4 == 0) found.push_back(at);
    return found;
  }

  const ConvShape& s_;
  Shape tops_, lefts_;
};

// 36 matrices of the same shape.
struct Planes {
  float* values;
  i64 row_stride, plane_stride;

  static i64 floats(i64 rows, i64 row_stride) { return kPlanes * spread(rows * row_stride); }
  Planes(float* memory, i64 rows, i64 stride)
      : values(memory), row_stride(stride), plane_stride(spread(rows * stride)) {}
  float* at(i64 plane, i64 row, i64 column) const {
    return values + plane * plane_stride + row * row_stride + column;
  }
};

// Transforms `count` tiles of an image into the rows of `planes`.
template <class Transform>
void transform_tiles(const Tiles& tiles, i64 first, i64 count, const Tensor& image,
                     const Planes& planes) {
  constexpr int kPixels = Transform::In * Transform::In;
  const i64 channels = image.shape.back();
  const Tensor padding = Tensor::zeros({channels}, image.dtype);
  with_type(image.dtype, [&](auto tag) {
    using T = decltype(tag);
    parallel_parts(count, kPlanes * channels, [&](i64 begin, i64 end, i64) {
      for (i64 tile = begin; tile < end; ++tile) {
        i64 indices[kPixels];
        const T* from[kPixels];
        tiles.pixels<Transform::In>(first + tile, indices);
        for (int i = 0; i < kPixels; ++i)
          from[i] = indices[i] < 0 ? padding.as<T>() : image.as<T>() + indices[i] * channels;
        float* to = planes.at(0, tile, 0);
        for_lanes(channels, [&, to, stride = planes.plane_stride](i64 c, i64 m) {
          transform<Transform>([&](int i) { return load(from[i] + c, m); },
                               [&](int i, Vec v) { store(to + i * stride + c, v); });
        });
      }
    });
  });
}

// Tiles are taken in even batches, whose transforms stay in the last-level cache.
i64 batch_size(i64 tiles, i64 channels) {
  const i64 most = std::clamp<i64>((1 << 20) / (kPlanes * channels), 120, 240) *
                   std::max<i64>(1, thread_count() / 2);
  return ceil_div(tiles, ceil_div(tiles, most));
}

// A multiple of six rows, at most `most`, that gives every thread as many tasks.
i64 even_rows(i64 rows, i64 most, i64 strips) {
  i64 blocks = ceil_div(rows, most);
  while (blocks * strips % thread_count() && blocks * strips < 4 * thread_count()) ++blocks;
  return round_up(ceil_div(rows, blocks), 6);
}

}  // namespace

bool winograd_pays(const ConvShape& s) {
  if (s.kernel != Triple{1, 3, 3} || volume(s.stride) != 1 || s.pad[0] != 0 || s.batch == 0 ||
      s.is_depthwise())
    return false;
  // In multiply-adds: a tile's transforms cost about 16 a channel and plane, a kernel's 8 a plane.
  const double pairs = s.group_in() * s.out_channels, tiles = Tiles(s).count();
  const double cost =
      kPlanes * (tiles * (pairs + 16. * (s.in_channels + s.out_channels)) + 8 * pairs);
  return cost < 0.85 * 9 * pairs * s.batch * volume(s.out) * Windows::forward(s).coverage();
}

void winograd(const ConvShape& s, const Tensor& x, const Tensor& weight, const Tensor& y,
              const Epilogue& epilogue) {
  constexpr i64 kDepth = 64;
  const Tiles tiles(s);
  const i64 batch = batch_size(tiles.count(), s.in_channels);
  const i64 in = s.group_in(), out = s.group_out(), strips = ceil_div(out, kStrip);
  const i64 rows = even_rows(batch, 120, s.groups * strips), blocks = ceil_div(batch, rows);
  const i64 stride = round_up(std::min(out, kStrip), kLanes), depth = std::min(in, kDepth);
  const Tensor memory = Tensor::empty({Planes::floats(batch, spread(s.in_channels))});
  const Planes inputs(memory.as(), batch, spread(s.in_channels));
  const Scratch kernel_memory(Planes::floats(depth, stride)),
      sum_memory(Planes::floats(rows, stride));
  for (i64 first = 0; first < tiles.count(); first += batch) {
    const i64 count = std::min(batch, tiles.count() - first);
    transform_tiles<InputTransform>(tiles, first, count, x, inputs);
    parallel_tasks(blocks * s.groups * strips, [&](i64 task, i64 thread) {
      const i64 group = task / strips % s.groups, column = task % strips * kStrip;
      const i64 row = task / (strips * s.groups) * rows, channel = group * out + column;
      const i64 m = std::min(rows, count - row), n = std::min(kStrip, out - column);
      if (m <= 0) return;
      const Planes kernels(kernel_memory[thread], depth, stride),
          sums(sum_memory[thread], rows, stride);
      for (i64 at = 0; at < in; at += depth) {
        const i64 k = std::min(depth, in - at);
        for (i64 c = 0; c < k; ++c) {
          float taps[9 * kStrip];
          const i64 offset = (at + c) * 9 * s.out_channels + channel;
          if (at + c + 2 < in)
            for (int i = 18; i < 27; ++i)
              __builtin_prefetch(weight.data + (offset + i * s.out_channels) * width(weight.dtype));
          weight.read_rows(offset, s.out_channels, 9, n, taps, kStrip);
          for (i64 j = 0; j < n; j += kLanes)
            transform<KernelTransform>([&](int i) { return load(taps + i * kStrip + j); },
                                       [&](int i, Vec v) { store(kernels.at(i, c, j), v); });
        }
        for (i64 plane = 0; plane < kPlanes; ++plane)
          multiply(m, n, k, {inputs.at(plane, row, group * in + at), inputs.row_stride, 1},
                   kernels.at(plane, 0, 0), stride, sums.at(plane, 0, 0), stride, at > 0);
      }
      for (i64 tile = 0; tile < m; ++tile) {
        i64 indices[16];
        float values[16 * kStrip];
        tiles.pixels<4>(first + row + tile, indices);
        for (i64 j = 0; j < n; j += kLanes)
          transform<OutputTransform>([&](int i) { return load(sums.at(i, tile, j)); },
                                     [&](int i, Vec v) { store(values + i * kStrip + j, v); });
        for (int i = 0; i < 16 && indices[i] >= 0; i += 4) {
          const i64 length =
              std::count_if(indices + i, indices + i + 4, [](i64 at) { return at >= 0; });
          epilogue.write_rows(values + i * kStrip, kStrip, length, n, y,
                              indices[i] * s.out_channels + channel, s.dilation[2] * s.out_channels,
                              channel);
        }
      }
    });
  }
}

void winograd_weight_gradient(const ConvShape& s, const Tensor& x, const Tensor& dy,
                              const Tensor& dw) {
  constexpr i64 kColumns = 64;
  const Tiles tiles(s);
  const i64 batch = batch_size(tiles.count(), s.in_channels + s.out_channels);
  const i64 in = s.group_in(), out = s.group_out(), strips = ceil_div(out, kColumns);
  const i64 rows = even_rows(in, 48, s.groups * strips), blocks = ceil_div(in, rows);
  const i64 x_stride = spread(s.in_channels), y_stride = spread(s.out_channels + kLanes - 1);
  const Tensor x_memory = Tensor::empty({Planes::floats(batch, x_stride)});
  const Tensor y_memory = Tensor::empty({Planes::floats(batch, y_stride)});
  const Planes inputs(x_memory.as(), batch, x_stride), gradients(y_memory.as(), batch, y_stride);
  const Scratch sum_memory(Planes::floats(rows, kColumns));
  for (i64 first = 0; first < tiles.count(); first += batch) {
    const i64 count = std::min(batch, tiles.count() - first);
    transform_tiles<InputTransform>(tiles, first, count, x, inputs);
    transform_tiles<OutputGradientTransform>(tiles, first, count, dy, gradients);
    parallel_tasks(blocks * s.groups * strips, [&](i64 task, i64 thread) {
      const i64 group = task / blocks / strips, column = task / blocks % strips * kColumns;
      const i64 row = task % blocks * rows, channel = group * out + column;
      const i64 m = std::min(rows, in - row), n = std::min(kColumns, out - column);
      const Planes sums(sum_memory[thread], rows, kColumns);
      for (i64 plane = 0; plane < kPlanes; ++plane)
        multiply(m, n, count, {inputs.at(plane, 0, group * in + row), 1, x_stride},
                 gradients.at(plane, 0, channel), y_stride, sums.at(plane, 0, 0), kColumns, false);
      for (i64 c = 0; c < m; ++c)
        for_lanes(n, [&](i64 j, i64 lanes) {
          float* kernel = dw.as() + (row + c) * 9 * s.out_channels + channel + j;
          transform<KernelGradientTransform>([&](int i) { return load(sums.at(i, c, j)); },
                                             [&](int i, Vec v) {
                                               float* to = kernel + i * s.out_channels;
                                               store(to, first ? v + load(to, lanes) : v, lanes);
                                             });
        });
    });
  }
}

}  // namespace gmp

// 3x3 convolution at stride 1 by Winograd's algorithm. A 4x4 output tile takes 36 multiplications
// per channel pair instead of 144, and a 5x5 tile takes 49. All arithmetic is float32. The error is
// about 1e-5 of the tile's largest value, far below 16-bit rounding, but an output that should be
// exactly zero may not be.
//
// Each task transforms its own input tiles and weights. That duplicates a little work, but is much
// faster than reading data that another core has just written.
#include "core/parallel.h"
#include "math/conv/windows.h"
#include "math/conv/winograd_transforms.h"
#include "math/gemm/tile.h"
#include "math/partition.h"

namespace gmp {
namespace {

// The most tiles that a task processes at a time, and the most input or output channels.
constexpr i64 kTiles = 96, kChannels = 128;
// Channels are transformed in blocks ("bands") of this size, so that the transformed values are
// still in cache for the matmul that follows.
constexpr i64 kBand = 64;
// The measured costs, in multiply-adds for each point of a transformed tile, of transforming one
// channel of a tile, one kernel, and one kernel's gradient.
constexpr double kTileCost = 24, kKernelCost = 20, kGradientCost = 40;

// Divides the output into Side x Side tiles. With dilation d, the image is treated as d x d
// interleaved sub-images, each tiled separately.
template <int Side>
class Tiles {
 public:
  explicit Tiles(const ConvShape& s) : s_(s), tops_(origins(1)), lefts_(origins(2)) {}
  i64 count() const { return s_.batch * s_.out[0] * tops_.size() * lefts_.size(); }

  // The estimated cost in multiply-adds. Per point of a transformed tile, the input and output
  // transforms cost about 16 per channel, and the weight transform about 8 per channel pair.
  double cost() const {
    const double pairs = s_.group_in() * s_.out_channels;
    return (Side + 2) * (Side + 2) *
           (count() * (pairs + 16. * (s_.in_channels + s_.out_channels)) + 8 * pairs);
  }

  // Fills `indices` with the flat indices of a tile's output pixels (Count = Side) or input pixels
  // (Count = Side + 2). Pixels outside the image get -1.
  template <int Count>
  void pixels(i64 tile, i64* indices) const {
    const Triple size = Count == Side ? s_.out : s_.in, pad = Count == Side ? Triple{} : s_.pad;
    const i64 image = tile / (tops_.size() * lefts_.size());
    const i64 top = tops_[tile / lefts_.size() % tops_.size()] - pad[1];
    const i64 left = lefts_[tile % lefts_.size()] - pad[2];
    for (int i = 0; i < Count; ++i)
      for (int j = 0; j < Count; ++j) {
        const i64 y = top + i * s_.dilation[1], x = left + j * s_.dilation[2];
        const bool inside = y >= 0 && y < size[1] && x >= 0 && x < size[2];
        *indices++ = inside ? (image * size[1] + y) * size[2] + x : -1;
      }
  }

  // Calls f(row, first pixel, pixel count, step between pixels) for each row of an output tile that
  // is inside the image.
  template <class F>
  void for_output_rows(i64 tile, F&& f) const {
    i64 indices[Side * Side];
    pixels<Side>(tile, indices);
    for (int row = 0; row < Side && indices[Side * row] >= 0; ++row) {
      const i64* line = indices + Side * row;
      f(row, line[0], std::find(line, line + Side, -1) - line, s_.dilation[2]);
    }
  }

 private:
  Shape origins(int axis) const {
    Shape found;
    for (i64 at = 0; at < s_.out[axis]; ++at)
      if (at / s_.dilation[axis] % Side == 0) found.push_back(at);
    return found;
  }

  const ConvShape& s_;
  Shape tops_, lefts_;
};

struct Range {
  i64 begin, size, band_size = kBand;

  i64 bands() const { return ceil_div(size, band_size); }
  Range band(i64 index) const {
    return {begin + index * band_size, std::min(band_size, size - index * band_size)};
  }
  Range shifted(i64 by) const { return {begin + by, size}; }
};

// Splits a range of `size` items into `parts` nearly equal parts, each a multiple of `unit`.
struct Cut {
  i64 size, unit, parts;

  i64 longest() const { return std::min(size, ceil_div(ceil_div(size, unit), parts) * unit); }
  Range part(i64 index) const {
    const i64 units = ceil_div(size, unit), begin = units * index / parts * unit;
    return {begin, std::min(size, units * (index + 1) / parts * unit) - begin};
  }
};
Cut cut_tiles(i64 count, i64 parts) { return {count, 1, parts}; }
// Parts are whole tiles of the matmul if there are enough of those, and otherwise half as wide.
Cut cut_channels(i64 count, i64 parts) {
  return {count, parts > ceil_div(count, kTileColumns) ? kPairLanes : kTileColumns, parts};
}

// How a forward pass is cut into tasks: along nothing, the output channels, and the tiles.
template <int Side>
Partition forward_tasks(const Tiles<Side>& tiles, const ConvShape& s) {
  const i64 count = tiles.count(), in = s.group_in(), out = s.group_out();
  const i64 most_channels = cache_bytes() >= 1 << 20 ? 2 * kChannels : kChannels;
  const auto time = [&](const Triple& parts) {
    const double m = cut_tiles(count, parts[2]).longest(),
                 n = cut_channels(out, parts[1]).longest();
    return (Side + 2) * (Side + 2) * ((m + kKernelCost) * n * in + kTileCost * m * (n + in));
  };
  return partition("winograd", {Side, s.groups, count, in, out},
                   {s.groups,
                    {1, ceil_div(out, most_channels), ceil_div(count, kTiles)},
                    {1, ceil_div(out, kPairLanes), count},
                    time});
}

// The same for a weight gradient: along the input channels, the output channels, and the tiles.
// Each part of the tiles needs its own copy of the gradient.
template <int Side>
Partition gradient_tasks(const Tiles<Side>& tiles, const ConvShape& s) {
  const i64 count = tiles.count(), in = s.group_in(), out = s.group_out();
  const auto time = [&](const Triple& parts) {
    const double m = cut_channels(in, parts[0]).longest(),
                 n = cut_channels(out, parts[1]).longest();
    const double k = cut_tiles(count, parts[2]).longest(), merges = 4 * std::log2(parts[2]);
    return (k + kGradientCost + merges) * m * n + kTileCost * k * (m + n);
  };
  return partition("winograd gradient", {s.groups, count, in, out},
                   {s.groups,
                    {ceil_div(in, kChannels), ceil_div(out, kChannels), 1},
                    {ceil_div(in, kPairLanes), ceil_div(out, kPairLanes), ceil_div(count, 16)},
                    time});
}

// Data in the Winograd domain: one matrix (a "plane") for each of the 36 or 49 points of a
// transformed tile.
struct Planes {
  float* values;
  i64 row_stride, plane_stride;

  float* at(i64 plane, i64 row = 0, i64 column = 0) const {
    return values + plane * plane_stride + row * row_stride + column;
  }
};

// The place of `count` sets of planes in a thread's scratch memory. `used` is the number of floats
// given out so far, and is advanced.
class PlaneSets {
 public:
  PlaneSets(i64& used, i64 count, i64 planes, i64 rows, i64 row_stride)
      : start_(used),
        row_stride_(row_stride),
        plane_stride_(padded_stride(rows * row_stride)),
        size_(planes * plane_stride_) {
    used += count * size_;
  }
  Planes operator()(float* memory, i64 index = 0) const {
    return {memory + start_ + index * size_, row_stride_, plane_stride_};
  }

 private:
  i64 start_, row_stride_, plane_stride_, size_;
};

// Applies a Winograd transform to a range of tiles and a range of channels. Each tile becomes one
// row of every matrix in `planes`.
template <class Transform, int Side>
void transform_tiles(const Tiles<Side>& tiles, Range rows, const Tensor& image, Range band,
                     const Planes& planes) {
  constexpr int kPixels = Transform::In * Transform::In;
  const i64 channels = image.shape.back();
  with_half(image.dtype, [&](auto tag) {
    using T = decltype(tag);
    static const T padding[kBand] = {};
    const T* from[2][kPixels];
    const auto find = [&](i64 row) {
      i64 indices[kPixels];
      tiles.template pixels<Transform::In>(rows.begin + row, indices);
      for (int i = 0; i < kPixels; ++i) {
        const T* pixel =
            indices[i] < 0 ? padding : image.as<T>() + indices[i] * channels + band.begin;
        from[row % 2][i] = pixel;
        __builtin_prefetch(pixel), __builtin_prefetch(pixel + band.size - 1);
      }
    };
    find(0);
    for (i64 row = 0; row < rows.size; ++row) {
      if (row + 1 < rows.size) find(row + 1);
      for_lanes(band.size, [pixels = from[row % 2], to = planes.at(0, row),
                            stride = planes.plane_stride](i64 c, i64 m) {
        float* next = to + c;
        transform<Transform>([&](int i) { return load(pixels[i] + c, m); },
                             [&](int, Vec v) { store(next, v), next = opaque(next + stride); });
      });
    }
  });
}

template <int Points>
void transform_kernels(const Tensor& weight, Range in, Range out, const Planes& planes) {
  const i64 length = weight.shape.back();
  with_half(weight.dtype, [&](auto tag) {
    for (i64 c = 0; c < in.size; ++c)
      for_lanes(out.size,
                [taps = weight.as<decltype(tag)>() + (in.begin + c) * 9 * length + out.begin,
                 length, to = planes.at(0, c), stride = planes.plane_stride](i64 j, i64 m) {
                  float* next = to + j;
                  transform<Evaluation<3, Points>>(
                      [&](int i) { return load(taps + i * length + j, m); },
                      [&](int, Vec v) { store(next, v), next = opaque(next + stride); });
                });
  });
}

// Adds the weights for a range of input channels and a range of output channels to a prefetch list.
void list_kernels(PrefetchList& lines, const Tensor& weight, Range in, Range out) {
  const i64 bytes = width(weight.dtype), length = weight.shape.back();
  lines.add(weight.data + (in.begin * 9 * length + out.begin) * bytes, out.size * bytes,
            9 * in.size, length * bytes);
}

// Computes c = a @ b, or c += a @ b, separately for each point of the Winograd domain.
void multiply_planes(i64 planes, i64 m, i64 n, i64 k, const Planes& a, bool is_transposed,
                     const Planes& b, const Planes& c, bool add, const PrefetchList& ahead) {
  for (i64 plane = 0; plane < planes; ++plane)
    multiply(m, n, k,
             {a.at(plane), is_transposed ? 1 : a.row_stride, is_transposed ? a.row_stride : 1},
             b.at(plane), b.row_stride, c.at(plane), c.row_stride, add, ahead.part(plane, planes));
}

template <int Side>
void list_tiles(PrefetchList& lines, const Tiles<Side>& tiles, Range rows, const Tensor& image,
                Range band) {
  const i64 bytes = width(image.dtype), channels = image.shape.back();
  for (i64 row = 0; row < rows.size; ++row)
    tiles.for_output_rows(rows.begin + row, [&](int, i64 pixel, i64 length, i64 step) {
      lines.add(image.data + (pixel * channels + band.begin) * bytes, band.size * bytes, length,
                step * channels * bytes);
    });
}

// Applies the inverse Winograd transform and the epilogue, and stores the output tiles. Returns
// whether they are finite. Checking a tile's four corners is enough, since every input of the tile
// affects one of them.
template <int Side>
bool write_tiles(const Planes& sums, const Tiles<Side>& tiles, Range rows, const Tensor& y,
                 Range band, const Epilogue& epilogue) {
  const i64 channels = y.shape.back();
  Vec zero_if_finite = {};
  for (i64 row = 0; row < rows.size; ++row) {
    alignas(Vec) float values[Side * Side * kBand];
    for (i64 j = 0; j < band.size; j += kLanes) {
      transform<Interpolation<Side + 2, Side>>(
          [&](int i) { return load(sums.at(i, row, j)); },
          [&](int i, Vec v) { store(values + i * kBand + j, v); });
      const auto at = [&](int i) { return load(values + i * kBand + j, band.size - j); };
      zero_if_finite += (at(0) + at(Side - 1) + at(Side * Side - Side) + at(Side * Side - 1)) * 0;
    }
    tiles.for_output_rows(rows.begin + row, [&](int i, i64 pixel, i64 length, i64 step) {
      epilogue.write_rows(values + Side * i * kBand, kBand, length, band.size, y,
                          pixel * channels + band.begin, step * channels, band.begin);
    });
  }
  return sum(zero_if_finite) == 0;
}

// Adds the weight gradient for a range of input channels and a range of output channels to a
// prefetch list.
void list_gradient(PrefetchList& lines, const Tensor& dw, Range in, Range out) {
  const i64 bytes = width(dw.dtype), length = dw.shape.back();
  lines.add(dw.data + (out.begin * length + 9 * in.begin) * bytes, 9 * in.size * bytes, out.size,
            length * bytes);
}

template <int Points>
void write_gradient(const Planes& sums, const Destination& dw, Range in, Range out) {
  constexpr i64 kSide = 16, kTaps = 9 * kSide;
  const i64 length = dw.tensor.shape.back();
  alignas(Vec) float taps[kTaps * kSide] = {}, transposed[kSide * kTaps];
  for (i64 column = 0; column < out.size; column += kSide)
    for (i64 row = 0; row < in.size; row += kSide) {
      const i64 rows = std::min(kSide, in.size - row), columns = std::min(kSide, out.size - column);
      for (i64 c = 0; c < rows; ++c)
        for (i64 j = 0; j < columns; j += kLanes)
          transform<Interpolation<Points, 3>>(
              [&](int i) { return load(sums.at(i, row + c, column + j)); },
              [&](int i, Vec v) { store(taps + (9 * c + i) * kSide + j, v); });
      transpose_block(taps, kSide, transposed, kTaps, 9 * rows, columns);
      dw.tensor.write_rows((out.begin + column) * length + 9 * (in.begin + row), length, columns,
                           9 * rows, transposed, kTaps, dw.add);
    }
}

i64 band_stride(i64 channels) { return padded_stride(std::min(channels, kBand)); }

template <int Side>
bool convolve(const Tiles<Side>& tiles, const ConvShape& s, const Tensor& x, const Tensor& weight,
              const Tensor& y, const Epilogue& epilogue) {
  constexpr int kPoints = Side + 2, kPlanes = kPoints * kPoints;
  const Range in{0, s.group_in()};
  const Triple parts = forward_tasks(tiles, s).parts;
  const Cut across = cut_channels(s.group_out(), parts[1]),
            down = cut_tiles(tiles.count(), parts[2]);
  // With few tiles, the transformed weights dominate memory traffic. Then process half as many
  // output channels at a time, so that those weights stay in cache.
  const i64 strip = std::min(across.longest(), down.longest() < 56 ? kBand / 2 : kBand);
  const i64 stride = round_up(strip, kLanes);
  i64 floats = 0;
  const PlaneSets inputs(floats, 1, kPlanes, down.longest(), band_stride(in.size));
  const PlaneSets kernels(floats, 1, kPlanes, std::min(in.size, kBand),
                          strip < kBand ? stride : padded_stride(stride));
  const PlaneSets sums(floats, in.bands() > 1 ? ceil_div(across.longest(), strip) : 1, kPlanes,
                       down.longest(), stride);
  std::atomic<bool> is_finite{true};
  parallel_tasks(s.groups * volume(parts), [&](i64 task, i64) {
    float* const memory = thread_memory(floats);
    const i64 group = task / across.parts % s.groups;
    const Range rows = down.part(task / across.parts / s.groups);
    Range out = across.part(task % across.parts).shifted(group * s.group_out());
    out.band_size = strip;
    PrefetchList ahead;
    for (i64 i = 0; i < in.bands(); ++i) {
      const bool is_last = i + 1 == in.bands();
      transform_tiles<InputTransform<kPoints>>(tiles, rows, x, in.band(i).shifted(group * in.size),
                                               inputs(memory));
      for (i64 j = 0; j < out.bands(); ++j) {
        const Planes total = sums(memory, in.bands() > 1 ? j : 0);
        transform_kernels<kPoints>(weight, in.band(i), out.band(j), kernels(memory));
        ahead.clear();
        if (const i64 next = i * out.bands() + j + 1; next < in.bands() * out.bands())
          list_kernels(ahead, weight, in.band(next / out.bands()), out.band(next % out.bands()));
        if (is_last) list_tiles(ahead, tiles, rows, y, out.band(j));
        multiply_planes(kPlanes, rows.size, out.band(j).size, in.band(i).size, inputs(memory),
                        false, kernels(memory), total, i > 0, ahead);
        if (is_last && !write_tiles(total, tiles, rows, y, out.band(j), epilogue))
          is_finite = false;
      }
    }
  });
  return is_finite;
}

template <int Side>
void correlate(const Tiles<Side>& tiles, const ConvShape& s, const Tensor& x, const Tensor& dy,
               const Destination& dw) {
  constexpr int kPoints = Side + 2, kPlanes = kPoints * kPoints;
  const Triple parts = gradient_tasks(tiles, s).parts;
  const Cut down = cut_channels(s.group_in(), parts[0]),
            across = cut_channels(s.group_out(), parts[1]),
            splits = cut_tiles(tiles.count(), parts[2]);
  const i64 length = 9 * s.group_in();
  const Destination whole{dw.tensor.view({s.out_channels, length}), dw.add};
  const Tensor partial = Tensor::empty({splits.parts > 1 ? splits.parts : 0, whole.tensor.size()});
  const auto result_of = [&](i64 split) {
    if (splits.parts == 1) return whole;
    return Destination{partial.from(split * partial.shape[1]).view(whole.tensor.shape)};
  };
  MergeTree merges(splits.parts, s.groups * down.parts * across.parts);
  const i64 strips = ceil_div(across.longest(), kBand),
            most_tiles = std::min(splits.longest(), kTiles);
  const bool in_one_go = splits.longest() <= kTiles;
  i64 floats = 0;
  const PlaneSets inputs(floats, 1, kPlanes, most_tiles, band_stride(down.longest()));
  const PlaneSets gradients(floats, strips, kPlanes, most_tiles, band_stride(across.longest()));
  const PlaneSets sums(floats, in_one_go ? 1 : ceil_div(down.longest(), kBand) * strips, kPlanes,
                       std::min(down.longest(), kBand),
                       round_up(std::min(across.longest(), kBand), kLanes));
  parallel_tasks(s.groups * volume(parts), [&](i64 task, i64) {
    float* const memory = thread_memory(floats);
    const i64 block = task / across.parts / down.parts, group = block % s.groups,
              split = block / s.groups;
    const Range in = down.part(task / across.parts % down.parts);
    const Range out = across.part(task % across.parts).shifted(group * s.group_out());
    const i64 count = splits.part(split).size;
    const Cut batches = cut_tiles(count, ceil_div(count, kTiles));
    const Destination result = result_of(split);
    PrefetchList ahead;
    for (i64 batch = 0; batch < batches.parts; ++batch) {
      const Range rows = batches.part(batch).shifted(splits.part(split).begin);
      const bool is_last = batch + 1 == batches.parts;
      for (i64 j = 0; j < out.bands(); ++j)
        transform_tiles<Evaluation<Side, kPoints>>(tiles, rows, dy, out.band(j),
                                                   gradients(memory, j));
      for (i64 i = 0; i < in.bands(); ++i) {
        transform_tiles<InputTransform<kPoints>>(
            tiles, rows, x, in.band(i).shifted(group * s.group_in()), inputs(memory));
        for (i64 j = 0; j < out.bands(); ++j) {
          const Planes total = sums(memory, in_one_go ? 0 : i * strips + j);
          ahead.clear();
          if (is_last) list_gradient(ahead, result.tensor, in.band(i), out.band(j));
          multiply_planes(kPlanes, in.band(i).size, out.band(j).size, rows.size, inputs(memory),
                          true, gradients(memory, j), total, batch > 0, ahead);
          if (is_last) write_gradient<kPoints>(total, result, in.band(i), out.band(j));
        }
      }
    }
    const i64 corner = out.begin * length + 9 * in.begin;
    const auto put = [&](i64 from, const Tensor& to, bool adds) {
      to.write_rows(corner, length, out.size, 9 * in.size, result_of(from).tensor.as() + corner,
                    length, adds);
    };
    const auto add = [&](i64 a, i64 b) { put(b, result_of(a).tensor, true); };
    if (splits.parts > 1 &&
        merges.finish(split, add, task % (s.groups * down.parts * across.parts)))
      put(0, dw.tensor, dw.add);
  });
}

// Calls f with the 4x4 or the 5x5 tiling, whichever is estimated to be faster for this image size.
template <class F>
auto with_tiles(const ConvShape& s, F&& f) {
  const Tiles<4> small(s);
  const Tiles<5> large(s);
  return large.cost() < 0.9 * small.cost() ? f(large) : f(small);
}

}  // namespace

bool winograd_is_faster(const ConvShape& s, int arithmetic) {
  if (s.kernel != Triple{1, 3, 3} || volume(s.stride) != 1 || s.pad[0] != 0 || s.batch == 0 ||
      s.is_depthwise())
    return false;
  const double direct =
      9. * s.group_in() * s.out_channels * s.batch * volume(s.out) * Windows::forward(s).coverage();
  // Require a margin over direct convolution, which has less overhead. The margin is larger with
  // bfloat16 arithmetic, where direct convolution does two multiplications per instruction.
  const double margin = arithmetic == kBF16 ? 0.45 : 0.85;
  // Each task transforms the kernels again, so with many threads and few tiles the saving is lost.
  // That estimate counts overheads, so the direct convolution is given some too.
  const double direct_time = 1.8 * margin * direct / thread_count() + 500'000;
  return with_tiles(s, [&](const auto& tiles) {
    return tiles.cost() < margin * direct && forward_tasks(tiles, s).time < direct_time;
  });
}

bool winograd(const ConvShape& s, const Tensor& x, const Tensor& weight, const Tensor& y,
              const Epilogue& epilogue) {
  return with_tiles(s,
                    [&](const auto& tiles) { return convolve(tiles, s, x, weight, y, epilogue); });
}

void winograd_weight_gradient(const ConvShape& s, const Tensor& x, const Tensor& dy,
                              const Destination& dw) {
  with_tiles(s, [&](const auto& tiles) { correlate(tiles, s, x, dy, dw); });
}

}  // namespace gmp

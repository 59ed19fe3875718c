// Direct convolution on channels-first tensors, vectorized over pixels rather than channels. Its
// speed does not depend on the channels filling a SIMD vector, so it suits narrow layers and small
// groups, and it needs no transposes at a model's input and output.
//
// Each tile is copied into zero-padded float32 planes (planar_plan.h). All three passes are then
// sums of products of a weight, or a gradient, with a plane at a constant offset.
#include <map>

#include "core/parallel.h"
#include "math/conv/planar_copy.h"
#include "math/functions.h"

namespace gmp {
namespace {

constexpr i64 kRows = PlanarPlan::kRows, kVectors = PlanarPlan::kVectors;

// One term of a sum: the offset of its weight, and the offset of its pixel in the planes.
struct Term {
  int32_t weight, pixel;
};
using Terms = std::vector<Term>;

// For each row r and position i: sums[r][i] = the sum over the terms of
// weights[r][term.weight] * planes[term.pixel + i].
struct Product {
  const Terms& terms;
  const float* planes;
  float* sums;
  i64 sums_stride;
  const float* weights[kRows] = {};
  // Roughly where each row will be stored, and the size of an element there. Prefetching those
  // addresses lets a wide output's cache misses overlap with the arithmetic.
  const char* destinations[kRows] = {};
  i64 element_bytes = 0;
};

template <int Rows, int Vectors>
void multiply_tiles(const Product& p, i64 at, i64 count) {
  const float* weights[Rows];
  std::copy_n(p.weights, Rows, weights);
  for (; count > 0; --count, at += Vectors * kLanes) {
    Vec sums[Rows * Vectors] = {};
    if (p.element_bytes) {
#pragma GCC unroll 24
      for (int i = 0; i < Rows * Vectors; ++i)
        __builtin_prefetch(
            p.destinations[i / Vectors] + (at + i % Vectors * kLanes) * p.element_bytes, 0, 2);
    }
    const float* planes = p.planes + at;
    for (const Term& term : p.terms) {
      const float* pixels = planes + term.pixel;
      asm("" : "+r"(pixels));  // keeps GCC from spending a register on each vector's address
#pragma GCC unroll 24
      for (int i = 0; i < Rows * Vectors; ++i)
        sums[i] += weights[i / Vectors][term.weight] * load(pixels + i % Vectors * kLanes);
    }
    float* to = p.sums + at;
#pragma GCC unroll 24
    for (int i = 0; i < Rows * Vectors; ++i)
      store(to + i / Vectors * p.sums_stride + i % Vectors * kLanes, sums[i]);
  }
}

template <size_t... I>
constexpr auto product_kernels(std::index_sequence<I...>) {
  return std::array{
      &multiply_tiles<I / kVectors + 1, std::min<i64>(I % kVectors + 1, PlanarPlan::vectors_for(
                                                                            I / kVectors + 1))>...};
}

void multiply(const Product& product, i64 rows, const PlanarPlan::Runs& runs) {
  static constexpr auto kernels = product_kernels(std::make_index_sequence<kRows * kVectors>());
  const auto* by_width = &kernels[(rows - 1) * kVectors];
  const i64 tiles = ceil_div(runs.vectors, PlanarPlan::vectors_for(rows));
  const i64 narrow = runs.vectors / tiles, wide_tiles = runs.vectors % tiles;
  for (i64 start : runs.starts) {
    if (wide_tiles) by_width[narrow](product, start, wide_tiles);
    by_width[narrow - 1](product, start + wide_tiles * (narrow + 1) * kLanes, tiles - wide_tiles);
  }
}

// Adds to sums[r][t] the dot product of row r of `dy` with the planes at the offset of term t. The
// number of terms is a multiple of four.
template <int Rows>
void add_dot_products(const float* dy, i64 dy_stride, const float* planes, const Terms& terms,
                      const PlanarPlan::Runs& runs, float* sums) {
  for (size_t t = 0; t < terms.size(); t += 4) {
    Vec totals[Rows * 4] = {};
    const float* x[] = {planes + terms[t].pixel, planes + terms[t + 1].pixel,
                        planes + terms[t + 2].pixel, planes + terms[t + 3].pixel};
    for (i64 start : runs.starts)
      for (i64 at = start, end = start + runs.vectors * kLanes; at < end; at += kLanes) {
#pragma GCC unroll 24
        for (int i = 0; i < Rows * 4; ++i)
          totals[i % Rows * 4 + i / Rows] +=
              load(dy + i % Rows * dy_stride + at) * load(x[i / Rows] + at);
      }
#pragma GCC unroll 6
    for (int r = 0; r < Rows; ++r) {
      float* to = sums + r * terms.size() + t;
      const Quad updated = read<Quad>(to) + sum_each(totals[4 * r], totals[4 * r + 1],
                                                     totals[4 * r + 2], totals[4 * r + 3]);
      std::memcpy(to, &updated, sizeof updated);
    }
  }
}

template <size_t... I>
constexpr auto dot_kernels(std::index_sequence<I...>) {
  return std::array{&add_dot_products<I + 1>...};
}

// Splits [0, n) into nearly equal blocks of at most `most`, and calls f(first, count) for each.
template <class F>
void for_blocks(i64 n, i64 most, F&& f) {
  for (i64 first = 0, left = ceil_div(n, most); left > 0; --left) {
    const i64 count = ceil_div(n - first, left);
    f(first, count);
    first += count;
  }
}

// One thread's view of the tile that it is working on.
struct Cursor {
  Cursor(const ConvShape& s, const PlanarPlan& plan)
      : plan(plan), x(plan, s.in_channels, s.in, s.stride[2]), y(plan, s.out_channels, s.out, 1) {}

  // Tasks are ordered so that tiles with the same padding follow each other.
  void move_to(i64 task, i64 groups) {
    const i64 images = plan.axes[0].tiles, per_image = plan.tiles() / images;
    group = task % groups;
    const PlanarPlan::Tile tile =
        plan.tile(task / groups % images * per_image + task / groups / images);
    x_differs = x.move_to(tile.x), y_differs = y.move_to(tile.y);
    if (x_differs || y_differs) plan.find_runs(tile, runs);
  }

  // Has `product` prefetch the tile's part of some channels of `to`. A tile of several images is
  // not contiguous there, so it is left to the hardware.
  void prefetch_for(Product& product, const PlanarCopier& copier, const Tensor& to, i64 channel,
                    i64 rows) const {
    if (plan.axes[0].tile > 1) return;
    product.element_bytes = width(to.dtype);
    for (i64 r = 0; r < rows; ++r)
      product.destinations[r] = to.data + copier.offset(channel + r) * product.element_bytes;
  }

  const PlanarPlan& plan;
  PlanarCopier x, y;
  PlanarPlan::Runs runs;
  i64 group = 0;
  bool x_differs = false, y_differs = false;
};

class PlanarConvolver : public Convolver {
 public:
  PlanarConvolver(const ConvShape& shape, int dtype) : s_(shape), dtype_(dtype) {}

  const char* name() const override { return "planar"; }
  bool is_channels_first() const override { return true; }
  std::string layout() const override { return "rounded"; }
  Tensor pack(const Tensor& weight) const override {
    const Tensor result = Tensor::empty(weight.shape);
    copy(weight.rounded_to(dtype_), {result});
    return result;
  }

  void forward(const Tensor& x, const Tensor& packed, const Tensor& y,
               const Epilogue& epilogue) const override {
    const PlanarPlan plan = PlanarPlan::choose(s_, ConvPass::kForward);
    const Terms terms = input_terms(plan);
    const i64 in = s_.group_in(), out = s_.group_out(), size = plan.plane_floats;
    const Scratch planes(in * plan.planes * size), sums(kRows * size);
    const Scratch staging(std::max(plan.x_floats, plan.y_floats) + StridedCopier::kSlack);
    for_tiles(plan, [&](const Cursor& at, i64 thread) {
      load_channels(at.x, at.x_differs, x, at.group, in, plan.planes * size, staging[thread],
                    planes[thread]);
      for_blocks(out, kRows, [&](i64 first, i64 rows) {
        const i64 channel = at.group * out + first;
        Product product{terms, planes[thread], sums[thread], size};
        for (i64 r = 0; r < rows; ++r)
          product.weights[r] = packed.as() + (channel + r) * terms.size();
        at.prefetch_for(product, at.y, y, channel, rows);
        multiply(product, rows, at.runs);
        for (i64 r = 0; r < rows; ++r)
          at.y.store_plane(sums[thread] + r * size, staging[thread], y, channel + r, epilogue);
      });
    });
  }

  // Computes the gradient of each plane of the input, and adds the planes back into the image.
  void backward_data(const Tensor& dy, const Tensor& packed, const Tensor& dx,
                     const Epilogue& epilogue) const override {
    const PlanarPlan plan = PlanarPlan::choose(s_, ConvPass::kInputGradient);
    const std::map<Triple, PlaneSet> sets = plane_sets(plan);
    const i64 in = s_.group_in(), out = s_.group_out(), size = plan.plane_floats;
    const i64 staged = round_up(plan.x_floats, kLanes) + StridedCopier::kSlack;
    const Scratch planes(out * size), sums(kRows * size);
    const Scratch staging(std::max(kRows * staged, plan.y_floats + StridedCopier::kSlack));
    const Tensor transposed = with_outputs_last(packed);
    for_tiles(plan, [&](const Cursor& at, i64 thread) {
      load_channels(at.y, at.y_differs, dy, at.group, out, size, staging[thread], planes[thread]);
      const bool adds_planes = !at.x.is_one_to_one();
      for_blocks(in, kRows, [&](i64 first, i64 channels) {
        const i64 channel = at.group * in + first;
        const float* weights = transposed.as() + channel * s_.taps() * out;
        for (i64 c = 0; adds_planes && c < channels; ++c) at.x.clear(staging[thread] + c * staged);
        for (const auto& entry : sets) {
          const PlaneSet& set = entry.second;
          // Row i is the gradient of plane i / channels of channel i % channels.
          for_blocks(set.planes.size() * channels, kRows, [&](i64 row, i64 rows) {
            Product product{set.terms, planes[thread], sums[thread], size};
            for (i64 r = 0, i = row; r < rows; ++r, ++i)
              product.weights[r] =
                  weights + (i % channels * s_.taps() + set.taps[i / channels]) * out;
            if (!adds_planes) at.prefetch_for(product, at.x, dx, channel, rows);
            multiply(product, rows, at.runs);
            for (i64 r = 0, i = row; r < rows; ++r, ++i) {
              const float* plane = sums[thread] + r * size;
              float* image = staging[thread] + i % channels * staged;
              adds_planes ? at.x.add_plane(set.planes[i / channels], plane, image)
                          : at.x.store_plane(plane, image, dx, channel + i, epilogue);
            }
          });
        }
        for (i64 c = 0; adds_planes && c < channels; ++c)
          at.x.store(staging[thread] + c * staged, dx, channel + c, epilogue);
      });
    });
  }

  void backward_weight(const Tensor& x, const Tensor& dy, const Destination& dw) const override {
    constexpr i64 kMostRows = PlanarPlan::kGradientRows;
    static constexpr auto kernels = dot_kernels(std::make_index_sequence<kMostRows>());
    const PlanarPlan plan = PlanarPlan::choose(s_, ConvPass::kWeightGradient);
    Terms terms = input_terms(plan);
    const i64 length = terms.size(), padded = round_up(length, 4);
    terms.resize(padded, terms.back());
    const i64 in = s_.group_in(), out = s_.group_out(), size = plan.plane_floats;
    // Each thread sums a fixed range of tiles into its own copy of the gradient, so that the result
    // does not depend on timing.
    const i64 tasks = s_.groups * plan.tiles(),
              cost = cycles(ConvKernel::kPlanar, plan.work) / tasks;
    const i64 parts = part_count(tasks, cost);
    const Scratch planes(in * plan.planes * size, parts), gradients(kMostRows * size, parts);
    const Scratch staging(std::max(plan.x_floats, plan.y_floats) + StridedCopier::kSlack, parts);
    const auto sums = parallel_sums(
        tasks, cost, s_.out_channels * padded, [&](i64 begin, i64 end, i64 part, float* own) {
          Cursor at(s_, plan);
          for (i64 task = begin; task < end; ++task) {
            at.move_to(task, s_.groups);
            load_channels(at.x, at.x_differs, x, at.group, in, plan.planes * size, staging[part],
                          planes[part]);
            if (at.y_differs) std::fill_n(gradients[part], kMostRows * size, 0.f);
            for_blocks(out, kMostRows, [&](i64 first, i64 rows) {
              const i64 channel = at.group * out + first;
              for (i64 r = 0; r < rows; ++r)
                at.y.load(dy, channel + r, staging[part], gradients[part] + r * size);
              kernels[rows - 1](gradients[part], size, planes[part], terms, at.runs,
                                own + channel * padded);
            });
          }
        });
    dw.tensor.write_rows(0, length, s_.out_channels, length, sums.get(), padded, dw.add);
  }

 private:
  // Calls f(cursor, thread index) in parallel for each tile of each group.
  template <class F>
  void for_tiles(const PlanarPlan& plan, F&& f) const {
    share_tasks(s_.groups * plan.tiles(), [&](Tasks& tasks, i64 thread) {
      Cursor cursor(s_, plan);
      for (i64 task; (task = tasks.take(thread)) >= 0;)
        cursor.move_to(task, s_.groups), f(cursor, thread);
    });
  }

  // Copies the current tile of each channel of a group into `planes`, `stride` floats apart.
  static void load_channels(const PlanarCopier& copier, bool clears, const Tensor& from, i64 group,
                            i64 channels, i64 stride, float* staging, float* planes) {
    if (clears) std::fill_n(planes, channels * stride, 0.f);
    for (i64 c = 0; c < channels; ++c)
      copier.load(from, group * channels + c, staging, planes + c * stride);
  }

  // The terms of an output pixel, in the order of an output channel's weights.
  Terms input_terms(const PlanarPlan& plan) const {
    const auto &d = plan.axes[1], &h = plan.axes[2], &w = plan.axes[3];
    const auto shift = [](const PlanarAxis& a, i64 k) { return k / a.planes * a.shift * a.pitch; };
    Terms terms;
    terms.reserve(s_.group_in() * s_.taps() + 4);
    for (i64 i = 0; i < d.kernel; ++i)
      for (i64 j = 0; j < h.kernel; ++j)
        for (i64 k = 0; k < w.kernel; ++k) {
          const i64 plane = (i % d.planes * h.planes + j % h.planes) * w.planes + k % w.planes;
          const i64 pixel = plane * plan.plane_floats + shift(d, i) + shift(h, j) + shift(w, k);
          terms.push_back({int32_t(terms.size()), int32_t(pixel)});
        }
    repeat(terms, s_.group_in(), s_.taps(), plan.planes * plan.plane_floats);
    return terms;
  }

  // Extends the terms of one channel to those of `channels` channels.
  static void repeat(Terms& terms, i64 channels, i64 weight_stride, i64 pixel_stride) {
    for (i64 i = 0, added = (channels - 1) * terms.size(); i < added; ++i)
      terms.push_back(
          {int32_t(terms[i].weight + weight_stride), int32_t(terms[i].pixel + pixel_stride)});
  }

  // The weights with each group's output channels as their last axis, so that the input's gradient,
  // which sums over those channels, reads few cache lines.
  Tensor with_outputs_last(const Tensor& packed) const {
    const i64 out = s_.group_out(), length = s_.group_in() * s_.taps();
    if (out == 1) return packed;
    const Tensor result = Tensor::empty(packed.shape);
    transpose(packed, {out * length, length}, {result}, {out * length, out}, s_.groups, out,
              length);
    return result;
  }

  // Planes of the input that are read by the same number of kernel positions along each axis. Their
  // gradients have the same terms, apart from the first weight, so one register tile can mix them.
  struct PlaneSet {
    Shape planes, taps;  // each plane's index, and its first kernel position
    Terms terms;
  };

  std::map<Triple, PlaneSet> plane_sets(const PlanarPlan& plan) const {
    const auto &d = plan.axes[1], &h = plan.axes[2], &w = plan.axes[3];
    const auto tap = [&](i64 i, i64 j, i64 k) { return (i * h.kernel + j) * w.kernel + k; };
    const auto shift = [](const PlanarAxis& a, i64 n) {
      return (a.halo() - n * a.shift) * a.pitch;
    };
    std::map<Triple, PlaneSet> sets;
    for (i64 plane = 0; plane < plan.planes; ++plane) {
      const i64 i = plane / w.planes / h.planes, j = plane / w.planes % h.planes,
                k = plane % w.planes;
      PlaneSet& set = sets[{d.taps(i), h.taps(j), w.taps(k)}];
      set.planes.push_back(plane), set.taps.push_back(tap(i, j, k));
    }
    for (auto& [counts, set] : sets) {
      for (i64 i = 0; i < counts[0]; ++i)
        for (i64 j = 0; j < counts[1]; ++j)
          for (i64 k = 0; k < counts[2]; ++k)
            set.terms.push_back(
                {int32_t(tap(i * d.planes, j * h.planes, k * w.planes) * s_.group_out()),
                 int32_t(shift(d, i) + shift(h, j) + shift(w, k))});
      repeat(set.terms, s_.group_out(), 1, plan.plane_floats);
    }
    return sets;
  }

  ConvShape s_;
  int dtype_;
};

}  // namespace

std::unique_ptr<Convolver> planar_convolver(const ConvShape& shape, int dtype) {
  return std::make_unique<PlanarConvolver>(shape, dtype);
}

}  // namespace gmp

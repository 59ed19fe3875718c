#include "math/conv/planar_plan.h"

#include <numeric>

#include "core/parallel.h"
#include "math/gemm/multiply.h"

namespace gmp {
namespace {

// The floats that a thread's buffers may hold. Larger ones would also overflow 32-bit offsets.
constexpr double kMostFloats = 1 << 23;

// The number of buffer positions that a run covers, if it spans the axes from `first` on.
i64 run_length(const std::array<PlanarAxis, kAxes>& axes, const std::array<i64, kAxes>& counts,
               int first) {
  i64 length = 1;
  for (int a = first; a < kAxes; ++a) length += (counts[a] - 1) * axes[a].pitch;
  return length;
}

}  // namespace

std::pair<i64, i64> AxisView::filled(i64 plane) const {
  const i64 start = origin + plane * plane_step;
  const i64 first = std::clamp<i64>(ceil_div(begin - start, step), 0, count);
  return {first, std::clamp(ceil_div(end - start, step), first, count)};
}

PlanarPlan PlanarPlan::choose(const ConvShape& shape, ConvPass pass) {
  PlanarPlan best(shape, pass, 0);
  // Unfolding an axis multiplies the input's planes, and removes the halo from the output's. That
  // can pay if the halo is large, or if the input has far fewer channels than the output.
  const bool is_narrow = shape.group_out() >= 4 * shape.group_in();
  int candidates = 0;
  for (int a = 1; a < kAxes; ++a)
    if (3 * best.axes[a].halo() > (is_narrow ? 0 : best.axes[a].out)) candidates |= 1 << a;
  for (int subset = candidates; subset; subset = (subset - 1) & candidates)
    if (const PlanarPlan plan(shape, pass, subset);
        cycles(ConvKernel::kPlanar, plan.work) < cycles(ConvKernel::kPlanar, best.work))
      best = plan;
  return best;
}

PlanarPlan::PlanarPlan(const ConvShape& s, ConvPass pass, int unfolded_axes) : pass_(pass) {
  axes[0] = {s.batch, s.batch, 1, 1, 0, 1};
  for (int a = 1; a < kAxes; ++a) {
    const int i = a - 1;
    PlanarAxis& axis =
        axes[a] = {s.in[i], s.out[i], s.kernel[i], s.stride[i], s.pad[i], s.dilation[i]};
    const i64 common = std::gcd(axis.stride, axis.dilation);
    axis.planes =
        unfolded_axes >> a & 1 ? axis.kernel : std::min(axis.kernel, axis.stride / common);
    axis.shift = axis.dilation / common;
    planes *= axis.planes;
  }
  // Size the tiles so that the planes that one reads fill half of the L2 cache, and so that each
  // thread gets a few tiles. Tiles of the input's gradient overlap, and with many channels, small
  // ones would repeat most of their work. So they get a mebibyte at least.
  const bool is_backward = pass == ConvPass::kInputGradient;
  const i64 room = std::max<i64>(cache_bytes() / 8, is_backward ? 1 << 18 : 0);
  const i64 buffered =
      is_backward ? s.group_out() + kRows * volume(s.stride) : s.group_in() * planes;
  const i64 share = s.groups * s.batch * volume(s.out) / (2 * thread_count());
  const i64 limit = std::clamp<i64>(std::min(room / buffered, share), 8 * kLanes,
                                    pass == ConvPass::kWeightGradient ? 1024 : 2048);
  std::array<i64, kAxes> counts;
  i64 pitch = 1, computed = 1, last_offset = 0;
  for (int a = kAxes; a-- > 0;) {
    PlanarAxis& axis = axes[a];
    AxisView x, y;
    axis.pitch = pitch, axis.tile = axis.out;
    view(axis, 0, x, y);
    const AxisView& source = is_backward ? y : x;
    counts[a] = (is_backward ? x : y).count;
    i64 shared = 0;
    if (const i64 fitting = std::max<i64>(limit / computed, 1); counts[a] <= fitting) {
      // The zeros after one row can double as the zeros before the next.
      const i64 before = source.filled(source.planes - 1).first;
      shared = std::min({axis.halo(), before, source.count - source.filled(0).second});
    } else {
      const i64 size = is_backward ? ceil_div(axis.in, axis.stride) : axis.out;
      axis.tile = ceil_div(size, ceil_div(size, fitting));
      axis.tiles = ceil_div(size, axis.tile);
      const i64 overlap =
          is_backward ? ceil_div((axis.planes - 1) * axis.dilation, axis.stride) : 0;
      counts[a] = std::min(counts[a], axis.tile + overlap);
    }
    const i64 read = (counts[a] - 1) * axis.stride + (axis.kernel - 1) * axis.dilation + 1;
    x_floats *=
        axis.tiles == 1 ? axis.in : std::min(axis.in, is_backward ? axis.tile * axis.stride : read);
    y_floats *= std::min(axis.out, counts[a] + (is_backward ? axis.halo() : 0));
    last_offset += axis.halo() * pitch;
    pitch *= counts[a] + axis.halo() - shared, computed *= counts[a];
  }
  plane_floats = padded_stride(run_length(axes, counts, 0) + last_offset + kLanes);

  // Choose the runs that need the fewest vectors. A run's last vector must not reach the next run.
  i64 fewest = ceil_div(run_length(axes, counts, 0), kLanes) + 1, runs = 1;
  for (int a = 1; a < kAxes; ++a) {
    runs *= counts[a - 1];
    const i64 vectors = ceil_div(run_length(axes, counts, a), kLanes);
    if (vectors * kLanes <= axes[a - 1].pitch && runs * vectors + runs / 2 < fewest)
      fewest = runs * vectors + runs / 2, run_axis_ = a;
  }
  estimate(s, counts);
  const i64 held = is_backward ? s.group_out() : s.group_in() * planes + s.group_out();
  if (double(held) * plane_floats + kRows * x_floats > kMostFloats ||
      s.group_out() * s.group_in() * s.taps() > kMostFloats)
    work.multiplies = INFINITY;
}

void PlanarPlan::view(const PlanarAxis& a, i64 index, AxisView& x, AxisView& y) const {
  const auto clipped = [](i64 origin, i64 end, i64 size, i64 count) {
    const i64 begin = std::clamp<i64>(origin, 0, size);
    return AxisView{begin, std::clamp(end, begin, size), origin, count};
  };
  if (pass_ != ConvPass::kInputGradient) {
    const i64 first = index * a.tile, count = std::min(a.tile, a.out - first);
    const i64 origin = first * a.stride - a.pad;
    const i64 last = origin + (count - 1) * a.stride + (a.kernel - 1) * a.dilation;
    x = clipped(origin, last + 1, a.in, count + a.halo());
    y = clipped(first, first + count, a.out, count);
  } else {
    // Tiles divide the input's gradient, so that no two threads write the same element. A tile
    // computes every position at which any plane overlaps its range.
    const i64 begin = index * a.tile * a.stride;
    const i64 end = index + 1 == a.tiles ? a.in : begin + a.tile * a.stride;
    const i64 first =
        std::max<i64>(ceil_div(begin + a.pad - (a.planes - 1) * a.dilation, a.stride), 0);
    const i64 count =
        std::max<i64>(std::min(a.out + a.halo(), ceil_div(end + a.pad, a.stride)) - first, 1);
    x = {begin, end, first * a.stride - a.pad, count};
    y = clipped(first - a.halo(), first + count, a.out, count + a.halo());
  }
  x.step = a.stride, x.planes = a.planes, x.plane_step = a.dilation;
}

PlanarPlan::Tile PlanarPlan::tile(i64 index) const {
  Tile tile;
  for (int a = kAxes; a-- > 0; index /= axes[a].tiles) {
    view(axes[a], index % axes[a].tiles, tile.x[a], tile.y[a]);
    tile.counts[a] = (pass_ == ConvPass::kInputGradient ? tile.x : tile.y)[a].count;
  }
  return tile;
}

void PlanarPlan::find_runs(const Tile& tile, Runs& runs) const {
  runs.vectors = ceil_div(run_length(axes, tile.counts, run_axis_), kLanes);
  runs.starts.assign(1, 0);
  for (int a = run_axis_; a-- > 0;)
    for (i64 i = 1, inner = runs.starts.size(); i < tile.counts[a]; ++i)
      for (i64 j = 0; j < inner; ++j) runs.starts.push_back(runs.starts[j] + i * axes[a].pitch);
}

void PlanarPlan::estimate(const ConvShape& s, const std::array<i64, kAxes>& counts) {
  const bool is_backward = pass_ == ConvPass::kInputGradient;
  const double tasks = double(s.groups) * tiles(), in = s.group_in(), out = s.group_out();
  const double vectors = ceil_div(run_length(axes, counts, run_axis_), kLanes);
  double runs = 1, x_rows = planes, y_rows = 1;
  for (int a = 0; a < run_axis_; ++a) runs *= counts[a];
  for (int a = 0; a + 1 < kAxes; ++a) {
    x_rows *= counts[a] + (is_backward ? 0 : axes[a].halo());
    y_rows *= counts[a] + (is_backward ? axes[a].halo() : 0);
  }
  // A register tile with few rows or few vectors is limited by its loads, not its multiply-adds.
  const double rows = is_backward ? in * (s.taps() == planes ? planes : 1) : out;
  const double loads = std::ceil(rows / kRows) / rows;
  const double slowdown = std::max(1., 3 * loads) + 1 / (vectors + 1);
  // SSE2 needs four instructions for one multiply-add of a vector.
  work.multiplies = tasks * runs * vectors * in * out * s.taps() * slowdown * (kHasFma ? 1 : 4);
  if (pass_ == ConvPass::kWeightGradient) work.rows = tasks * in * out * s.taps() / 4;

  // Rows that have no padding between them are copied as one.
  const PlanarAxis& width = axes[3];
  const double x_length = counts[3] + (is_backward ? 0 : width.halo());
  const double y_length = counts[3] + (is_backward ? width.halo() : 0);
  const bool is_scalar = x_length < 4 || width.stride > kLanes / 2;
  const double x_moves =
      is_scalar ? x_length * kLanes / 2 : round_up(x_length, kLanes) * width.stride;
  if (!s.is_pointwise()) {
    work.cached = tasks * (in * x_rows * x_moves + out * y_rows * y_length);
    work.rows += tasks * ((x_length > 1) * in * x_rows + (width.halo() > 0) * out * y_rows);
  }
  work.cached += tasks * (in * x_floats + out * y_floats);
  // The last term is for working out the segments, once or twice per pass.
  work.pieces = tasks * (in + out) * counts[0] + 2 * x_rows / counts[0];
  work.streamed = double(s.batch) * (s.in_channels * volume(s.in) + s.out_channels * volume(s.out));
}

}  // namespace gmp

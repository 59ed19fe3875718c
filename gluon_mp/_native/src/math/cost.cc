#include "math/cost.h"

#include "math/conv/planar_plan.h"
#include "math/conv/windows.h"
#include "math/gemm/multiply.h"

namespace gmp {
namespace {

// Cycles per operation, for each ConvKernel. They were fitted to timings of random convolutions on
// an Ice Lake Xeon. Other CPUs differ through the counts, which depend on the SIMD width and on
// whether the CPU multiplies in bfloat16.
constexpr Work kCycles[] = {
    {0.8, 0.2, 0.25, 9, 125},  // kChannelsLast
    {0.76, 0.36, 0.1, 4, 25},  // kPlanar
    {0.76, 2, 2.1, 0, 0},      // kOnednnFloat32
};
// Cycles per element of a transpose between channels-first and channels-last.
constexpr double kTransposeCycles = 1.3;
// Another kernel replaces the channels-last one only if its estimate is this much lower.
constexpr double kMargin = 0.85;
// The same for oneDNN, which also compiles and tests a kernel for each new shape.
constexpr double kFloorMargin = 0.62;
// With this many channels in each group, the channels-last kernels run near the CPU's peak.
constexpr i64 kWideChannels = 32;

double transpose_cycles(i64 batch, i64 channels, const Triple& size) {
  if (channels == 1 || volume(size) == 1) return 0;
  const double lanes = channels <= kLanes / 2 ? channels : round_up(channels, kLanes);
  return kTransposeCycles * batch * lanes * round_up(volume(size), kLanes);
}

// Along one axis, the number of (output, kernel position) pairs that read the image, not padding.
double reads_inside(const ConvShape& s, int axis) {
  i64 reads = 0;
  for (i64 k = 0; k < s.kernel[axis]; ++k) {
    const AxisView view{0, s.in[axis], k * s.dilation[axis] - s.pad[axis], s.out[axis],
                        s.stride[axis]};
    const auto [first, last] = view.filled(0);
    reads += last - first;
  }
  return reads;
}

double elements(const ConvShape& s) {
  return double(s.batch) * (s.in_channels * volume(s.in) + s.out_channels * volume(s.out));
}

// The work of the depthwise, Winograd or im2col kernel, whichever im2col.cc would use.
Work channels_last_work(const ConvShape& s, ConvPass pass, int arithmetic, bool is_exact) {
  const bool is_backward = pass == ConvPass::kInputGradient;
  const Triple& grid = is_backward ? s.in : s.out;
  const double read = is_backward ? s.group_out() : s.group_in();
  const double written = is_backward ? s.group_in() : s.group_out();
  const double pixels = double(s.groups) * s.batch * volume(grid);
  const double vectors = std::ceil(written / kLanes), weights = s.groups * read * written;
  const double phases = is_backward ? volume(s.stride) : 1, taps = s.taps() / phases;
  // A register tile that is one vector wide is limited by its loads.
  const double slowdown = vectors == 1 ? 1.5 : 1;
  Work work;
  work.streamed = elements(s);
  if (s.is_depthwise()) {
    const double blocks = ceil_div(s.groups, kPairLanes);
    work.multiplies = 4 * blocks * s.batch * volume(grid) * taps;
    work.rows = blocks * s.batch * (volume(s.in) + phases * volume(s.out));
    return work;
  }
  if (winograd_is_faster(s, arithmetic) && !(is_exact && pass == ConvPass::kForward)) {
    const double tiles = s.batch * grid[0] * ceil_div(grid[1], 4) * ceil_div(grid[2], 4);
    work.multiplies = 36 * s.groups * tiles * read * vectors * slowdown;
    work.cached = 4 * 36 * (s.groups * tiles * (read + written) + weights * std::ceil(tiles / 96));
    work.pieces = 4 * s.groups * tiles;
    return work;
  }
  // If most reads would be of padding, the kernel splits the grid into boxes that read none.
  const double across =
      reads_inside(s, 2) / (s.kernel[2] * grid[2]) * (is_backward ? s.stride[2] : 1);
  const double inside =
      reads_inside(s, 0) * reads_inside(s, 1) * reads_inside(s, 2) / (taps * volume(grid));
  const bool splits = inside < 0.75 && s.batch * volume(grid) >= 32 * phases;
  const bool is_per_tap = splits && pass == ConvPass::kWeightGradient;
  Triple cuts{1, 1, 1};
  for (int a = 0; a < 3 && splits && !is_per_tap; ++a)
    cuts[a] = std::min(is_backward ? ceil_div(grid[a], s.stride[a]) : grid[a],
                       1 + 2 * (is_backward ? s.kernel[a] - 1 : s.pad[a]) / s.stride[a]);
  const double used = taps * (splits ? inside : 1);
  const double row_length =
      std::max(1., double(grid[2]) / cuts[2] / (is_backward ? s.stride[2] : 1));
  const bool joins = s.groups == 1 && s.dilation[2] == 1 && !is_backward && !splits;
  const double copies = pixels * used / (joins ? s.kernel[2] : 1) * (is_per_tap ? 2 : 1);
  const double edges = splits ? 0 : joins ? 4. * s.pad[2] / s.stride[2] : (1 - across) * row_length;
  const double passes = std::ceil(written / 256);
  const double blocks = std::max(pixels / s.groups / 480, phases * volume(cuts));
  work.multiplies = pixels * used * read * vectors * slowdown / (arithmetic == kBF16 ? 2 : 1);
  work.cached = pixels * used * (read * passes + is_per_tap * written) +
                weights * (blocks * used * (is_backward ? 4 : 1) + 4 * s.taps());
  work.rows = copies * passes + pixels * std::ceil(written / 64);
  work.pieces = s.is_pointwise() ? 0 : copies * passes * (1 + edges) / row_length;
  work.pieces += s.groups * blocks * used + splits * volume(cuts) * s.taps();
  return work;
}

// The work of oneDNN's direct convolution, which skips the kernel positions that read padding.
Work onednn_work(const ConvShape& s, ConvPass pass) {
  const bool is_backward = pass == ConvPass::kInputGradient;
  const double read = is_backward ? s.group_out() : s.group_in();
  const double vectors = ceil_div(is_backward ? s.group_in() : s.group_out(), kLanes);
  const double reads = reads_inside(s, 0) * reads_inside(s, 1) * reads_inside(s, 2);
  Work work;
  work.multiplies = s.groups * s.batch * reads * read * vectors * (vectors == 1 ? 1.5 : 1);
  work.cached = s.groups * read * vectors * kLanes * s.taps();
  work.streamed = elements(s);
  return work;
}

}  // namespace

double cycles(ConvKernel kernel, const Work& work) {
  const Work& rate = kCycles[int(kernel)];
  return work.multiplies * rate.multiplies + work.cached * rate.cached +
         work.streamed * rate.streamed + work.rows * rate.rows + work.pieces * rate.pieces;
}

KernelChoice choose_kernel(const ConvShape& s, ConvPass pass, Layouts layouts, int dtype,
                           ConvPurpose purpose) {
  const std::string forced = forced_engine();
  const bool is_wide = s.is_depthwise() ? s.groups >= kWideChannels
                                        : std::min(s.group_in(), s.group_out()) >= kWideChannels;
  const bool is_ordinary =
      is_wide && !layouts.x_is_first && !layouts.y_is_first && s.kernel[2] <= s.out[2];
  if (s.batch * s.in_channels * s.out_channels * volume(s.in) == 0 ||
      (forced.empty() ? is_ordinary : forced != "planar"))
    return {ConvKernel::kChannelsLast, ""};
  const bool covers_input = s.kernel == s.in && s.pad == Triple{} && s.taps() > 1;
  if (forced.empty() && covers_input && volume(s.out) == 1 &&
      s.groups < s.in_channels * s.taps() / kLanes &&
      (layouts.x_is_first || !is_wide || s.taps() > kWideChannels * 2))
    return {ConvKernel::kFlattened, "its kernel covers the whole input, so it is one matmul"};

  // The cost of transposing the tensors that are channels-last, and those that are channels-first.
  double transposes[2] = {};
  transposes[layouts.x_is_first] += transpose_cycles(s.batch, s.in_channels, s.in);
  transposes[layouts.y_is_first] += transpose_cycles(s.batch, s.out_channels, s.out);
  const ConvShape merged = with_merged_groups(s, purpose);
  const bool is_exact = purpose == ConvPurpose::kExactResult;
  const double usual = cycles(ConvKernel::kChannelsLast,
                              channels_last_work(merged, pass, own_arithmetic(dtype), is_exact));
  const double planar =
      cycles(ConvKernel::kPlanar, PlanarPlan::choose(s, pass).work) + transposes[0];
  KernelChoice choice{ConvKernel::kChannelsLast, ""};
  double best = forced.empty() ? usual + transposes[1] : INFINITY;
  if (planar < kMargin * best) {
    choice = {ConvKernel::kPlanar,
              planar < usual ? "a matmul would be too narrow to fill SIMD vectors"
                             : "transposing to channels-last would cost more than it gains"};
    best = planar;
  }
  // The floor: stock's own kind of kernel, on float32 copies of the rounded operands. It is fast
  // only without dilation, and if the channels fill its vectors.
  if (forced.empty() && std::min(merged.group_in(), merged.group_out()) >= kLanes &&
      volume(s.dilation) == 1 &&
      cycles(ConvKernel::kOnednnFloat32, onednn_work(merged, pass)) + transposes[1] <
          kFloorMargin * best &&
      onednn_accepts(merged, purpose))
    return {ConvKernel::kOnednnFloat32,
            "our 16-bit kernels would be slower than oneDNN's float32 one"};
  return choice;
}

// For the floor in _runtime/launch/floor.py: the estimated cycles of one pass of a convolution,
// with the transposes that its kernel needs.
GMP_EXPORT double gmp_convolution_cycles(const ConvShape* shape, ConvPass pass, bool x_is_first,
                                         bool y_is_first) {
  const ConvShape& s = *shape;
  constexpr ConvPurpose kPurpose = ConvPurpose::kAllPasses;
  const ConvKernel kernel =
      choose_kernel(s, pass, {x_is_first, y_is_first}, kBF16, kPurpose).kernel;
  const bool is_first = kernel == ConvKernel::kPlanar || kernel == ConvKernel::kFlattened;
  const double transposes =
      (x_is_first != is_first) * transpose_cycles(s.batch, s.in_channels, s.in) +
      (y_is_first != is_first) * transpose_cycles(s.batch, s.out_channels, s.out);
  const ConvShape merged = with_merged_groups(s, kPurpose);
  if (kernel == ConvKernel::kFlattened) {
    const double weights = s.out_channels * s.group_in() * s.taps();
    return transposes +
           cycles(ConvKernel::kChannelsLast, {s.batch * weights / kLanes, weights, elements(s)});
  }
  return transposes +
         cycles(kernel, kernel == ConvKernel::kPlanar ? PlanarPlan::choose(s, pass).work
                        : kernel == ConvKernel::kOnednnFloat32
                            ? onednn_work(merged, pass)
                            : channels_last_work(merged, pass, own_arithmetic(kBF16), y_is_first));
}

GMP_EXPORT int gmp_vector_lanes() { return kLanes; }
GMP_EXPORT int gmp_is_engine_forced() { return !forced_engine().empty(); }

bool reads_float32_directly(i64 units, int dtype) {
  // With more units, the GEMM would read the input several times, or be limited by arithmetic.
  const i64 most = dtype == kBF16 && onednn_has_bf16() ? 16 : 256;
  return kHasFma && forced_engine().empty() && units <= most;
}

bool dots_are_faster(ProductShape shape, const Matrices& a, const Matrices& b, int arithmetic) {
  const int dtype = a.tensor.value_dtype();
  if (a.transposed || !b.transposed || dtype != b.tensor.dtype || dtype == kF32) return false;
  // With more rows, it is faster to transpose b. With more columns, a GEMM fills its vectors.
  const i64 most_rows = arithmetic == kBF16 ? std::clamp<i64>(shape.k / 256, 4, 8) : 16;
  const i64 most_columns = kLanes / 2;
  // Each output needs a horizontal sum of a SIMD vector, which only a long k amortizes.
  return (shape.m <= most_rows && shape.k >= 16 * shape.m) ||
         (shape.n <= most_columns && shape.k >= 32 * shape.n + 32);
}

}  // namespace gmp

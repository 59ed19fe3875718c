// Convolution as an implicit GEMM: each block of the im2col matrix is gathered from the image when
// the GEMM needs it. This convolver also dispatches to the Winograd and depthwise kernels.
#include <utility>

#include "core/parallel.h"
#include "math/conv/windows.h"
#include "math/gemm/gemm.h"
#include "math/gemm/panels.h"

namespace gmp {
namespace {

// The im2col matrix of one group, as a GEMM operand: one row per output pixel, and one column per
// kernel position and input channel.
Operand gather(const Windows& windows, const Tensor& image, i64 channels) {
  const auto locate = [&windows, stride = image.shape.back(), channels](const Block& b,
                                                                        Pieces& pieces) {
    const i64 end = b.column + b.columns, step = windows.read_step[2];
    // Without groups, horizontally adjacent kernel positions are contiguous in memory, and are
    // copied as one span. That matters for images with few channels.
    const bool joins = stride == channels;
    for (i64 column = b.column, n; column < end; column += n) {
      Windows::Tap tap = windows.taps[column / channels];
      const i64 first = column % channels, offset = b.batch * channels + first;
      const i64 run = joins && !first ? std::clamp<i64>((end - column) / channels, 1, tap.run) : 1;
      const i64 shift = std::exchange(tap.offset[2], 0), at = column - b.column;
      n = std::min(run * channels - first, end - column);
      windows.for_rows(b.row, b.rows, [&](Windows::Pixel p, i64 row, i64 length) {
        i64 x = std::exchange(p.at[2], 0) * step + shift;
        const i64 line = windows.source(p, tap), size = windows.read_size[2];
        if (line < 0) return pieces.push_back({row, length, at, n, Piece::kZeros, 0});
        // Within one image row the input addresses have a constant stride, so one Piece covers all
        // pixels whose span is clear of the left and right padding.
        for (i64 count; length > 0; length -= count, row += count, x += count * step) {
          const i64 begin = std::max<i64>(x, 0), inside = std::min(x + run, size) - begin;
          count = inside == run ? std::min(length, (size - run - x) / step + 1) : 1;
          if (inside < run) pieces.push_back({row, 1, at, n, Piece::kZeros, 0});
          if (inside > 0)
            pieces.push_back({row, count, at + (begin - x) * channels, n / run * inside,
                              (line + begin) * stride + offset, step * stride});
        }
      });
    }
  };
  return {image, locate};
}

// A channels-last image as a GEMM operand: one row per pixel, and one column per channel of a
// group.
Operand pixels(const Tensor& image, i64 channels) {
  return strided(image, {channels, image.shape.back()});
}

// Like `pixels`, but with rows only for the output pixels of `windows`, which may be a strided
// subset of the image.
Operand scatter(const Windows& windows, const Tensor& image, i64 channels,
                const Epilogue& epilogue) {
  if (windows.grid == windows.write_size) {
    Operand all = pixels(image, channels);
    if (channels == image.shape.back()) all.sums = epilogue.sums;
    return all;
  }
  return {image, [&windows, stride = image.shape.back(), channels](const Block& b, Pieces& pieces) {
            windows.for_rows(b.row, b.rows, [&](const Windows::Pixel& p, i64 row, i64 length) {
              const i64 offset = windows.destination(p) * stride + b.batch * channels + b.column;
              pieces.push_back({row, length, 0, b.columns, offset, windows.write_step[2] * stride});
            });
          }};
}

// Splits the range [begin, begin + count) of a flattened (kernel position, channel) axis at the
// kernel positions. Calls f(kernel position, first channel, channel count, offset in the range) for
// each segment.
template <class F>
void for_taps(i64 begin, i64 count, i64 channels, F&& f) {
  for (i64 i = 0, n; i < count; i += n) {
    const i64 channel = (begin + i) % channels;
    n = std::min(channels - channel, count - i);
    f((begin + i) / channels, channel, n, i);
  }
}

class Im2colConvolver : public Convolver {
 public:
  Im2colConvolver(const ConvShape& shape, int dtype, int arithmetic, ConvPurpose purpose)
      : s_(shape),
        dtype_(dtype),
        arithmetic_(arithmetic),
        winograd_(winograd_is_faster(shape, arithmetic)),
        is_exact_(purpose == ConvPurpose::kExactResult),
        is_inference_(purpose == ConvPurpose::kForwardOnly && arithmetic == kF32),
        has_strips_(purpose == ConvPurpose::kForwardOnly && arithmetic == kBF16 && !winograd_ &&
                    shape.groups == 1 && shape.out_channels >= kTileColumns &&
                    Windows::forward(shape).coverage() == 1) {}

  const char* name() const override {
    return s_.is_depthwise()         ? "depthwise"
           : winograd_ && !is_exact_ ? "winograd"
                                     : gemm_name(arithmetic_);
  }
  std::string layout() const override {
    return has_strips_ ? "strips" : is_matrix() ? "plain" : "im2col";
  }

  // A larger kernel reads each pixel once for each tap, and would repeat the map as often.
  bool map_input(const ChannelMap& map) override {
    if (s_.is_depthwise() || (s_.taps() == 1 && arithmetic_ == kF32)) map_ = map;
    return bool(map_);
  }

  Tensor pack(const Tensor& weight) const override {
    if (has_strips_) return strips(weight);
    if (is_matrix()) return converted(weight, dtype_);
    // Pad rows whose length is a multiple of 256, which would otherwise map to the same cache sets
    // and evict each other.
    const i64 length = s_.out_channels + (s_.out_channels % 256 || s_.is_depthwise() ? 0 : 32);
    const Tensor packed = Tensor::empty({depth(), length}, dtype_);
    transpose(weight, {0, depth()}, {packed}, {0, length}, 1, s_.out_channels, depth());
    return packed;
  }

  void forward(const Tensor& x, const Tensor& packed, const Tensor& y,
               const Epilogue& epilogue) const override {
    if (uses_winograd(y) && keeps_result(winograd(s_, x, packed, y, epilogue), y, epilogue)) return;
    if (s_.is_depthwise()) return depthwise({Windows::forward(s_)}, x, map(), packed, y, epilogue);
    for (const Windows& windows : Windows::forward(s_).without_padding())
      gemm({s_.groups, windows.count(), s_.group_out(), windows.terms(s_.group_in())},
           input_of(windows, x),
           has_strips_   ? in_strips(packed)
           : is_matrix() ? matrix(packed).t()
                         : by_tap_and_input(windows, packed),
           scatter(windows, y, s_.group_out(), epilogue), epilogue, arithmetic_);
  }

  void backward_data(const Tensor& dy, const Tensor& packed, const Tensor& dx,
                     const Epilogue& epilogue) const override {
    if (uses_winograd(dx) &&
        keeps_result(winograd(reversed(), dy, flipped(packed), dx, epilogue), dx, epilogue))
      return;
    std::vector<Windows> phases = Windows::backward(s_);
    // If the stride exceeds the kernel size, some input pixels affect no output. Their gradient is
    // zero, so clear dx and skip those phases.
    const auto is_unreached = [](const Windows& phase) { return phase.taps.empty(); };
    const bool is_plain = !epilogue.bias && !epilogue.bounds;
    if (is_plain && !epilogue.addend && std::any_of(phases.begin(), phases.end(), is_unreached))
      clear(dx);
    if (is_plain && (!epilogue.addend || epilogue.addend.data == dx.data))
      phases.erase(std::remove_if(phases.begin(), phases.end(), is_unreached), phases.end());
    if (s_.is_depthwise()) return depthwise(phases, dy, nullptr, packed, dx, epilogue);
    for (const Windows& phase : phases)
      for (const Windows& part : phase.without_padding())
        gemm({s_.groups, part.count(), s_.group_in(), part.terms(s_.group_out())},
             windows_of(part, dy, s_.group_out()),
             is_matrix() ? matrix(packed) : by_tap_and_output(part, packed),
             scatter(part, dx, s_.group_in(), epilogue), epilogue, arithmetic_);
  }

  void backward_weight(const Tensor& x, const Tensor& dy, const Destination& dw) const override {
    const Windows windows = Windows::forward(s_);
    const Operand outputs = pixels(dy, s_.group_out());
    if (is_matrix())
      return gemm({s_.groups, s_.group_out(), depth(), windows.count()}, outputs.t(),
                  input_of(windows, x), matrix(dw.tensor), Epilogue::into(dw), arithmetic_);
    if (winograd_) return winograd_weight_gradient(s_, x, dy, dw);
    const Destination sums{Tensor::empty({depth(), s_.out_channels})};
    if (s_.is_depthwise())
      depthwise_weight_gradient(windows, x, map(), dy, sums.tensor);
    else if (windows.coverage() == 1)
      sum_taps(windows, x, outputs, sums);
    else
      for (const Windows::Tap& tap : windows.taps) sum_one_tap(windows, tap, x, dy, sums);
    transpose(sums.tensor, {0, s_.out_channels}, dw, {0, depth()}, 1, depth(), s_.out_channels);
  }

 private:
  // Whether to compute `result` with Winograd. A float32 output that must be exact uses direct sums
  // instead.
  bool uses_winograd(const Tensor& result) const {
    return winograd_ && !(is_exact_ && result.dtype == kF32);
  }
  // Whether to keep a Winograd result. Winograd spreads an infinity or a NaN over a whole tile, so
  // a non-finite result is recomputed with direct sums. The exception is a result that was
  // accumulated in place, since the old values are gone.
  static bool keeps_result(bool is_finite, const Tensor& result, const Epilogue& epilogue) {
    return is_finite || epilogue.addend.data == result.data;
  }
  // Whether the weight is used in its original layout, as one matrix per group. That works for 1x1
  // kernels. The forward pass must then transpose it at every call, so inference packs it
  // transposed instead.
  bool is_matrix() const { return s_.taps() == 1 && !s_.is_depthwise() && !is_inference_; }
  Operand matrix(const Tensor& weight) const {
    return strided(weight, {s_.group_out() * depth(), depth()});
  }
  // For inference with bfloat16 arithmetic: packs the weight once in the order in which the GEMM
  // micro-kernel reads it.
  Tensor strips(const Tensor& weight) const {
    const i64 outputs = s_.out_channels, taps = s_.taps();
    const Tensor by_tap = taps == 1 ? weight : Tensor::empty({outputs, depth()}, dtype_);
    if (taps > 1)
      transpose(weight, {depth(), taps}, {by_tap}, {depth(), s_.in_channels}, outputs,
                s_.in_channels, taps);
    const Panels panels(depth(), outputs, dtype_);
    parallel_tasks(ceil_div(outputs, kTileColumns), [&](i64 strip, i64) {
      const i64 column = strip * kTileColumns;
      panels.pack({by_tap, 0, depth(), true},
                  {depth(), column, std::min(kTileColumns, outputs - column)});
    });
    return panels.values();
  }
  // The packed weight as the right operand of the forward GEMM: one row per kernel position of
  // `windows` and input channel.
  Operand by_tap_and_input(const Windows& windows, const Tensor& weight) const {
    return {weight, [this, &windows, length = weight.shape.back()](const Block& b, Pieces& pieces) {
              for_taps(b.row, b.rows, s_.group_in(), [&](i64 tap, i64 channel, i64 n, i64 row) {
                const i64 offset =
                    place(channel, windows.taps[tap].index, b.batch, length) + b.column;
                pieces.push_back({row, n, 0, b.columns, offset, s_.taps() * length});
              });
            }};
  }
  // The packed weight as the right operand of the input gradient's GEMM: one row per kernel
  // position of `windows` and output channel.
  Operand by_tap_and_output(const Windows& windows, const Tensor& weight) const {
    const auto locate = [this, &windows, length = weight.shape.back()](const Block& b,
                                                                       Pieces& pieces) {
      for_taps(b.column, b.columns, s_.group_out(), [&](i64 tap, i64 channel, i64 n, i64 column) {
        const i64 offset = place(b.row, windows.taps[tap].index, b.batch, length) + channel;
        pieces.push_back({0, b.rows, column, n, offset, s_.taps() * length});
      });
    };
    return {weight, locate, true};
  }

  // Computes the weight gradient for the kernel positions in `windows`, as im2col(x)^T @ dy.
  void sum_taps(const Windows& windows, const Tensor& x, const Operand& outputs,
                const Destination& sums) const {
    gemm({s_.groups, windows.terms(s_.group_in()), s_.group_out(), windows.count()},
         mapped(gather(windows, x, s_.group_in())).t(), outputs,
         by_tap_and_input(windows, sums.tensor), {}, arithmetic_);
  }
  // Computes the weight gradient for one kernel position, skipping the output pixels at which it
  // reads zero padding.
  void sum_one_tap(Windows windows, const Windows::Tap& tap, const Tensor& x, const Tensor& dy,
                   const Destination& sums) const {
    const auto [begin, end] = windows.reach(tap);
    windows.taps = {tap};
    const Windows inputs = windows.part(begin, end);
    const Windows outputs{s_.batch, inputs.grid, s_.out, {1, 1, 1}, {}, {}, {}, {{begin, 0, 1}}};
    sum_taps(inputs, x, gather(outputs, dy, s_.group_out()), sums);
  }

  i64 depth() const { return s_.group_in() * s_.taps(); }
  i64 place(i64 channel, i64 tap, i64 group, i64 length) const {
    return (channel * s_.taps() + tap) * length + group * s_.group_out();
  }
  Operand windows_of(const Windows& windows, const Tensor& image, i64 channels) const {
    return s_.is_pointwise() ? pixels(image, channels) : gather(windows, image, channels);
  }
  const ChannelMap* map() const { return map_ ? &*map_ : nullptr; }
  Operand mapped(Operand x) const { return x.map = map(), x; }
  Operand input_of(const Windows& windows, const Tensor& x) const {
    return mapped(windows_of(windows, x, s_.group_in()));
  }

  // At stride 1 the input gradient is itself a convolution of dy, with the kernel flipped and input
  // and output channels swapped. `reversed` gives that convolution's shape, and `flipped` its
  // weight.
  ConvShape reversed() const {
    ConvShape shape = s_;
    std::swap(shape.in, shape.out);
    std::swap(shape.in_channels, shape.out_channels);
    for (int axis = 0; axis < 3; ++axis)
      shape.pad[axis] = (s_.kernel[axis] - 1) * s_.dilation[axis] - s_.pad[axis];
    return shape;
  }
  Tensor flipped(const Tensor& packed) const {
    const i64 taps = s_.taps(), in = s_.in_channels, length = packed.shape.back();
    const Tensor result = Tensor::empty({s_.group_out() * taps, in}, dtype_);
    for (i64 group = 0; group < s_.groups; ++group)
      transpose(packed.from(place(0, taps - 1, group, length)), {-length, taps * length},
                {result.from(group * s_.group_in())}, {in, taps * in}, taps, s_.group_in(),
                s_.group_out());
    return result;
  }

  ConvShape s_;
  int dtype_, arithmetic_;
  bool winograd_, is_exact_, is_inference_, has_strips_;
  std::optional<ChannelMap> map_;
};

}  // namespace

std::unique_ptr<Convolver> im2col_convolver(const ConvShape& shape, int dtype, int arithmetic,
                                            ConvPurpose purpose) {
  return std::make_unique<Im2colConvolver>(shape, dtype, arithmetic, purpose);
}

}  // namespace gmp

// Convolution in fp32 arithmetic on 16-bit tensors: a matrix product whose rows are gathered from
// the image as they are needed.
#include "math/gemm.h"
#include "math/windows.h"

namespace gmp {
namespace {

// The matrix with a row for each window and a column for each tap and channel of one group.
BlockFunction gather(const Windows& windows, const Tensor& image, i64 channels) {
  return [&windows, &image, channels](const Block& b) {
    const i64 stride = image.shape.back(), end = b.column + b.columns;
    // Whole pixels that are read one after another make one span. It serves 3-channel images.
    const bool joins = stride == channels;
    for (i64 column = b.column, n; column < end; column += n) {
      const Windows::Tap* tap = &windows.taps[column / channels];
      const i64 first = column % channels;
      const i64 run = joins && !first ? std::clamp<i64>((end - column) / channels, 1, tap->run) : 1;
      n = std::min(run * channels - first, end - column);
      const i64 offset = b.batch * channels + first;
      float* out = b.values + column - b.column;
      Windows::Pixel p = windows.pixel(b.row);
      // Along an image row the sources are evenly spaced, up to the padding at either end.
      for (i64 row = 0, count; row < b.rows; row += count) {
        const i64 step = windows.read_step[2], from = windows.source(p, *tap);
        const i64 room = windows.read_size[2] - (p.at[2] * step + tap->offset[2] + run - 1);
        count = 1;
        float* to = out + row * b.stride;
        if (from >= 0 && room > 0) {
          count = std::min({b.rows - row, windows.grid[2] - p.at[2], ceil_div(room, step)});
          image.read_rows(from * stride + offset, step * stride, count, n, to, b.stride);
        } else {
          for (i64 i = 0; i < run; ++i) {
            const i64 source = windows.source(p, tap[i]);
            if (source < 0)
              std::fill_n(to + i * channels, n / run, 0.f);
            else
              image.read(source * stride + offset, n / run, to + i * channels);
          }
        }
        p.at[2] += count - 1;
        windows.advance(p);
      }
    }
  };
}

// The matrix with a row for each pixel and a column for each channel of one group.
BlockFunction pixels(const Tensor& image, i64 channels) {
  return [&image, channels](const Block& b) {
    const i64 stride = image.shape.back();
    image.read_rows(b.row * stride + b.batch * channels + b.column, stride, b.rows, b.columns,
                    b.values, b.stride);
  };
}

BlockFunction scatter(const Windows& windows, const Tensor& image, i64 channels,
                      const Epilogue& epilogue) {
  return [&windows, &image, &epilogue, channels](const Block& b) {
    const i64 channel = b.batch * channels + b.column;
    Windows::Pixel p = windows.pixel(b.row);
    const i64 stride = image.shape.back();
    for (i64 row = 0, count; row < b.rows; row += count) {
      count = std::min(b.rows - row, windows.grid[2] - p.at[2]);
      epilogue.write_rows(b.values + row * b.stride, b.stride, count, b.columns, image,
                          windows.destination(p) * stride + channel, windows.write_step[2] * stride,
                          channel);
      p.at[2] += count - 1;
      windows.advance(p);
    }
  };
}

// Calls f(tap, first channel, channels, position) over a range of an axis of taps by channels.
template <class F>
void for_taps(i64 begin, i64 count, i64 channels, F&& f) {
  for (i64 i = 0, n; i < count; i += n) {
    const i64 channel = (begin + i) % channels;
    n = std::min(channels - channel, count - i);
    f((begin + i) / channels, channel, n, i);
  }
}

class WideningConvolver : public Convolver {
 public:
  WideningConvolver(const ConvShape& shape, int dtype)
      : s_(shape), dtype_(dtype), winograd_(winograd_pays(shape)) {}

  const char* name() const override {
    return s_.is_depthwise() ? "depthwise" : winograd_ ? "winograd" : "gemm";
  }
  std::string layout() const override { return "widening"; }

  Tensor pack(const Tensor& weight) const override {
    const Tensor packed = Tensor::empty({depth(), s_.out_channels}, dtype_);
    transpose(weight, {0, depth()}, {packed}, {0, s_.out_channels}, 1, s_.out_channels, depth());
    return packed;
  }

  void forward(const Tensor& x, const Tensor& packed, const Tensor& y,
               const Epilogue& epilogue) const override {
    if (winograd_) return winograd(s_, x, packed, y, epilogue);
    if (s_.is_depthwise()) return depthwise(Windows::forward(s_), x, packed, y, epilogue);
    for (const Windows& windows : Windows::forward(s_).without_padding()) {
      const auto weights = [&](const Block& b) {
        for_taps(b.row, b.rows, s_.group_in(), [&](i64 tap, i64 channel, i64 n, i64 row) {
          packed.read_rows(place(channel, windows.taps[tap].index, b.batch) + b.column,
                           s_.taps() * s_.out_channels, n, b.columns, b.values + row * b.stride,
                           b.stride);
        });
      };
      gemm(s_.groups, windows.count(), s_.group_out(), windows.taps.size() * s_.group_in(),
           {false, windows_of(windows, x, s_.group_in())}, {true, weights},
           scatter(windows, y, s_.group_out(), epilogue));
    }
  }

  void backward_data(const Tensor& dy, const Tensor& packed, const Tensor& dx,
                     const Epilogue& epilogue) const override {
    if (winograd_) return winograd(reversed(), dy, flipped(packed), dx, epilogue);
    for (const Windows& phase : Windows::backward(s_)) {
      if (phase.taps.empty() && epilogue.addend.data == dx.data && !epilogue.bias) continue;
      if (s_.is_depthwise())
        depthwise(phase, dy, packed, dx, epilogue);
      else
        for (const Windows& part : phase.without_padding())
          backward_part(part, dy, packed, dx, epilogue);
    }
  }

  void backward_weight(const Tensor& x, const Tensor& dy, const Target& dw) const override {
    const Windows windows = Windows::forward(s_);
    const Operand inputs{true, windows_of(windows, x, s_.group_in())};
    const Operand outputs{true, pixels(dy, s_.group_out())};
    if (s_.taps() == 1 && !s_.is_depthwise())
      return gemm(s_.groups, s_.group_out(), depth(), windows.count(), outputs, inputs,
                  [&](const Block& b) {
                    dw.tensor.write_rows((b.batch * s_.group_out() + b.row) * depth() + b.column,
                                         depth(), b.rows, b.columns, b.values, b.stride, dw.add);
                  });
    const Target sums{Tensor::empty({depth(), s_.out_channels})};
    if (winograd_)
      winograd_weight_gradient(s_, x, dy, sums.tensor);
    else if (s_.is_depthwise())
      depthwise_weight_gradient(windows, x, dy, sums.tensor);
    else if (windows.coverage() == 1)
      sum_taps(windows, x, outputs, sums);
    else
      for (const Windows::Tap& tap : windows.taps) sum_one_tap(windows, tap, x, dy, sums);
    transpose(sums.tensor, {0, s_.out_channels}, dw, {0, depth()}, 1, depth(), s_.out_channels);
  }

 private:
  void backward_part(const Windows& windows, const Tensor& dy, const Tensor& packed,
                     const Tensor& dx, const Epilogue& epilogue) const {
    const auto weights = [&](const Block& b) {
      for_taps(b.column, b.columns, s_.group_out(), [&](i64 tap, i64 channel, i64 n, i64 column) {
        packed.read_rows(place(b.row, windows.taps[tap].index, b.batch) + channel,
                         s_.taps() * s_.out_channels, b.rows, n, b.values + column, b.stride);
      });
    };
    gemm(s_.groups, windows.count(), s_.group_in(), windows.taps.size() * s_.group_out(),
         {false, windows_of(windows, dy, s_.group_out())}, {false, weights},
         scatter(windows, dx, s_.group_in(), epilogue));
  }

  // The weight gradient of the windows' taps.
  void sum_taps(const Windows& windows, const Tensor& x, const Operand& outputs,
                const Target& sums) const {
    const auto write = [&](const Block& b) {
      for_taps(b.row, b.rows, s_.group_in(), [&](i64 tap, i64 channel, i64 n, i64 row) {
        sums.tensor.write_rows(place(channel, windows.taps[tap].index, b.batch) + b.column,
                               s_.taps() * s_.out_channels, n, b.columns, b.values + row * b.stride,
                               b.stride, false);
      });
    };
    gemm(s_.groups, windows.taps.size() * s_.group_in(), s_.group_out(), windows.count(),
         {true, gather(windows, x, s_.group_in())}, outputs, write);
  }
  // The same for one tap, over only the pixels at which it reads the image.
  void sum_one_tap(Windows windows, const Windows::Tap& tap, const Tensor& x, const Tensor& dy,
                   const Target& sums) const {
    const auto [begin, end] = windows.reach(tap);
    windows.taps = {tap};
    const Windows inputs = windows.part(begin, end);
    const Windows outputs{s_.batch, inputs.grid, s_.out, {1, 1, 1}, {}, {}, {}, {{begin, 0, 1}}};
    sum_taps(inputs, x, {true, gather(outputs, dy, s_.group_out())}, sums);
  }

  i64 depth() const { return s_.group_in() * s_.taps(); }
  i64 place(i64 channel, i64 tap, i64 group) const {
    return (channel * s_.taps() + tap) * s_.out_channels + group * s_.group_out();
  }
  BlockFunction windows_of(const Windows& windows, const Tensor& image, i64 channels) const {
    return s_.is_pointwise() ? pixels(image, channels) : gather(windows, image, channels);
  }

  // At stride 1 the backward pass is a convolution, with the kernel flipped and its sides swapped.
  ConvShape reversed() const {
    ConvShape shape = s_;
    std::swap(shape.in, shape.out);
    std::swap(shape.in_channels, shape.out_channels);
    for (int axis = 0; axis < 3; ++axis)
      shape.pad[axis] = (s_.kernel[axis] - 1) * s_.dilation[axis] - s_.pad[axis];
    return shape;
  }
  Tensor flipped(const Tensor& packed) const {
    const i64 taps = s_.taps(), in = s_.in_channels, out = s_.out_channels;
    const Tensor result = Tensor::empty({s_.group_out() * taps, in}, dtype_);
    for (i64 group = 0; group < s_.groups; ++group) {
      Tensor last_tap = packed, part = result;
      last_tap.data += place(0, taps - 1, group) * width(dtype_);
      part.data += group * s_.group_in() * width(dtype_);
      transpose(last_tap, {-out, taps * out}, {part}, {in, taps * in}, taps, s_.group_in(),
                s_.group_out());
    }
    return result;
  }

  ConvShape s_;
  int dtype_;
  bool winograd_;
};

}  // namespace

std::unique_ptr<Convolver> widening_convolver(const ConvShape& shape, int dtype) {
  return std::make_unique<WideningConvolver>(shape, dtype);
}

}  // namespace gmp

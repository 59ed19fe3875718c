// The index arithmetic of convolutions: which input pixels are read for each output pixel.
#pragma once

#include "math/products.h"

namespace gmp {

// A grid of output pixels that all read the same pattern of input offsets, called taps (one per
// kernel position). A forward pass is one such grid. The backward pass of a strided convolution is
// one grid for each phase, that is, each value of position modulo stride.
struct Windows {
  struct Tap {
    Triple offset;
    i64 index;  // the tap's flat index in the convolution's kernel
    i64 run;    // how many consecutive taps, starting with this one, read adjacent pixels
  };
  struct Pixel {
    i64 image;
    Triple at;
  };

  i64 batch;
  Triple grid;
  Triple read_size, read_step;
  Triple write_size, write_step, write_start;
  std::vector<Tap> taps;

  static Windows forward(const ConvShape& shape);
  static std::vector<Windows> backward(const ConvShape& shape);

  // The [begin, end) box of output pixels for which this tap reads the image rather than the zero
  // padding.
  std::pair<Triple, Triple> reach(const Tap& tap) const;
  // Restricts the grid to the box [begin, end), and keeps only the taps that never read padding in
  // that box.
  Windows part(const Triple& begin, const Triple& end) const;
  // The fraction of all reads that hit the image rather than the zero padding; it is low for small
  // images and large dilations. Returns 1 if skipping the padding would not save enough to be
  // worthwhile.
  double coverage() const;
  // Splits the grid into boxes that read no zero padding. Returns the grid unsplit if `coverage()`
  // is 1.
  std::vector<Windows> without_padding() const;

  i64 count() const { return batch * volume(grid); }
  i64 terms(i64 channels) const { return taps.size() * channels; }
  Pixel pixel(i64 index) const {
    return {index / volume(grid),
            {index / (grid[1] * grid[2]) % grid[0], index / grid[2] % grid[1], index % grid[2]}};
  }
  // Splits the output pixels [first, first + count) into segments that lie within one row of the
  // grid. Calls f(the segment's first pixel, its index relative to `first`, its length) for each.
  template <class F>
  void for_rows(i64 first, i64 count, F&& f) const {
    for (i64 done = 0, length; done < count; done += length) {
      const Pixel p = pixel(first + done);
      length = std::min(count - done, grid[2] - p.at[2]);
      f(p, done, length);
    }
  }
  // The flat index of the input pixel that `tap` reads for output pixel p, or -1 if it reads the
  // zero padding.
  GMP_INLINE i64 source(const Pixel& p, const Tap& tap) const {
    i64 index = p.image;
#pragma GCC unroll 3
    for (int axis = 0; axis < 3; ++axis) {
      const i64 at = p.at[axis] * read_step[axis] + tap.offset[axis];
      if (uint64_t(at) >= uint64_t(read_size[axis])) return -1;
      index = index * read_size[axis] + at;
    }
    return index;
  }
  GMP_INLINE i64 destination(const Pixel& p) const {
    i64 index = p.image;
#pragma GCC unroll 3
    for (int axis = 0; axis < 3; ++axis)
      index = index * write_size[axis] + p.at[axis] * write_step[axis] + write_start[axis];
    return index;
  }
};

// The depthwise and Winograd kernels, which im2col.cc calls. Their weights and weight gradients
// have the layout [in / groups][kernel][out], with output channels contiguous. A weight's rows may
// be padded.

// `phases` is a forward pass, or phases of a backward pass. `map` is applied to `in` or to x as it
// is read, unless it is null.
void depthwise(const std::vector<Windows>& phases, const Tensor& in, const ChannelMap* map,
               const Tensor& weight, const Tensor& out, const Epilogue& epilogue);
void depthwise_weight_gradient(const Windows& windows, const Tensor& x, const ChannelMap* map,
                               const Tensor& dy, const Tensor& dw);

bool winograd_is_faster(const ConvShape& shape, int arithmetic);
// Runs a Winograd convolution, and returns whether all outputs were finite. If not, an infinity or
// a NaN has also contaminated the other outputs of its tile.
bool winograd(const ConvShape& shape, const Tensor& x, const Tensor& weight, const Tensor& y,
              const Epilogue& epilogue);
void winograd_weight_gradient(const ConvShape& shape, const Tensor& x, const Tensor& dy,
                              const Destination& dw);

}  // namespace gmp

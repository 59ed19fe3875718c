// The geometry of a planar convolution (planar.cc): how it tiles the image, and how it lays out
// each tile in a float32 buffer so that every kernel position is a constant offset.
#pragma once

#include "math/cost.h"

namespace gmp {

// The axes are the batch, the depth, the height and the width.
constexpr int kAxes = 4;

// How one axis of a tensor maps to the buffer. Position i of plane p holds the tensor's index
// origin + i * step + p * plane_step if that is within [begin, end), and zero otherwise.
struct AxisView {
  i64 begin, end, origin, count;
  i64 step = 1, planes = 1, plane_step = 0;

  // The [first, last) positions of a plane that hold elements of the tensor.
  std::pair<i64, i64> filled(i64 plane) const;
};
using TensorView = std::array<AxisView, kAxes>;

// One axis of the convolution. Its input is split into `planes` subsampled copies: kernel position
// k reads plane k % planes, shifted by (k / planes) * shift. With one plane per phase of the
// stride, that turns any convolution into one of stride 1. With one plane per kernel position it is
// im2col along this axis, which is better if the kernel is much wider than the output.
struct PlanarAxis {
  i64 in, out, kernel, stride, pad, dilation;
  i64 planes = 1, shift = 1;
  i64 tile = 1, tiles = 1;  // the size of a tile in buffer positions, and the number of tiles
  i64 pitch = 1;            // the distance in the buffer between neighbours along this axis

  i64 taps(i64 plane) const { return ceil_div(kernel - plane, planes); }
  // The extra positions that a tile reads beyond those that it computes.
  i64 halo() const { return (taps(0) - 1) * shift; }
};

class PlanarPlan {
 public:
  // The cheapest plan for this pass.
  static PlanarPlan choose(const ConvShape& shape, ConvPass pass);

  // The part of the input and of the output (or of their gradients) that one tile covers.
  struct Tile {
    TensorView x, y;
    std::array<i64, kAxes> counts;  // the positions to compute along each axis
  };
  Tile tile(i64 index) const;
  i64 tiles() const { return axes[0].tiles * axes[1].tiles * axes[2].tiles * axes[3].tiles; }

  // The positions to compute, as contiguous runs of equal length. Runs also cover small gaps
  // between rows, whose results are ignored.
  struct Runs {
    Shape starts;
    i64 vectors;
  };
  void find_runs(const Tile& tile, Runs& runs) const;

  std::array<PlanarAxis, kAxes> axes;
  i64 planes = 1;                  // of each input channel, over all axes
  i64 plane_floats = 0;            // the size of one plane in the buffer
  i64 x_floats = 1, y_floats = 1;  // the most elements of one channel that a tile covers
  Work work;

  // The most rows (output channels) and vectors of the register tile.
  static constexpr i64 kRows = 6, kVectors = 4;
  // With 16 registers, a tile has at most 12 sums.
  static constexpr i64 vectors_for(i64 rows) {
    return kLanes > 8 ? kVectors : std::min(kVectors, 12 / rows);
  }
  // The weight gradient's register tile is this many output channels by four weights.
  static constexpr i64 kGradientRows = kLanes > 8 ? 6 : 3;

 private:
  PlanarPlan(const ConvShape& shape, ConvPass pass, int unfolded_axes);
  void view(const PlanarAxis& axis, i64 index, AxisView& x, AxisView& y) const;
  void estimate(const ConvShape& shape, const std::array<i64, kAxes>& counts);

  ConvPass pass_;
  int run_axis_ = 0;  // the outermost axis that a run spans
};

}  // namespace gmp

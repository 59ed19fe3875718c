// Copies one channel of a tile between a channels-first tensor and the planes of a PlanarPlan.
//
// Each copy has two stages. The tile's part of the tensor is converted to or from a dense float32
// "staging" array in long spans. Short or strided segments then move between that and the planes.
#pragma once

#include "math/conv/planar_plan.h"
#include "math/conv/strided.h"

namespace gmp {

class PlanarCopier {
 public:
  // For a tensor of `channels` channels and spatial size `size`, whose width is read at `step`.
  PlanarCopier(const PlanarPlan& plan, i64 channels, const Triple& size, i64 step);

  // Moves on to another tile. Returns true if its padding differs from the previous tile's, in
  // which case the planes that `load` fills must be cleared first.
  bool move_to(const TensorView& view);

  // The offset in the tensor of the tile's first element in this channel.
  i64 offset(i64 channel) const { return corner_ + channel * channel_stride_; }

  // Fills a channel's planes from the tensor, and leaves their padding untouched.
  void load(const Tensor& from, i64 channel, float* staging, float* planes) const;

  // Whether a single plane holds every element of the tile, so that `store_plane` can be used.
  bool is_one_to_one() const { return is_one_to_one_; }
  // Writes that plane to the tensor, through the epilogue.
  void store_plane(const float* plane, float* staging, const Tensor& to, i64 channel,
                   const Epilogue& epilogue) const;

  // Otherwise, planes overlap or leave gaps: clear the staging array, add each plane, and store.
  void clear(float* staging) const { std::fill_n(staging, images() * staged_, 0.f); }
  void add_plane(i64 index, const float* plane, float* staging) const;
  void store(const float* staging, const Tensor& to, i64 channel, const Epilogue& epilogue) const;

 private:
  i64 images() const { return view_[0].count; }
  // Writes one image's elements, in staging order, to the tensor.
  void store_image(const float* values, const Tensor& to, i64 image, i64 channel,
                   const Epilogue& epilogue) const;
  // The spans and segments are those of the tile's first image. The others differ by an offset.
  void find_spans();
  void find_segments(const std::array<i64, kAxes>& plane);

  struct Span {
    i64 tensor, staging, count;
  };
  struct Segment {
    i64 staging, step, plane, count;
  };

  const PlanarPlan& plan_;
  const StridedCopier strided_;
  const i64 channel_stride_;
  const std::array<i64, kAxes> strides_;  // of the tensor
  TensorView view_{};                     // with each axis's `begin` moved to 0
  i64 corner_ = 0, staged_ = 0;           // the tile's offset, and its elements per image
  // The whole tile, in the staging array's order; and the rows of it that any plane reads.
  std::vector<Span> spans_, read_spans_;
  std::vector<Segment> segments_;
  Shape ends_;  // for each plane, the end of its segments
  bool is_one_to_one_ = false;
};

}  // namespace gmp

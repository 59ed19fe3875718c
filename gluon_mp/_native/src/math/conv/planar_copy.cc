#include "math/conv/planar_copy.h"

#include <algorithm>

namespace gmp {
namespace {

// The hardware prefetcher cannot guess the jump from one channel to the next, so ask for the first
// cache lines there.
void prefetch(const Tensor& tensor, i64 offset, i64 count) {
  const i64 bytes = width(tensor.dtype);
  for (i64 at = 0; at < std::min<i64>(count * bytes, 1024); at += 64)
    __builtin_prefetch(tensor.data + offset * bytes + at, 0, 2);
}

// Whether any plane may hold this index. A stride that is larger than the kernel skips some.
bool is_read(const AxisView& view, i64 index) {
  for (i64 plane = 0; plane < view.planes; ++plane)
    if ((index - view.origin - plane * view.plane_step) % view.step == 0) return true;
  return false;
}

template <class T, class Rounding>
void finish(const float* sums, i64 n, float bias, const T* addend, Bounds bounds, T* to) {
  for_lanes(n, [=, is_bounded = bool(bounds)](i64 i, i64 m) {
    Vec v = rounded<Rounding>(load(sums + i) + bias);
    if (addend) v += load(addend + i, m);
    store(to + i, is_bounded ? bounds.apply(v) : v, m);
  });
}

}  // namespace

PlanarCopier::PlanarCopier(const PlanarPlan& plan, i64 channels, const Triple& size, i64 step)
    : plan_(plan),
      strided_(step),
      channel_stride_(volume(size)),
      strides_{channels * volume(size), size[1] * size[2], size[2], 1} {}

bool PlanarCopier::move_to(const TensorView& view) {
  bool differs = false;
  corner_ = 0;
  for (int a = 0; a < kAxes; ++a) {
    AxisView moved = view[a];
    corner_ += moved.begin * strides_[a];
    moved.end -= moved.begin, moved.origin -= moved.begin, moved.begin = 0;
    const AxisView& old = view_[a];
    differs |= moved.end != old.end || moved.origin != old.origin || moved.count != old.count;
    view_[a] = moved;
  }
  if (!differs) return false;
  find_spans();
  segments_.clear(), ends_.clear();
  for (i64 d = 0; d < view_[1].planes; ++d)
    for (i64 h = 0; h < view_[2].planes; ++h)
      for (i64 w = 0; w < view_[3].planes; ++w) find_segments({0, d, h, w});
  i64 copied = 0;
  for (const Segment& segment : segments_) copied += segment.count;
  is_one_to_one_ = ends_.size() == 1 && copied == staged_;
  return true;
}

void PlanarCopier::find_spans() {
  spans_.clear(), read_spans_.clear(), staged_ = 0;
  const auto append = [&](std::vector<Span>& spans, i64 offset, i64 length) {
    if (spans.empty() || spans.back().tensor + spans.back().count != offset)
      spans.push_back({offset, staged_, 0});
    spans.back().count += length;
  };
  for (i64 d = 0, length = view_[3].end; length && d < view_[1].end; ++d)
    for (i64 h = 0; h < view_[2].end; ++h, staged_ += length) {
      const i64 offset = d * strides_[1] + h * strides_[2];
      append(spans_, offset, length);
      // Skipping a short row would cost more than reading it.
      if (length < 2 * kLanes || (is_read(view_[1], d) && is_read(view_[2], h)))
        append(read_spans_, offset, length);
    }
}

void PlanarCopier::find_segments(const std::array<i64, kAxes>& plane) {
  const auto [front, back] = view_[1].filled(plane[1]);
  const auto [top, bottom] = view_[2].filled(plane[2]);
  const auto [left, right] = view_[3].filled(plane[3]);
  const auto index = [&](int a, i64 position) {
    return view_[a].origin + plane[a] * view_[a].plane_step + position * view_[a].step;
  };
  const size_t first = segments_.size();
  for (i64 d = front, count = right - left; count && d < back; ++d)
    for (i64 h = top; h < bottom; ++h) {
      const i64 row = index(1, d) * view_[2].end + index(2, h);
      const Segment next{row * view_[3].end + index(3, left), view_[3].step,
                         d * plan_.axes[1].pitch + h * plan_.axes[2].pitch + left, count};
      // Extend the previous segment if this one continues it on both sides. Rows of one element
      // thus become a single segment that runs down a column.
      if (Segment* last = segments_.size() > first ? &segments_.back() : nullptr;
          last && last->plane + last->count == next.plane) {
        if (last->count == 1) last->step = next.staging - last->staging;
        if (last->staging + last->count * last->step == next.staging) {
          last->count += count;
          continue;
        }
      }
      segments_.push_back(next);
    }
  ends_.push_back(segments_.size());
}

void PlanarCopier::load(const Tensor& from, i64 channel, float* staging, float* planes) const {
  const bool is_direct = is_one_to_one_ && segments_.size() == 1;
  for (i64 image = 0; image < images(); ++image, planes += plan_.axes[0].pitch) {
    const i64 offset = corner_ + image * strides_[0] + channel * channel_stride_;
    float* to = is_direct ? planes + segments_[0].plane : staging;
    for (const Span& span : read_spans_) {
      prefetch(from, offset + channel_stride_ + span.tensor, span.count);
      from.read(offset + span.tensor, span.count, to + span.staging);
    }
    if (is_direct) continue;
    // A plane is filled in ascending order, so the zeros after one segment never overwrite another.
    const Segment* s = segments_.data();
    to = planes;
    for (i64 end : ends_) {
      for (const Segment* last = segments_.data() + end; s < last; ++s)
        strided_.gather(staging + s->staging, s->step, s->count, to + s->plane);
      to += plan_.plane_floats;
    }
  }
}

void PlanarCopier::store_plane(const float* plane, float* staging, const Tensor& to, i64 channel,
                               const Epilogue& epilogue) const {
  const bool is_direct = segments_.size() == 1;
  for (i64 image = 0; image < images(); ++image, plane += plan_.axes[0].pitch) {
    if (!is_direct)
      for (const Segment& s : segments_)
        strided_.gather(plane + s.plane, 1, s.count, staging + s.staging);
    store_image(is_direct ? plane + segments_[0].plane : staging, to, image, channel, epilogue);
  }
}

void PlanarCopier::add_plane(i64 index, const float* plane, float* staging) const {
  const Segment *first = segments_.data() + (index ? ends_[index - 1] : 0),
                *last = segments_.data() + ends_[index];
  for (i64 image = 0; image < images(); ++image, plane += plan_.axes[0].pitch, staging += staged_)
    for (const Segment* s = first; s < last; ++s)
      strided_.add(plane + s->plane, s->step, s->count, staging + s->staging);
}

void PlanarCopier::store(const float* staging, const Tensor& to, i64 channel,
                         const Epilogue& epilogue) const {
  for (i64 image = 0; image < images(); ++image)
    store_image(staging + image * staged_, to, image, channel, epilogue);
}

void PlanarCopier::store_image(const float* values, const Tensor& to, i64 image, i64 channel,
                               const Epilogue& epilogue) const {
  const float bias = epilogue.bias ? epilogue.bias[channel] : 0;
  with_storage(to, [&](auto tag, auto rounding) {
    using T = decltype(tag);
    for (const Span& span : spans_) {
      const i64 offset = corner_ + image * strides_[0] + channel * channel_stride_ + span.tensor;
      prefetch(to, offset + channel_stride_, span.count);
      finish<T, decltype(rounding)>(values, span.count, bias,
                                    epilogue.addend ? epilogue.addend.as<T>() + offset : nullptr,
                                    epilogue.bounds, to.as<T>() + offset);
      values += span.count;
    }
  });
}

}  // namespace gmp

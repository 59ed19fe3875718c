#include "math/channel_fusion.h"

#include "core/parallel.h"

namespace gmp {

ChannelSums::ChannelSums(const Tensor& tensor, const Tensor& also_read, Summer summer)
    : also_read(also_read),
      data_(tensor.data),
      dtype_(tensor.dtype),
      channels_(tensor.shape.back()),
      padded_(round_up(channels_, kPairLanes)),
      missing_pixels_(product(tensor.shape, 0, tensor.shape.size() - 1)),
      summer_(std::move(summer)),
      totals_(2 * padded_) {}

bool ChannelSums::start(const Tensor& out, i64 pixels, i64 slots, i64 slot_pixels) {
  // A slot is summed in float32, so the limit keeps the rounding error independent of the image.
  constexpr i64 kMostPixels = 2048;
  if (out.data != data_ || out.shape.back() != channels_ || slot_pixels > kMostPixels) return false;
  add_slots();
  slots_ = Tensor::empty({slots, 2 * padded_});
  missing_pixels_ -= pixels;
  return true;
}

void ChannelSums::add_slots() {
  if (!slots_) return;
  const i64 length = 2 * padded_;
  const auto sums = parallel_sums<double>(slots_.shape[0], length / 4, length,
                                          [&](i64 begin, i64 end, i64, double* own) {
                                            for (i64 slot = begin; slot < end; ++slot) {
                                              const float* row = slots_.as() + slot * length;
#pragma omp simd
                                              for (i64 i = 0; i < length; ++i) own[i] += row[i];
                                            }
                                          });
  add_padded(totals_.data(), sums.get(), length);
  slots_ = {};
}

std::optional<ChannelSums::Totals> ChannelSums::totals() {
  if (missing_pixels_ != 0) return std::nullopt;
  add_slots();
  Totals result;
  with_type(dtype_, [&](auto tag) {
    for (int k = 0; k < 2; ++k) {
      result[k].resize(channels_);
      for (i64 c = 0; c < channels_; ++c)
        result[k][c] = totals_[k * padded_ + paired<decltype(tag)>(c)];
    }
  });
  return result;
}

}  // namespace gmp

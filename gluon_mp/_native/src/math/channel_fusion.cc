#include "math/channel_fusion.h"

#include "core/parallel.h"

namespace gmp {

ChannelSums::ChannelSums(const Tensor& tensor, const Tensor& also_read, Summer summer)
    : also_read(also_read),
      data_(tensor.data),
      dtype_(tensor.dtype),
      channels_(tensor.shape.back()),
      padded_(round_up(channels_, kPairLanes)),
      summer_(std::move(summer)) {}

bool ChannelSums::start(const Tensor& out, i64 slots, i64 slot_pixels) {
  // A slot is summed in float32, so the limit keeps the rounding error independent of the image.
  constexpr i64 kMostPixels = 2048;
  if (out.data != data_ || out.shape.back() != channels_ || slot_pixels > kMostPixels) return false;
  slots_ = Tensor::empty({slots, 2 * padded_});
  return true;
}

std::optional<ChannelSums::Totals> ChannelSums::totals() const {
  if (!slots_) return std::nullopt;
  const i64 length = 2 * padded_;
  const auto sums = parallel_sums<double>(slots_.shape[0], length / 4, length,
                                          [&](i64 begin, i64 end, i64, double* own) {
                                            for (i64 slot = begin; slot < end; ++slot) {
                                              const float* row = slots_.as() + slot * length;
#pragma omp simd
                                              for (i64 i = 0; i < length; ++i) own[i] += row[i];
                                            }
                                          });
  Totals result;
  with_type(dtype_, [&](auto tag) {
    for (int k = 0; k < 2; ++k) {
      result[k].resize(channels_);
      for (i64 c = 0; c < channels_; ++c)
        result[k][c] = sums[k * padded_ + paired<decltype(tag)>(c)];
    }
  });
  return result;
}

}  // namespace gmp

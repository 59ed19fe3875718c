// cuDNN's BatchNorm, computed on the host, with the argument checks that its documentation lists.
//
// CUDA_STAND_IN_FAULT makes the calls on NHWC data misbehave:
//
//   declines        they return CUDNN_STATUS_NOT_SUPPORTED
//   declines_large  the backward pass does so for batches of over 16
//   output          the output is 10% too large
//   statistics      the running variance is not updated
//   gradient        the ReLU passes every gradient
//   hides_overflow  an infinite gradient counts as zero
//   spends_reserve  the backward pass erases the reserve space, so it cannot be repeated
#include <algorithm>
#include <cmath>
#include <cstring>
#include <vector>

#include "stand_in.h"

namespace {

using Tensor = cudnnTensorDescriptor_t;
constexpr size_t kWorkspaceBytes = 4096;

bool has_fault(const char* name) {
  const char* fault = std::getenv("CUDA_STAND_IN_FAULT");
  return fault && !std::strcmp(fault, name);
}

size_t size_of(Tensor x) { return size_t(x->sizes[0]) * x->sizes[1] * x->sizes[2] * x->sizes[3]; }
float scalar(const void* pointer) { return *static_cast<const float*>(pointer); }
Floats values(Tensor x, const void* data) { return {data, x->dtype == CUDNN_DATA_HALF}; }
Floats vector(const void* data) { return {data, false}; }

// Calls `visit(index, channel)` for every element.
template <class Visit>
void for_each(Tensor x, const Visit& visit) {
  const size_t channels = x->sizes[1], run = x->is_channels_last ? 1 : x->sizes[2] * x->sizes[3];
  for (size_t i = 0, size = size_of(x); i < size;)
    for (size_t c = 0; c < channels; ++c)
      for (const size_t end = i + run; i < end; ++i) visit(i, c);
}

// The mean of `term(index, channel)` in each channel.
template <class Term>
std::vector<double> means(Tensor x, const Term& term) {
  std::vector<double> sums(x->sizes[1]);
  for_each(x, [&](size_t i, size_t c) { sums[c] += term(i, c); });
  for (double& sum : sums) sum /= size_of(x) / x->sizes[1];
  return sums;
}

// Sets out[i] = weight * value + old_weight * out[i]. A zero `old_weight` ignores a NaN in out[i].
void blend(Floats out, size_t i, double value, double weight, double old_weight) {
  out.set(i, weight * value + (old_weight ? old_weight * out[i] : 0));
}

struct Statistics {
  std::vector<double> mean, variance, inverse_deviation;

  Statistics(Tensor t, Floats x, double epsilon) {
    mean = means(t, [&](size_t i, size_t) { return x[i]; });
    variance = means(t, [&](size_t i, size_t c) { return (x[i] - mean[c]) * (x[i] - mean[c]); });
    for (const double v : variance) inverse_deviation.push_back(1 / std::sqrt(v + epsilon));
  }

  Statistics(Tensor t, const float* saved_mean, const float* saved_inverse)
      : mean(saved_mean, saved_mean + t->sizes[1]),
        inverse_deviation(saved_inverse, saved_inverse + t->sizes[1]) {}

  double normalize(float x, size_t c) const { return (x - mean[c]) * inverse_deviation[c]; }
};

// Computes the batch's statistics, saves them, and updates the running ones.
Statistics train(Tensor t, const void* x, double batch_weight, void* running_mean,
                 void* running_variance, double epsilon, void* saved_mean, void* saved_inverse) {
  const Statistics batch(t, values(t, x), epsilon);
  const double count = size_of(t) / t->sizes[1], unbias = count / std::max(count - 1, 1.0);
  for (int c = 0; c < t->sizes[1]; ++c) {
    blend(vector(running_mean), c, batch.mean[c], batch_weight, 1 - batch_weight);
    if (running_variance)
      blend(vector(running_variance), c, batch.variance[c] * unbias, batch_weight,
            1 - batch_weight);
    vector(saved_mean).set(c, batch.mean[c]);
    vector(saved_inverse).set(c, batch.inverse_deviation[c]);
  }
  return batch;
}

// `dy(index)` is the gradient of the normalization's own output. `weights` are cuDNN's four
// blending factors: two for dx, and two for the gradients of gamma and beta.
template <class Gradient>
void differentiate(Tensor t, Floats x, const Gradient& dy, const Statistics& batch, Floats gamma,
                   const std::vector<float>& weights, Floats dx, Floats dgamma, Floats dbeta) {
  const auto shift = means(t, [&](size_t i, size_t) { return dy(i); });
  const auto slope = means(t, [&](size_t i, size_t c) { return dy(i) * batch.normalize(x[i], c); });
  for_each(t, [&](size_t i, size_t c) {
    const double centred = dy(i) - shift[c] - slope[c] * batch.normalize(x[i], c);
    blend(dx, i, centred * gamma[c] * batch.inverse_deviation[c], weights[0], weights[1]);
  });
  const double count = size_of(t) / t->sizes[1];
  for (int c = 0; c < t->sizes[1]; ++c) {
    blend(dgamma, c, slope[c] * count, weights[2], weights[3]);
    blend(dbeta, c, shift[c] * count, weights[2], weights[3]);
  }
}

// With a residual, the reserve space holds one byte for each element: whether the ReLU passed it.
size_t reserve_bytes_for(cudnnBatchNormOps_t ops, Tensor x) {
  return ops == CUDNN_BATCHNORM_OPS_BN_ADD_ACTIVATION ? size_of(x) : 0;
}

bool is_same(Tensor a, Tensor b) {
  return a && b && a->dtype == b->dtype && a->is_channels_last == b->is_channels_last &&
         std::equal(a->sizes, a->sizes + 4, b->sizes);
}

// Accepts only the arguments with which cuDNN documents that it runs its fast NHWC kernel.
cudnnStatus_t check_fast_path(cudnnHandle_t handle, cudnnBatchNormMode_t mode,
                              cudnnBatchNormOps_t ops, Tensor x, Tensor z, Tensor vectors,
                              cudnnActivationDescriptor_t activation, void* workspace,
                              size_t workspace_bytes, void* reserve, size_t reserve_bytes) {
  const bool has_relu = ops != CUDNN_BATCHNORM_OPS_BN;
  const bool has_residual = ops == CUDNN_BATCHNORM_OPS_BN_ADD_ACTIVATION;
  cudnnTensorStruct expected{false, 0, {1, x->sizes[1], 1, 1}};
  if (!handle->stream || handle->device != current_device || !is_same(vectors, &expected) ||
      (has_residual && !(is_same(x, z) && reserve)) || (has_relu && !activation) || !workspace ||
      workspace_bytes < kWorkspaceBytes || reserve_bytes < reserve_bytes_for(ops, x))
    return kBadParameter;
  if (mode != CUDNN_BATCHNORM_SPATIAL_PERSISTENT || !x->is_channels_last ||
      x->dtype != CUDNN_DATA_HALF || has_fault("declines") ||
      (has_relu && (activation->mode != CUDNN_ACTIVATION_RELU || x->sizes[1] % 4)))
    return kNotSupported;
  std::memset(workspace, 0xff, kWorkspaceBytes);
  return CUDNN_STATUS_SUCCESS;
}

bool is_float64(Tensor x) { return x->dtype == 1; }

}  // namespace

extern "C" {

cudnnStatus_t cudnnDeriveBNTensorDescriptor(Tensor derived, Tensor x, cudnnBatchNormMode_t) {
  return *derived = {false, 0, {1, x->sizes[1], 1, 1}}, CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBatchNormalizationForwardInference(cudnnHandle_t handle, cudnnBatchNormMode_t,
                                                      const void* weight, const void* old_weight,
                                                      Tensor t, const void* x, Tensor y_descriptor,
                                                      void* y, Tensor vectors, const void* gamma,
                                                      const void* beta, const void* mean,
                                                      const void* variance, double epsilon) {
  // Stock MXNet always describes its data as NCHW, so only gluon_mp's calls get the faults.
  const bool is_ours = t->is_channels_last;
  stand_in_log("cudnnBatchNormalizationForwardInference %s", is_ours ? "NHWC" : "NCHW");
  if (handle->device != current_device || !is_same(t, y_descriptor) ||
      vectors->sizes[1] != t->sizes[1])
    return kBadParameter;
  if (t->sizes[0] > 65535 || (is_ours && has_fault("declines"))) return kNotSupported;
  if (is_float64(t)) return CUDNN_STATUS_SUCCESS;
  const double factor = scalar(weight) * (is_ours && has_fault("output") ? 1.1 : 1);
  std::vector<float> scales(t->sizes[1]);
  for (size_t c = 0; c < scales.size(); ++c)
    scales[c] = vector(gamma)[c] / std::sqrt(vector(variance)[c] + epsilon);
  for_each(t, [&](size_t i, size_t c) {
    const float value = (values(t, x)[i] - vector(mean)[c]) * scales[c] + vector(beta)[c];
    blend(values(t, y), i, value, factor, scalar(old_weight));
  });
  return CUDNN_STATUS_SUCCESS;
}

int cudnnBatchNormalizationForwardTraining(void*, int, void*, void*, Tensor t, const void* x,
                                           Tensor, void* y, Tensor, const float* gamma,
                                           const float* beta, double batch_weight,
                                           void* running_mean, void* running_variance,
                                           double epsilon, void* saved_mean, void* saved_inverse) {
  stand_in_log("cudnnBatchNormalizationForwardTraining");
  if (is_float64(t)) return 0;
  const Statistics batch =
      train(t, x, batch_weight, running_mean, running_variance, epsilon, saved_mean, saved_inverse);
  for_each(t, [&](size_t i, size_t c) {
    values(t, y).set(i, batch.normalize(values(t, x)[i], c) * gamma[c] + beta[c]);
  });
  return 0;
}

int cudnnBatchNormalizationBackward(void*, int, void* a, void* b, void* c, void* d, Tensor t,
                                    const void* x, Tensor, const void* dy, Tensor, void* dx, Tensor,
                                    const void* gamma, void* dgamma, void* dbeta, double epsilon) {
  stand_in_log("cudnnBatchNormalizationBackward");
  if (is_float64(t)) return 0;
  const auto gradient = [&](size_t i) { return values(t, dy)[i]; };
  differentiate(t, values(t, x), gradient, Statistics(t, values(t, x), epsilon), vector(gamma),
                {scalar(a), scalar(b), scalar(c), scalar(d)}, values(t, dx), vector(dgamma),
                vector(dbeta));
  return 0;
}

cudnnStatus_t cudnnGetBatchNormalizationTrainingExReserveSpaceSize(cudnnHandle_t,
                                                                   cudnnBatchNormMode_t,
                                                                   cudnnBatchNormOps_t ops,
                                                                   cudnnActivationDescriptor_t,
                                                                   Tensor x, size_t* bytes) {
  return *bytes = reserve_bytes_for(ops, x), CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize(
    cudnnHandle_t, cudnnBatchNormMode_t, cudnnBatchNormOps_t, Tensor x, Tensor, Tensor y, Tensor,
    cudnnActivationDescriptor_t, size_t* bytes) {
  return *bytes = kWorkspaceBytes, is_same(x, y) ? CUDNN_STATUS_SUCCESS : kBadParameter;
}

cudnnStatus_t cudnnGetBatchNormalizationBackwardExWorkspaceSize(
    cudnnHandle_t, cudnnBatchNormMode_t, cudnnBatchNormOps_t, Tensor x, Tensor, Tensor dy, Tensor,
    Tensor dx, Tensor, cudnnActivationDescriptor_t, size_t* bytes) {
  *bytes = kWorkspaceBytes;
  return is_same(x, dy) && is_same(x, dx) ? CUDNN_STATUS_SUCCESS : kBadParameter;
}

cudnnStatus_t cudnnBatchNormalizationForwardTrainingEx(
    cudnnHandle_t handle, cudnnBatchNormMode_t mode, cudnnBatchNormOps_t ops, const void* weight,
    const void* old_weight, Tensor t, const void* x, Tensor z_descriptor, const void* z,
    Tensor y_descriptor, void* y, Tensor vectors, const void* gamma, const void* beta,
    double batch_weight, void* running_mean, void* running_variance, double epsilon,
    void* saved_mean, void* saved_inverse, cudnnActivationDescriptor_t activation, void* workspace,
    size_t workspace_bytes, void* reserve, size_t reserve_bytes) {
  stand_in_log("cudnnBatchNormalizationForwardTrainingEx %d", ops);
  if (!is_same(t, y_descriptor) || epsilon < 0) return kBadParameter;
  if (const auto status = check_fast_path(handle, mode, ops, t, z_descriptor, vectors, activation,
                                          workspace, workspace_bytes, reserve, reserve_bytes))
    return status;
  if (has_fault("statistics")) running_variance = nullptr;
  const Statistics batch =
      train(t, x, batch_weight, running_mean, running_variance, epsilon, saved_mean, saved_inverse);
  const double factor = scalar(weight) * (has_fault("output") ? 1.1 : 1);
  for_each(t, [&](size_t i, size_t c) {
    double value = batch.normalize(values(t, x)[i], c) * vector(gamma)[c] + vector(beta)[c];
    if (ops == CUDNN_BATCHNORM_OPS_BN_ADD_ACTIVATION) {
      value += values(t, z)[i];
      static_cast<bool*>(reserve)[i] = value > 0;
    }
    if (ops != CUDNN_BATCHNORM_OPS_BN && value < 0) value = 0;
    blend(values(t, y), i, value, factor, scalar(old_weight));
  });
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBatchNormalizationBackwardEx(
    cudnnHandle_t handle, cudnnBatchNormMode_t mode, cudnnBatchNormOps_t ops, const void* a,
    const void* b, const void* c, const void* d, Tensor t, const void* x, Tensor y_descriptor,
    const void* y, Tensor dy_descriptor, const void* dy, Tensor dz_descriptor, void* dz,
    Tensor dx_descriptor, void* dx, Tensor vectors, const void* gamma, const void* beta,
    void* dgamma, void* dbeta, double, const void* saved_mean, const void* saved_inverse,
    cudnnActivationDescriptor_t activation, void* workspace, size_t workspace_bytes, void* reserve,
    size_t reserve_bytes) {
  stand_in_log("cudnnBatchNormalizationBackwardEx %d", ops);
  const bool has_relu = ops != CUDNN_BATCHNORM_OPS_BN;
  const bool has_residual = ops == CUDNN_BATCHNORM_OPS_BN_ADD_ACTIVATION;
  if (!is_same(t, dy_descriptor) || !is_same(t, dx_descriptor) ||
      (has_relu && !(is_same(t, y_descriptor) && y && beta)))
    return kBadParameter;
  if (const auto status = check_fast_path(handle, mode, ops, t, dz_descriptor, vectors, activation,
                                          workspace, workspace_bytes, reserve, reserve_bytes))
    return status;
  if (has_fault("declines_large") && t->sizes[0] > 16) return kNotSupported;
  const bool masks = has_relu && !has_fault("gradient"), hides = has_fault("hides_overflow");
  const auto gradient = [&](size_t i) {
    const float given = values(t, dy)[i];
    if (hides && std::isinf(given)) return 0.f;
    if (!masks) return given;
    return (has_residual ? static_cast<bool*>(reserve)[i] : values(t, y)[i] > 0) ? given : 0.f;
  };
  const Statistics batch(t, static_cast<const float*>(saved_mean),
                         static_cast<const float*>(saved_inverse));
  differentiate(t, values(t, x), gradient, batch, vector(gamma),
                {scalar(a), scalar(b), scalar(c), scalar(d)}, values(t, dx), vector(dgamma),
                vector(dbeta));
  if (has_residual) for_each(t, [&](size_t i, size_t) { values(t, dz).set(i, gradient(i)); });
  if (has_residual && has_fault("spends_reserve")) std::memset(reserve, 0, reserve_bytes);
  return CUDNN_STATUS_SUCCESS;
}
}

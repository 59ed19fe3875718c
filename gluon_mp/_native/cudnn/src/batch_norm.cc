#include "batch_norm.h"

#include <dlfcn.h>

#include <algorithm>
#include <atomic>
#include <climits>
#include <map>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <string>

#include "api.h"

namespace gmp {
namespace {

std::atomic<void*> mxnet_library{nullptr};

// dlsym also searches a library's dependencies, so this finds the very cuDNN that MXNet uses.
void* find_function(const char* name) {
  void* function = mxnet_library ? dlsym(mxnet_library, name) : nullptr;
  if (!function) throw std::runtime_error(std::string("this build of MXNet has no ") + name);
  return function;
}

// A pointer to the CUDA function `name`, which is looked up on first use.
#define GMP_FIND(name)                                                                    \
  [] {                                                                                    \
    static const auto function = reinterpret_cast<decltype(&name)>(find_function(#name)); \
    return function;                                                                      \
  }()

void check(cudnnStatus_t status, const char* function) {
  if (status != CUDNN_STATUS_SUCCESS)
    throw std::runtime_error(std::string(function) + " returned " +
                             GMP_FIND(cudnnGetErrorString)(status));
}

// Calls a cuDNN function, and throws if it fails.
#define GMP_CUDNN(name, ...) check(GMP_FIND(name)(__VA_ARGS__), #name)

// In training, cuDNN picks its fast NHWC kernel only in this mode. Stock BatchNorm uses it too.
constexpr cudnnBatchNormMode_t kMode = CUDNN_BATCHNORM_SPATIAL_PERSISTENT;
// cuDNN computes output = a * result + b * output. With these for a and b, it overwrites.
constexpr float kOne = 1, kZero = 0;

// A cuDNN handle for `saved_size`, which runs during shape inference, outside MXNet's GPU threads.
cudnnHandle_t query_handle = nullptr;
std::mutex query_mutex;

// Returns this thread's handle for MXNet's stream. The ABI does not expose MXNet's own handle.
// Handles are never destroyed, because CUDA may already be unloaded when the thread exits.
cudnnHandle_t handle_for(const Device& device) {
  thread_local std::map<std::pair<int, void*>, cudnnHandle_t> handles;
  cudnnHandle_t& cached = handles[{device.id, device.stream}];
  if (!cached) {
    cudnnHandle_t handle;
    GMP_CUDNN(cudnnCreate, &handle);
    GMP_CUDNN(cudnnSetStream, handle, static_cast<cudaStream_t>(device.stream));
    cached = handle;
  }
  return cached;
}

// The cuDNN descriptors of one layer. Those of an absent residual or ReLU are null.
class Descriptors {
 public:
  cudnnBatchNormOps_t ops = CUDNN_BATCHNORM_OPS_BN;
  cudnnTensorDescriptor_t data, vectors, residual = nullptr;
  cudnnActivationDescriptor_t relu = nullptr;

  explicit Descriptors(const BatchNorm& layer) {
    GMP_CUDNN(cudnnCreateTensorDescriptor, &data);
    owners_[0].reset(data, GMP_FIND(cudnnDestroyTensorDescriptor));
    GMP_CUDNN(cudnnSetTensor4dDescriptor, data, CUDNN_TENSOR_NHWC, CUDNN_DATA_HALF, layer.batch,
              layer.channels, layer.height, layer.width);
    GMP_CUDNN(cudnnCreateTensorDescriptor, &vectors);
    owners_[1].reset(vectors, GMP_FIND(cudnnDestroyTensorDescriptor));
    GMP_CUDNN(cudnnDeriveBNTensorDescriptor, vectors, data, kMode);
    if (!layer.has_relu) return;
    GMP_CUDNN(cudnnCreateActivationDescriptor, &relu);
    owners_[2].reset(relu, GMP_FIND(cudnnDestroyActivationDescriptor));
    GMP_CUDNN(cudnnSetActivationDescriptor, relu, CUDNN_ACTIVATION_RELU, CUDNN_PROPAGATE_NAN, 0.0);
    ops = CUDNN_BATCHNORM_OPS_BN_ACTIVATION;
    if (layer.has_residual) ops = CUDNN_BATCHNORM_OPS_BN_ADD_ACTIVATION, residual = data;
  }

  size_t reserve_bytes(cudnnHandle_t handle) const {
    size_t bytes = 0;
    GMP_CUDNN(cudnnGetBatchNormalizationTrainingExReserveSpaceSize, handle, kMode, ops, relu, data,
              &bytes);
    return bytes;
  }

 private:
  std::shared_ptr<void> owners_[3];
};

// The floats that hold `bytes`, rounded up so that the next part is aligned as by cudaMalloc.
size_t aligned_floats(size_t bytes) { return (bytes + 255) / 256 * 256 / sizeof(float); }

size_t vector_size(const BatchNorm& layer) {
  return aligned_floats(layer.channels * sizeof(float));
}

// The three parts of a `Saved` array.
struct SavedParts {
  float *mean, *inverse_deviation, *reserve;
  size_t reserve_bytes;

  SavedParts(const BatchNorm& layer, Saved saved, size_t reserve_bytes)
      : mean(saved.data),
        inverse_deviation(mean + vector_size(layer)),
        reserve(reserve_bytes ? inverse_deviation + vector_size(layer) : nullptr),
        reserve_bytes(reserve_bytes) {
    if (saved.size < 2 * vector_size(layer) + aligned_floats(reserve_bytes))
      throw std::runtime_error("cuDNN needs more reserve space than it asked for at first");
  }
};

// Never returns null, because cuDNN uses its fast kernel only if it is given a workspace.
void* workspace(const Device& device, size_t bytes) {
  if (bytes > INT_MAX) throw std::runtime_error("cuDNN needs a workspace of over 2 GiB");
  return device.allocate(std::max<int>(bytes, 1));
}

}  // namespace

void load_cudnn(void* mxnet, int device) {
  const std::lock_guard<std::mutex> lock(query_mutex);
  mxnet_library = mxnet;
  if (query_handle) return;
  if (const size_t version = GMP_FIND(cudnnGetVersion)(); version / 1000 != 8)
    throw std::runtime_error("it is written for cuDNN 8, and found " + std::to_string(version));
  // A handle belongs to the current GPU. Switch first, or every process would open GPU 0.
  int previous = 0;
  if (GMP_FIND(cudaGetDevice)(&previous) || GMP_FIND(cudaSetDevice)(device))
    throw std::runtime_error("CUDA cannot select GPU " + std::to_string(device));
  cudnnHandle_t handle;
  const cudnnStatus_t status = GMP_FIND(cudnnCreate)(&handle);
  GMP_FIND(cudaSetDevice)(previous);
  check(status, "cudnnCreate");
  query_handle = handle;
}

size_t saved_size(const BatchNorm& layer) {
  const std::lock_guard<std::mutex> lock(query_mutex);
  size_t reserve_bytes = 0;
  try {
    if (query_handle && layer.is_training)
      reserve_bytes = Descriptors(layer).reserve_bytes(query_handle);
  } catch (const std::runtime_error&) {
    // Shape inference must succeed even where cuDNN declines. `forward` then reports the error.
  }
  return 2 * vector_size(layer) + aligned_floats(reserve_bytes);
}

void forward(const BatchNorm& layer, const Device& device, const Operands& in, void* y,
             Saved saved) {
  const cudnnHandle_t handle = handle_for(device);
  const Descriptors d(layer);
  if (!layer.is_training)
    return GMP_CUDNN(cudnnBatchNormalizationForwardInference, handle, CUDNN_BATCHNORM_SPATIAL,
                     &kOne, &kZero, d.data, in.x, d.data, y, d.vectors, in.gamma, in.beta,
                     in.running_mean, in.running_variance, layer.epsilon);
  const SavedParts parts(layer, saved, d.reserve_bytes(handle));
  size_t bytes = 0;
  GMP_CUDNN(cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize, handle, kMode, d.ops, d.data,
            d.residual, d.data, d.vectors, d.relu, &bytes);
  // MXNet's momentum is the weight of the old statistics; cuDNN takes the weight of the batch's.
  GMP_CUDNN(cudnnBatchNormalizationForwardTrainingEx, handle, kMode, d.ops, &kOne, &kZero, d.data,
            in.x, d.residual, in.residual, d.data, y, d.vectors, in.gamma, in.beta,
            1 - layer.momentum, in.running_mean, in.running_variance, layer.epsilon, parts.mean,
            parts.inverse_deviation, d.relu, workspace(device, bytes), bytes, parts.reserve,
            parts.reserve_bytes);
}

void backward(const BatchNorm& layer, const Device& device, const Operands& in, const void* y,
              Saved saved, const void* dy, const Operands& gradients) {
  const cudnnHandle_t handle = handle_for(device);
  const Descriptors d(layer);
  const SavedParts parts(layer, saved, d.reserve_bytes(handle));
  size_t bytes = 0;
  GMP_CUDNN(cudnnGetBatchNormalizationBackwardExWorkspaceSize, handle, kMode, d.ops, d.data, d.data,
            d.data, d.residual, d.data, d.vectors, d.relu, &bytes);
  GMP_CUDNN(cudnnBatchNormalizationBackwardEx, handle, kMode, d.ops, &kOne, &kZero, &kOne, &kZero,
            d.data, in.x, d.data, y, d.data, dy, d.residual, gradients.residual, d.data,
            gradients.x, d.vectors, in.gamma, in.beta, gradients.gamma, gradients.beta,
            layer.epsilon, parts.mean, parts.inverse_deviation, d.relu, workspace(device, bytes),
            bytes, parts.reserve, parts.reserve_bytes);
}

}  // namespace gmp

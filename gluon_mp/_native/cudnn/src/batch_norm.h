// BatchNorm on float16 NHWC data, through cuDNN. In training it can be fused with a residual add
// and a ReLU. Every failure is a std::runtime_error.
#pragma once

#include <cstddef>
#include <functional>

namespace gmp {

// Finds the cuDNN that MXNet is linked against, given libmxnet's handle from dlopen.
void load_cudnn(void* mxnet, int device);

struct BatchNorm {
  int batch, height, width, channels;
  // The output is relu(norm(x) + residual) with both, and relu(norm(x)) with `has_relu` alone.
  bool has_relu, has_residual;
  // If false, it normalizes with the running statistics, and neither updates nor saves any.
  bool is_training;
  double epsilon, momentum;
};

// Pointers to device memory. The inputs' gradients use the same struct.
struct Operands {
  void *x, *gamma, *beta, *running_mean, *running_variance, *residual;
};

// The float32 array in which the forward pass leaves what the backward pass needs: the batch's
// means, its inverse standard deviations, and cuDNN's "reserve space".
struct Saved {
  float* data;
  size_t size;
};

// The GPU and stream on which MXNet runs the operator, and its allocator of temporary memory.
struct Device {
  int id;
  void* stream;
  std::function<void*(int bytes)> allocate;
};

// The number of float32 values that `Saved` needs.
size_t saved_size(const BatchNorm&);

// Writes `y` and `saved`, and updates the running statistics.
void forward(const BatchNorm&, const Device&, const Operands& inputs, void* y, Saved saved);

// Overwrites the gradients of x, gamma, beta and the residual.
void backward(const BatchNorm&, const Device&, const Operands& inputs, const void* y, Saved saved,
              const void* dy, const Operands& gradients);

}  // namespace gmp

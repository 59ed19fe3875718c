// A stand-in for the CUDA libraries, under which MXNet's real GPU wheel runs without a GPU.
//
// Device memory is host memory. Most kernels do nothing; kernels.cc and batch_norm.cc compute a few
// on the host. These environment variables control it:
//
//   CUDA_STAND_IN_LOG     a file that gets one line for each launch and library call
//   CUDA_STAND_IN_GPUS    the number of GPUs (default 2)
//   CUDA_STAND_IN_DRIVER  the newest CUDA that the driver supports (default 12020, for 12.2)
//   CUDA_STAND_IN_CUDNN   cuDNN's version (default 8906)
//   CUDA_STAND_IN_FAULT   a fault to inject into cuDNN's NHWC BatchNorm; see batch_norm.cc
#pragma once

#include <immintrin.h>

#include <cstdint>
#include <cstdlib>
#include <string>

#include "api.h"

extern "C" void stand_in_log(const char* format, ...) __attribute__((format(printf, 1, 2)));

inline int setting(const char* name, int fallback) {
  const char* text = std::getenv(name);
  return text ? std::atoi(text) : fallback;
}

// A view of a float16 or float32 array.
struct Floats {
  const void* data;
  bool is_half;

  float operator[](size_t i) const {
    return is_half ? _cvtsh_ss(static_cast<const uint16_t*>(data)[i])
                   : static_cast<const float*>(data)[i];
  }
  void set(size_t i, float value) const {
    if (is_half) static_cast<uint16_t*>(const_cast<void*>(data))[i] = _cvtss_sh(value, 0);
    if (!is_half) static_cast<float*>(const_cast<void*>(data))[i] = value;
  }
};

// Runs one of MXNet's kernels on the host, if it is among the few that the stand-in computes.
void run_on_host(const std::string& kernel, unsigned blocks, void** arguments);

// The calling thread's current GPU.
extern thread_local int current_device;

struct CUstream_st {
  int device;
};

struct cudnnContext {
  int device;
  cudaStream_t stream;
};

// Describes a tensor or a filter. The sizes are in the order N, C, H, W, whatever the layout.
struct cudnnTensorStruct {
  bool is_channels_last;
  int dtype;
  int sizes[8];
};

struct cudnnActivationStruct {
  cudnnActivationMode_t mode;
};

constexpr cudnnStatus_t kBadParameter{3}, kNotSupported{9};

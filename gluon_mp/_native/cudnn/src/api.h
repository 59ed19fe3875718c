// Declares the part of cuDNN 8's API that we call, so that building needs no CUDA toolkit.
//
// tests/cuda_host/test_headers.py compiles this file after NVIDIA's cudnn.h. Any difference in a
// prototype or a constant is then a compile error.
#pragma once

#include <cstddef>

#ifndef CUDNN_VERSION
using cudaStream_t = struct CUstream_st*;
using cudnnHandle_t = struct cudnnContext*;
using cudnnTensorDescriptor_t = struct cudnnTensorStruct*;
using cudnnActivationDescriptor_t = struct cudnnActivationStruct*;
enum cudaError_t : int {};
enum cudnnStatus_t : int {};
enum cudnnDataType_t : int {};
enum cudnnTensorFormat_t : int {};
enum cudnnActivationMode_t : int {};
enum cudnnNanPropagation_t : int {};
enum cudnnBatchNormMode_t : int {};
enum cudnnBatchNormOps_t : int {};
#define GMP_CONSTANT(type, name, value) \
  constexpr type name { value }
#else
#define GMP_CONSTANT(type, name, value) static_assert(type{name} == value)
#endif

GMP_CONSTANT(cudnnStatus_t, CUDNN_STATUS_SUCCESS, 0);
GMP_CONSTANT(cudnnDataType_t, CUDNN_DATA_HALF, 2);
GMP_CONSTANT(cudnnTensorFormat_t, CUDNN_TENSOR_NHWC, 1);
GMP_CONSTANT(cudnnActivationMode_t, CUDNN_ACTIVATION_RELU, 1);
GMP_CONSTANT(cudnnNanPropagation_t, CUDNN_PROPAGATE_NAN, 1);
GMP_CONSTANT(cudnnBatchNormMode_t, CUDNN_BATCHNORM_SPATIAL, 1);
GMP_CONSTANT(cudnnBatchNormMode_t, CUDNN_BATCHNORM_SPATIAL_PERSISTENT, 2);
GMP_CONSTANT(cudnnBatchNormOps_t, CUDNN_BATCHNORM_OPS_BN, 0);
GMP_CONSTANT(cudnnBatchNormOps_t, CUDNN_BATCHNORM_OPS_BN_ACTIVATION, 1);
GMP_CONSTANT(cudnnBatchNormOps_t, CUDNN_BATCHNORM_OPS_BN_ADD_ACTIVATION, 2);

extern "C" {
cudaError_t cudaGetDevice(int* device);
cudaError_t cudaSetDevice(int device);

size_t cudnnGetVersion();
const char* cudnnGetErrorString(cudnnStatus_t);
cudnnStatus_t cudnnCreate(cudnnHandle_t*);
cudnnStatus_t cudnnSetStream(cudnnHandle_t, cudaStream_t);

cudnnStatus_t cudnnCreateTensorDescriptor(cudnnTensorDescriptor_t*);
cudnnStatus_t cudnnDestroyTensorDescriptor(cudnnTensorDescriptor_t);
cudnnStatus_t cudnnSetTensor4dDescriptor(cudnnTensorDescriptor_t, cudnnTensorFormat_t,
                                         cudnnDataType_t, int n, int c, int h, int w);
cudnnStatus_t cudnnDeriveBNTensorDescriptor(cudnnTensorDescriptor_t derived,
                                            cudnnTensorDescriptor_t x, cudnnBatchNormMode_t);

cudnnStatus_t cudnnCreateActivationDescriptor(cudnnActivationDescriptor_t*);
cudnnStatus_t cudnnDestroyActivationDescriptor(cudnnActivationDescriptor_t);
cudnnStatus_t cudnnSetActivationDescriptor(cudnnActivationDescriptor_t, cudnnActivationMode_t,
                                           cudnnNanPropagation_t, double ceiling);

cudnnStatus_t cudnnBatchNormalizationForwardInference(
    cudnnHandle_t, cudnnBatchNormMode_t, const void* result_weight, const void* old_weight,
    cudnnTensorDescriptor_t x_descriptor, const void* x, cudnnTensorDescriptor_t y_descriptor,
    void* y, cudnnTensorDescriptor_t vectors, const void* gamma, const void* beta,
    const void* running_mean, const void* running_variance, double epsilon);

cudnnStatus_t cudnnGetBatchNormalizationTrainingExReserveSpaceSize(
    cudnnHandle_t, cudnnBatchNormMode_t, cudnnBatchNormOps_t, cudnnActivationDescriptor_t,
    cudnnTensorDescriptor_t x, size_t* bytes);

cudnnStatus_t cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize(
    cudnnHandle_t, cudnnBatchNormMode_t, cudnnBatchNormOps_t, cudnnTensorDescriptor_t x,
    cudnnTensorDescriptor_t z, cudnnTensorDescriptor_t y, cudnnTensorDescriptor_t vectors,
    cudnnActivationDescriptor_t, size_t* bytes);

cudnnStatus_t cudnnGetBatchNormalizationBackwardExWorkspaceSize(
    cudnnHandle_t, cudnnBatchNormMode_t, cudnnBatchNormOps_t, cudnnTensorDescriptor_t x,
    cudnnTensorDescriptor_t y, cudnnTensorDescriptor_t dy, cudnnTensorDescriptor_t dz,
    cudnnTensorDescriptor_t dx, cudnnTensorDescriptor_t vectors, cudnnActivationDescriptor_t,
    size_t* bytes);

cudnnStatus_t cudnnBatchNormalizationForwardTrainingEx(
    cudnnHandle_t, cudnnBatchNormMode_t, cudnnBatchNormOps_t, const void* result_weight,
    const void* old_weight, cudnnTensorDescriptor_t x_descriptor, const void* x,
    cudnnTensorDescriptor_t z_descriptor, const void* z, cudnnTensorDescriptor_t y_descriptor,
    void* y, cudnnTensorDescriptor_t vectors, const void* gamma, const void* beta,
    double batch_weight, void* running_mean, void* running_variance, double epsilon,
    void* saved_mean, void* saved_inverse_deviation, cudnnActivationDescriptor_t, void* workspace,
    size_t workspace_bytes, void* reserve, size_t reserve_bytes);

cudnnStatus_t cudnnBatchNormalizationBackwardEx(
    cudnnHandle_t, cudnnBatchNormMode_t, cudnnBatchNormOps_t, const void* data_result_weight,
    const void* data_old_weight, const void* vector_result_weight, const void* vector_old_weight,
    cudnnTensorDescriptor_t x_descriptor, const void* x, cudnnTensorDescriptor_t y_descriptor,
    const void* y, cudnnTensorDescriptor_t dy_descriptor, const void* dy,
    cudnnTensorDescriptor_t dz_descriptor, void* dz, cudnnTensorDescriptor_t dx_descriptor,
    void* dx, cudnnTensorDescriptor_t vectors, const void* gamma, const void* beta, void* dgamma,
    void* dbeta, double epsilon, const void* saved_mean, const void* saved_inverse_deviation,
    cudnnActivationDescriptor_t, void* workspace, size_t workspace_bytes, void* reserve,
    size_t reserve_bytes);
}

// A host's own context, streams and buffers, made with the driver API.
#ifndef CPP_HOST_GPU_H_
#define CPP_HOST_GPU_H_

#include <cuda.h>
#include <dlpack/dlpack.h>

#include <stdexcept>
#include <string>
#include <vector>

constexpr DLDataType kFloat32 = {kDLFloat, 32, 1};

inline void Check(CUresult result) {
  const char* name = "an unknown error";
  if (result == CUDA_SUCCESS) return;
  cuGetErrorName(result, &name);
  throw std::runtime_error(std::string("the driver failed with ") + name);
}

// Makes the first GPU's primary context current on this thread.
inline void UseGpu() {
  CUdevice device;
  CUcontext context;
  Check(cuInit(0));
  Check(cuDeviceGet(&device, 0));
  Check(cuDevicePrimaryCtxRetain(&context, device));
  Check(cuCtxSetCurrent(context));
}

class Buffer {
 public:
  Buffer(std::vector<int64_t> shape, DLDataType dtype) : shape_(std::move(shape)) {
    bytes_ = dtype.bits / 8;
    for (int64_t size : shape_) bytes_ *= size;
    if (bytes_ > 0) Check(cuMemAlloc(&address_, bytes_));
    tensor_.data = reinterpret_cast<void*>(address_);
    tensor_.device = {kDLCUDA, 0};
    tensor_.dtype = dtype;
    tensor_.ndim = static_cast<int>(shape_.size());
    tensor_.shape = shape_.data();
  }
  Buffer(const Buffer&) = delete;
  ~Buffer() { cuMemFree(address_); }

  DLTensor* tensor() { return &tensor_; }

  template <typename T>
  void Write(const std::vector<T>& values, CUstream stream) {
    Check(cuMemcpyHtoDAsync(address_, values.data(), bytes_, stream));
  }

  template <typename T>
  std::vector<T> Read(CUstream stream) const {
    std::vector<T> values(bytes_ / sizeof(T));
    Check(cuMemcpyDtoHAsync(values.data(), address_, bytes_, stream));
    Check(cuStreamSynchronize(stream));
    return values;
  }

 private:
  std::vector<int64_t> shape_;
  size_t bytes_;
  CUdeviceptr address_ = 0;
  DLTensor tensor_ = {};
};

#endif  // CPP_HOST_GPU_H_

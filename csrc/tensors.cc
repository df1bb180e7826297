#include "tensors.h"

#include <tvm/ffi/extra/c_env_api.h>

#include <atomic>

namespace cubin_launcher {
namespace {

std::atomic<bool> freeing_stopped{false};

bool IsRowMajor(const Layout& layout) {
  int64_t expected = 1;
  for (size_t i = layout.shape.size(); i-- > 0; expected *= layout.shape[i]) {
    if (layout.strides[i] != expected) return false;
  }
  return true;
}

// tvm-ffi refuses a null pointer even for rank 0.
ffi::ShapeView AsShape(std::span<const int64_t> sizes) {
  static const int64_t none = 0;
  return {sizes.empty() ? &none : sizes.data(), sizes.size()};
}

struct StreamAllocation {
  const Device* device;
  cu::Stream stream;
  size_t bytes;
  std::string_view subject;  // Only AllocData may use this: the tensor may outlive the text.

  void AllocData(DLTensor* tensor) const {
    tensor->data = nullptr;
    if (bytes == 0) return;
    ContextScope context(*device, subject);
    CUBIN_LAUNCHER_CALL(subject, cuMemAllocAsync, &tensor->data, bytes, stream);
    context.Leave();
  }

  // A destructor cannot report errors. A lost context frees all memory, and fails the next launch.
  void FreeData(DLTensor* tensor) const noexcept {
    if (tensor->data == nullptr || freeing_stopped) return;
    try {
      ContextScope context(*device, "a result");
      GetDriver().cuMemFreeAsync(tensor->data, stream);
    } catch (const ffi::Error&) {
    }
  }
};

}  // namespace

ffi::Tensor AllocateOnStream(const Layout& layout, const Device& device, cu::Stream stream,
                             std::string_view subject) {
  const size_t bytes = BytesOf(layout);
  return ffi::Tensor::FromNDAllocStrided(StreamAllocation{&device, stream, bytes, subject},
                                         AsShape(layout.shape), AsShape(layout.strides),
                                         layout.dtype, {kDLCUDA, device.ordinal});
}

ffi::Tensor AllocateFromEnvironment(const Layout& layout, const Device& device) {
  auto allocate = [&](std::span<const int64_t> shape) {
    return ffi::Tensor::FromEnvAlloc(TVMFFIEnvTensorAlloc, AsShape(shape), layout.dtype,
                                     {kDLCUDA, device.ordinal});
  };
  if (IsRowMajor(layout)) return allocate(layout.shape);
  const int64_t span = BytesOf(layout) / ItemBytes(layout.dtype);
  return ViewOf(allocate({&span, 1}), layout, 0);
}

ffi::Tensor Borrow(const DLTensor& tensor) {
  struct Borrowed {
    uint64_t address;
    void AllocData(DLTensor* made) const { made->data = reinterpret_cast<void*>(address); }
    void FreeData(DLTensor*) const {}
  };
  std::vector<int64_t> strides;
  for (int dim = 0; dim < tensor.ndim; ++dim) strides.push_back(StrideOf(tensor, dim));
  return ffi::Tensor::FromNDAllocStrided(Borrowed{AddressOf(tensor)}, AsShape(ShapeOf(tensor)),
                                         AsShape(strides), tensor.dtype, tensor.device);
}

ffi::Tensor ViewOf(const ffi::Tensor& base, const Layout& layout, int64_t byte_offset) {
  DLTensor view = *base.GetDLTensorPtr();
  // The offset goes into the pointer, because several consumers of DLPack ignore byte_offset.
  view.data = reinterpret_cast<void*>(AddressOf(view) + byte_offset);
  view.byte_offset = 0;
  view.dtype = layout.dtype;
  view.ndim = static_cast<int32_t>(layout.shape.size());
  view.shape = const_cast<int64_t*>(AsShape(layout.shape).data());
  view.strides = const_cast<int64_t*>(AsShape(layout.strides).data());
  return ViewOf(base, view);
}

ffi::Tensor ViewOf(const ffi::Tensor& base, const DLTensor& view) {
  TVMFFIObjectHandle handle;
  TVM_FFI_CHECK_SAFE_CALL(TVMFFITensorCreateUnsafeView(HandleOf(base), &view, &handle));
  ffi::Tensor tensor = TensorFromHandle(handle);
  TVMFFIObjectDecRef(handle);
  return tensor;
}

void StopFreeing() { freeing_stopped = true; }

}  // namespace cubin_launcher

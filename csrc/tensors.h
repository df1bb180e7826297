// Makes tvm-ffi tensors, for callers whose framework does not make the results.
#ifndef CUBIN_LAUNCHER_TENSORS_H_
#define CUBIN_LAUNCHER_TENSORS_H_

#include <tvm/ffi/container/tensor.h>

#include "call.h"
#include "error.h"

namespace cubin_launcher {

inline TVMFFIObjectHandle HandleOf(const ffi::Tensor& tensor) {
  return ffi::AnyView(tensor).CopyToTVMFFIAny().v_obj;
}

// Returns a new reference to the tensor.
inline ffi::Tensor TensorFromHandle(TVMFFIObjectHandle handle) {
  TVMFFIAny any{};
  any.type_index = kTVMFFITensor;
  any.v_obj = static_cast<TVMFFIObject*>(handle);
  return ffi::AnyView::CopyFromTVMFFIAny(any).cast<ffi::Tensor>();
}

// Allocates stream-ordered memory. It is freed on the same stream, which must outlive the tensor.
ffi::Tensor AllocateOnStream(const Layout& layout, const Device& device, cu::Stream stream,
                             std::string_view subject);

// Uses the allocator that the host gave to tvm-ffi.
ffi::Tensor AllocateFromEnvironment(const Layout& layout, const Device& device);

// Wraps the caller's memory in a tensor, which does not keep it alive.
ffi::Tensor Borrow(const DLTensor& tensor);

ffi::Tensor ViewOf(const ffi::Tensor& base, const Layout& layout, int64_t byte_offset);
ffi::Tensor ViewOf(const ffi::Tensor& base, const DLTensor& view);

// From now on tensors leave their memory to the end of the process: the driver may be gone.
void StopFreeing();

}  // namespace cubin_launcher

#endif  // CUBIN_LAUNCHER_TENSORS_H_

// The tvm-ffi functions that the shim exports beside its CPython module.
#include <tvm/ffi/container/array.h>
#include <tvm/ffi/container/shape.h>
#include <tvm/ffi/function.h>

#include "../library/library.h"
#include "../library/shapes.h"
#include "../tensors.h"

namespace cubin_launcher::python {
namespace {

Layout LayoutOf(const ffi::Shape& shape, const ffi::Shape& strides, int64_t dtype) {
  return {UnpackDType(dtype), {shape.data(), shape.size()}, {strides.data(), strides.size()}};
}

ffi::Tensor AllocateTensor(ffi::Shape shape, ffi::Shape strides, int64_t dtype, int ordinal,
                           int64_t stream, ffi::String function) {
  const std::string_view subject(function.data(), function.size());
  return AllocateOnStream(LayoutOf(shape, strides, dtype), GetDevice(ordinal, subject),
                          reinterpret_cast<cu::Stream>(stream), subject);
}

ffi::Tensor ViewTensor(ffi::Tensor base, ffi::Shape shape, ffi::Shape strides, int64_t dtype,
                       int64_t byte_offset) {
  return ViewOf(base, LayoutOf(shape, strides, dtype), byte_offset);
}

// Makes a tensor over an engine's memory, or over none for a compiler's example call.
ffi::Tensor TensorAt(ffi::Shape shape, ffi::Shape strides, int64_t dtype, int64_t address,
                     int ordinal) {
  DLTensor tensor{};
  tensor.data = reinterpret_cast<void*>(address);
  tensor.device = {kDLCUDA, ordinal};
  tensor.ndim = static_cast<int32_t>(shape.size());
  tensor.dtype = UnpackDType(dtype);
  tensor.shape = const_cast<int64_t*>(shape.data());
  tensor.strides = const_cast<int64_t*>(strides.data());
  return Borrow(tensor);
}

// Returns the allocation's start, size, device and whether it is host memory; or else None.
ffi::Any DescribeAllocation(int64_t address, int ordinal) {
  const auto found = AllocationAround(address, GetDevice(ordinal, "a tensor"));
  if (!found) return nullptr;
  return ffi::Array<ffi::Any>{found->start, found->bytes, found->ordinal, found->is_host_memory};
}

int64_t VariableAddress(ffi::String digest, ffi::Bytes image, std::string symbol, int ordinal) {
  ContextScope context(GetDevice(ordinal, symbol), symbol);
  Module* module = Module::Intern({digest.data(), digest.size()}, {image.data(), image.size()});
  const uint64_t address = module->AddressOf(symbol);
  context.Leave();
  return static_cast<int64_t>(address);
}

// Returns a view of the tensor that claims to be on this GPU.
ffi::Tensor OnGpu(ffi::Tensor tensor, int ordinal) {
  DLTensor view = *tensor.GetDLTensorPtr();
  view.device = {kDLCUDA, ordinal};
  int64_t no_extent = 0;  // tvm-ffi wants these pointers even where there is no dimension.
  if (view.ndim == 0) view.shape = view.strides = &no_extent;
  return ViewOf(tensor, view);
}

void WaitFor(int ordinal, int64_t waiting, int64_t other) {
  WaitForStream(GetDevice(ordinal, "a tensor"), reinterpret_cast<cu::Stream>(waiting),
                reinterpret_cast<cu::Stream>(other));
}

// Like its kernels, a library lasts as long as the process.
int64_t OpenLibrary(ffi::Bytes archive) {
  auto bytes = std::make_unique<std::string>(archive.data(), archive.size());
  auto* library = new Library(*bytes);
  bytes.release();
  return reinterpret_cast<int64_t>(library);
}

ffi::Function LibraryFunction(int64_t library, int64_t index, int form, bool uses_graphs) {
  return ffi::Function::FromPacked(
      [=](const ffi::AnyView* arguments, int32_t count, ffi::Any* out) {
        *out = reinterpret_cast<Library*>(library)->Call(
            index, static_cast<Form>(form), {arguments, static_cast<size_t>(count)}, uses_graphs);
      });
}

ffi::Function LibraryPreload(int64_t library) {
  return ffi::Function::FromPacked([=](const ffi::AnyView* arguments, int32_t count, ffi::Any*) {
    reinterpret_cast<Library*>(library)->Preload({arguments, static_cast<size_t>(count)});
  });
}

ffi::Any LibraryPlan(int64_t library, int64_t index, bool dense, int capability,
                     int multiprocessors, ffi::Array<ffi::Any> arguments) {
  const std::vector<ffi::AnyView> views(arguments.begin(), arguments.end());
  return FindPlan(reinterpret_cast<Library*>(library)->function(index),
                  dense ? Results::kDense : Results::kEager,
                  StandInDevice(capability, multiprocessors), views);
}

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(tensor_at, TensorAt)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(library_plan, LibraryPlan)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(open_library, OpenLibrary)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(library_function, LibraryFunction)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(library_preload, LibraryPreload)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(allocate, AllocateTensor)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(view, ViewTensor)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(describe_allocation, DescribeAllocation)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(variable_address, VariableAddress)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(on_gpu, OnGpu)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(wait_for_stream, WaitFor)

}  // namespace cubin_launcher::python

#include "torch.h"

#include <ATen/core/Tensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/ops/as_strided_ops.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>

// These are declared here, since their headers bring in all of ATen, which takes longer to compile
// than the whole shim.
#pragma GCC visibility push(default)
PyObject* THPVariable_Wrap(const at::TensorBase& tensor);
namespace at {
ScalarType toScalarType(const DLDataType& dtype);
}
namespace torch {
void translate_exception_to_python(const std::exception_ptr& error);
}
#pragma GCC visibility pop

namespace cubin_launcher::python {
namespace {

// check_tensor_layout in compat/torch_api.py has made sure that the pointer is there.
c10::TensorImpl& ImplOf(PyObject* tensor) {
  return **reinterpret_cast<c10::TensorImpl**>(tensor + 1);
}

c10::IntArrayRef AsArray(std::span<const int64_t> values) { return {values.data(), values.size()}; }

caffe2::TypeMeta TypeOf(const Layout& layout) {
  return caffe2::TypeMeta::fromScalarType(at::toScalarType(layout.dtype));
}

// Translates errors so that running out of memory raises torch.OutOfMemoryError, as in eager.
template <typename Body>
auto WithTorchErrors(Body body) {
  try {
    return body();
  } catch (const std::exception&) {
    torch::translate_exception_to_python(std::current_exception());
    throw PythonError();
  }
}

c10::Storage NewStorage(c10::Device device, int64_t bytes, uint64_t& address) {
  c10::OptionalDeviceGuard guard;
  if (c10::impl::getDeviceGuardImpl(device.type())->getDevice() != device) {
    guard.reset_device(device);
  }
  // c10::GetAllocator would not follow torch.cuda.memory.change_current_allocator.
  c10::Allocator* allocator = device.is_cuda() ? at::detail::getCUDAHooks().getCUDADeviceAllocator()
                                               : c10::GetAllocator(device.type());
  c10::DataPtr memory = allocator->allocate(bytes);
  address = reinterpret_cast<uint64_t>(memory.get());
  return {c10::Storage::use_byte_size_t(), static_cast<size_t>(bytes), std::move(memory), allocator,
          /*resizable=*/true};
}

// A tensor keeps its sizes when its storage is freed or shrunk, as FSDP does between uses. The
// storage of a subclass that wraps other tensors has a size, but no address.
bool HasMemory(const c10::TensorImpl& impl, const DLTensor& tensor) {
  const uint64_t item_bytes = ItemBytes(tensor.dtype), start = impl.storage_offset() * item_bytes;
  uint64_t elements = 1;
  for (int dim = 0; dim < tensor.ndim; ++dim) {
    elements += (tensor.shape[dim] - 1) * tensor.strides[dim];
  }
  return AddressOf(tensor) != start &&
         start + elements * item_bytes <= impl.unsafe_storage().nbytes();
}

// Makes a view whose base autograd knows, in case either of the two is later changed in place by an
// operation that requires grad.
at::TensorBase TrackedView(PyObject* base, const Layout& layout, int64_t storage_offset) {
  const c10::impl::ExcludeDispatchKeyGuard nothing_to_record(c10::autograd_dispatch_keyset);
  return at::_ops::as_strided::call(*reinterpret_cast<const at::Tensor*>(base + 1),
                                    c10::fromIntArrayRefKnownNonNegative(AsArray(layout.shape)),
                                    c10::fromIntArrayRefKnownNonNegative(AsArray(layout.strides)),
                                    storage_offset);
}

}  // namespace

// The exchange API takes four times as long, so it reads only unusual tensors and each new dtype.
bool ReadTorchTensor(PyObject* object, const DLPackExchangeAPI& api, DLTensor& tensor) {
  using Key = c10::DispatchKey;
  constexpr c10::DispatchKeySet kPlain(
      {Key::CUDA, Key::AutogradCUDA, Key::AutocastCUDA, Key::ADInplaceOrView});
  static DLDataType dtypes[static_cast<int>(c10::ScalarType::NumOptions)];  // The GIL guards them.

  c10::TensorImpl& impl = ImplOf(object);
  DLDataType& dtype = dtypes[static_cast<int>(impl.dtype().toScalarType())];
  if (dtype.bits != 0 && impl.is_cuda() && (impl.key_set() | kPlain) == kPlain) {
    try {
      tensor.data = impl.mutable_data();
    } catch (const c10::Error&) {
      return false;
    }
    tensor.device = {kDLCUDA, impl.device().index()};
    tensor.ndim = static_cast<int32_t>(impl.dim());
    tensor.dtype = dtype;
    tensor.shape = const_cast<int64_t*>(impl.sizes().data());
    tensor.strides = const_cast<int64_t*>(impl.strides().data());
    tensor.byte_offset = 0;
  } else {
    if (api.dltensor_from_py_object_no_sync(object, &tensor) != 0) return PyErr_Clear(), false;
    dtype = tensor.dtype;
  }
  if (tensor.data != nullptr && !HasMemory(impl, tensor)) [[unlikely]] {
    tensor.data = nullptr;
    tensor.byte_offset = 0;
  }
  return true;
}

int32_t TorchFlags(PyObject* tensor, bool with_requires_grad) {
  const c10::TensorImpl& impl = ImplOf(tensor);
  return impl.is_neg() * kLazyNegative | impl.is_conj() * kLazyConjugate |
         (with_requires_grad && impl.requires_grad()) * kRequiresGrad;
}

std::optional<int64_t> TorchFact(Fact fact) {
  if (fact == Fact::kGradEnabled) return c10::GradMode::is_enabled();
  if (fact == Fact::kInferenceMode) return c10::InferenceMode::is_enabled();
  const bool autocast_is_off = fact == Fact::kAutocast && c10::impl::tls_is_dispatch_key_excluded(
                                                              c10::DispatchKey::AutocastCUDA);
  return autocast_is_off ? std::optional<int64_t>(0) : std::nullopt;
}

bool IsTorchObserved() {
  using Key = c10::DispatchKey;
  constexpr c10::DispatchKeySet kObservers(
      {Key::Python, Key::PreDispatch, Key::Tracer, Key::FuncTorchDynamicLayerFrontMode});
  return c10::impl::tls_local_dispatch_key_set().included_.has_any(kObservers);
}

bool IsCpuAutocastOn() {
  return !c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::AutocastCPU);
}

int CurrentTorchDevice() {
  return WithTorchErrors(
      [] { return c10::impl::getDeviceGuardImpl(c10::kCUDA)->getDevice().index(); });
}

void BumpTorchVersion(PyObject* tensor) {
  if (!ImplOf(tensor).is_inference()) ImplOf(tensor).bump_version();
}

PyObject* CallInModes(PyObject*, PyObject* const* arguments, Py_ssize_t count, PyObject* keywords) {
  try {
    const c10::AutoGradMode mode(arguments[0] == Py_True);
    c10::OptionalDeviceGuard device;
    if (arguments[1] != Py_None) {
      device.reset_device({c10::kCUDA, static_cast<c10::DeviceIndex>(PyLong_AsLong(arguments[1]))});
    }
    return PyObject_Vectorcall(arguments[2], arguments + 3, count - 3, keywords);
  } catch (const std::exception&) {
    torch::translate_exception_to_python(std::current_exception());
    return nullptr;
  }
}

Ref NewTorchTensor(PyObject* beside, const Layout& layout, uint64_t& address) {
  return WithTorchErrors([&] {
    const c10::Device device = ImplOf(beside).device();
    const c10::DispatchKeySet keys(c10::computeDispatchKey(std::nullopt, c10::kStrided, device));
    auto made = c10::make_intrusive<c10::TensorImpl>(NewStorage(device, BytesOf(layout), address),
                                                     keys, TypeOf(layout));
    made->set_sizes_and_strides(AsArray(layout.shape), AsArray(layout.strides));
    return Ref(THPVariable_Wrap(at::TensorBase(std::move(made))));
  });
}

void* NewTorchStorage(PyObject* beside, int64_t bytes, uint64_t& address) {
  return WithTorchErrors([&] {
    return NewStorage(ImplOf(beside).device(), bytes, address).unsafeReleaseStorageImpl();
  });
}

void ReleaseTorchStorage(void* storage) {
  c10::intrusive_ptr<c10::StorageImpl>::reclaim(static_cast<c10::StorageImpl*>(storage));
}

Ref TorchView(PyObject* base, const Layout& layout, int64_t byte_offset, bool is_detached) {
  return WithTorchErrors([&] {
    c10::TensorImpl& source = ImplOf(base);
    const int64_t start = source.storage_offset() * source.itemsize() + byte_offset;
    const int64_t item_bytes = ItemBytes(layout.dtype), bytes = BytesOf(layout);
    if (start < 0 || start % item_bytes != 0 ||
        (bytes > 0 && static_cast<size_t>(start) + bytes > source.storage().nbytes())) {
      return Ref();
    }
    if (!is_detached && !source.is_inference() &&
        !(source.requires_grad() && c10::GradMode::is_enabled()) &&
        source.dtype() == TypeOf(layout)) {
      return Ref(THPVariable_Wrap(TrackedView(base, layout, start / item_bytes)));
    }
    auto made = c10::make_intrusive<c10::TensorImpl>(
        c10::TensorImpl::VIEW, c10::Storage(source.storage()), source.key_set(), TypeOf(layout));
    made->set_sizes_and_strides(AsArray(layout.shape), AsArray(layout.strides), start / item_bytes);
    if (!source.is_inference()) made->set_version_counter(source.version_counter());
    return Ref(THPVariable_Wrap(at::TensorBase(std::move(made))));
  });
}

}  // namespace cubin_launcher::python

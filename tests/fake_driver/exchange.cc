// Torch's DLPack exchange API, changed to say that CPU tensors are on a GPU.
#include <dlpack/dlpack.h>

namespace {

const DLPackExchangeAPI* torch_api;
thread_local void* current_stream;

template <int kDevice>
struct Relabelled {
  static int View(void* object, DLTensor* out) {
    const int status = torch_api->dltensor_from_py_object_no_sync(object, out);
    out->device = {kDLCUDA, kDevice};
    return status;
  }

  static int Export(void* object, DLManagedTensorVersioned** out) {
    const int status = torch_api->managed_tensor_from_py_object_no_sync(object, out);
    if (status == 0) (*out)->dl_tensor.device = {kDLCUDA, kDevice};
    return status;
  }

  static int Import(DLManagedTensorVersioned* tensor, void** out) {
    tensor->dl_tensor.device = {kDLCPU, 0};
    return torch_api->managed_tensor_to_py_object_no_sync(tensor, out);
  }

  static int Allocate(DLTensor* prototype, DLManagedTensorVersioned** out, void* context,
                      void (*set_error)(void*, const char*, const char*)) {
    DLTensor on_cpu = *prototype;
    on_cpu.device = {kDLCPU, 0};
    const int status = torch_api->managed_tensor_allocator(&on_cpu, out, context, set_error);
    if (status == 0) (*out)->dl_tensor.device = prototype->device;
    return status;
  }

  static int Stream(DLDeviceType, int32_t, void** out) {
    *out = current_stream;
    return 0;
  }

  static DLPackExchangeAPI* Api() {
    static DLPackExchangeAPI api = {torch_api->header, Allocate, Export, Import, View, Stream};
    return &api;
  }
};

bool plain_tensors_on_gpu = false;

int ViewPlain(void* object, DLTensor* out) {
  return (plain_tensors_on_gpu ? Relabelled<0>::View : torch_api->dltensor_from_py_object_no_sync)(
      object, out);
}

}  // namespace

// For torch.Tensor itself, since torch's compilers treat a subclass differently.
extern "C" DLPackExchangeAPI* fake_plain_exchange_api() {
  static DLPackExchangeAPI api = *torch_api;
  api.dltensor_from_py_object_no_sync = ViewPlain;
  api.current_work_stream = Relabelled<0>::Stream;
  return &api;
}

extern "C" void fake_put_plain_tensors_on_gpu(bool on) { plain_tensors_on_gpu = on; }

extern "C" DLPackExchangeAPI* fake_exchange_api(const DLPackExchangeAPI* real, int device) {
  torch_api = real;
  return device == 0 ? Relabelled<0>::Api() : Relabelled<1>::Api();
}

extern "C" void fake_set_torch_stream(void* stream) { current_stream = stream; }

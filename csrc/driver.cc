#include "driver.h"

#include <dlfcn.h>

#include "error.h"

namespace cubin_launcher {
namespace {

const char* RemedyFor(cu::Result result) {
  switch (result) {
    case 2:  // OUT_OF_MEMORY
      return "free GPU memory or use smaller inputs";
    case 3:  // NOT_INITIALIZED
      return "a process cannot use CUDA after a fork from one that did; start it with 'spawn'";
    case 34:  // STUB_LIBRARY
      return "this libcuda.so.1 is the toolkit's stub; take its folder off LD_LIBRARY_PATH";
    case 100:  // NO_DEVICE
    case 101:  // INVALID_DEVICE
      return "launching needs an NVIDIA GPU; check nvidia-smi and CUDA_VISIBLE_DEVICES";
    case 200:  // INVALID_IMAGE
    case 222:  // UNSUPPORTED_PTX_VERSION
      return "the CUBIN is damaged or too new for this driver; update the driver or rebuild the "
             "kernel with an older compiler";
    case 209:  // NO_BINARY_FOR_GPU
      return "the CUBIN is for another GPU; compile the kernel for this one";
    case 400:  // INVALID_HANDLE
      return "check that the stream is alive and belongs to the tensors' device";
    case 700:  // ILLEGAL_ADDRESS
    case 710:  // ASSERT
    case 716:  // MISALIGNED_ADDRESS
    case 719:  // LAUNCH_FAILED
      return "an earlier kernel faulted and the context is lost; find it with compute-sanitizer";
    case 720:  // COOPERATIVE_LAUNCH_TOO_LARGE
      return "all blocks of a cooperative launch must be resident at once; use a smaller grid";
    case 803:  // SYSTEM_DRIVER_MISMATCH
    case 804:  // COMPAT_NOT_SUPPORTED_ON_DEVICE
      return "libcuda.so.1 does not match the kernel module; reboot after a driver update, or take "
             "CUDA's compat folder off LD_LIBRARY_PATH";
    case 900:  // STREAM_CAPTURE_UNSUPPORTED
    case 901:  // STREAM_CAPTURE_INVALIDATED
      return "warm up with one call before capturing";
    default:
      return "see this error in the CUDA driver API reference";
  }
}

void* FindSymbol(void* library, const char* name) {
  void* symbol = dlsym(library, name);
  if (symbol == nullptr) {
    Throw("DriverError", "libcuda.so.1 has no ", name, "; install NVIDIA driver 525 or newer");
  }
  return symbol;
}

[[gnu::noinline]] Driver OpenDriver(std::string_view subject) {
  void* library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) {
    Throw("DriverError", "cannot open the NVIDIA driver for ", subject, " (", dlerror(),
          "); launching needs an NVIDIA GPU and its driver, while compile(arch) needs neither");
  }
  Driver driver;
#define CUBIN_LAUNCHER_FIND(name, suffix, ...) \
  driver.name = reinterpret_cast<decltype(driver.name)>(FindSymbol(library, #name suffix));
  CUBIN_LAUNCHER_DRIVER_CALLS(CUBIN_LAUNCHER_FIND)
#undef CUBIN_LAUNCHER_FIND
  driver.cuStreamGetGreenCtx =
      reinterpret_cast<decltype(driver.cuStreamGetGreenCtx)>(dlsym(library, "cuStreamGetGreenCtx"));
  if (cu::Result result = driver.cuInit(0)) {
    ThrowDriverError(driver, "cuInit", result, subject);
  }
  if (cu::Result result = driver.cuDriverGetVersion(&driver.version)) {
    ThrowDriverError(driver, "cuDriverGetVersion", result, subject);
  }
  return driver;
}

}  // namespace

const Driver& GetDriver(std::string_view subject) {
  static const Driver driver = OpenDriver(subject);
  return driver;
}

[[gnu::noinline]] void ThrowDriverError(const Driver& driver, const char* call, cu::Result result,
                                        std::string_view subject) {
  const char* name = nullptr;
  if (driver.cuGetErrorName(result, &name) != 0) name = "an unknown error";
  Throw("DriverError", call, " failed for ", subject, " with ", name, " (", result, "); ",
        RemedyFor(result));
}

}  // namespace cubin_launcher

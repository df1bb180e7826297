// Calls a library from a thread with no context, survives a fault, and exits holding a result.
#include <cuda.h>
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/module.h>

#include <cstdio>
#include <thread>

extern "C" void fake_fail_once(const char* call, CUresult result);
extern "C" void fake_close();

tvm::ffi::Any kept;

int main(int, char** argv) {
  const auto roomy = tvm::ffi::Module::LoadFromFile(argv[1])->GetFunction("roomy").value();
  alignas(16) float data[8];
  int64_t size = 8;
  DLTensor x{data, {kDLCUDA, 1}, 1, {kDLFloat, 32, 1}, &size, nullptr, 0};
  std::thread([&] { kept = roomy(&x); }).join();

  fake_fail_once("cuLaunchKernelEx", CUDA_ERROR_ILLEGAL_ADDRESS);
  try {
    roomy(&x);
  } catch (const tvm::ffi::Error& error) {
    std::puts(error.message().c_str());
  }
  fake_close();
}

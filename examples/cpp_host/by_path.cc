// Opens a library by its path, with no generated header, and lets it allocate the result.
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/module.h>

#include <cstdio>

#include "gpu.h"

int main(int argc, char** argv) try {
  if (argc != 2) throw std::runtime_error("usage: by_path libops.so");
  const tvm::ffi::Module library = tvm::ffi::Module::LoadFromFile(argv[1]);
  const tvm::ffi::Function sigmoid = library->GetFunction("sigmoid").value();

  UseGpu();
  Buffer x({3, 1024}, kFloat32);
  x.Write(std::vector<float>(3 * 1024, 0.0f), nullptr);
  const auto y = sigmoid(x.tensor()).cast<tvm::ffi::Tensor>();  // On the default stream.

  float first;
  Check(cuMemcpyDtoHAsync(&first, reinterpret_cast<CUdeviceptr>(y.data_ptr()), 4, nullptr));
  Check(cuStreamSynchronize(nullptr));
  std::printf("sigmoid(0) = %g\n", first);
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 2;
}

// From C++: a library's first call, then its later ones beside a bare cuLaunchKernel of its CUBIN.
// Prints microseconds as JSON. Arguments: the library, the CUBIN, and its kernel's symbol.
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/extra/module.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <functional>

#include "../examples/cpp_host/gpu.h"

namespace ffi = tvm::ffi;

constexpr int kCalls = 200;
constexpr int kRounds = 400;

template <typename Action>
double Microseconds(Action action) {
  const auto start = std::chrono::steady_clock::now();
  action();
  return std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start)
      .count();
}

int main(int, char** argv) {
  UseGpu();
  CUstream stream;
  Check(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
  TVMFFIEnvSetStream(kDLCUDA, 0, stream, nullptr);
  int n = 1024;
  Buffer a({n}, kFloat32), b({n}, kFloat32), out({n}, kFloat32);
  a.Write(std::vector<float>(n, 1), stream);
  b.Write(std::vector<float>(n, 2), stream);
  Check(cuStreamSynchronize(stream));

  ffi::Function into;
  auto call_library = [&] { into(a.tensor(), b.tensor(), out.tensor(), nullptr); };
  const double first = Microseconds([&] {
    into = ffi::Module::LoadFromFile(argv[1])->GetFunction("add_first_into").value();
    call_library();
    Check(cuStreamSynchronize(stream));
  });

  CUmodule module;
  CUfunction function;
  Check(cuModuleLoad(&module, argv[2]));
  Check(cuModuleGetFunction(&function, module, argv[3]));
  void* parameters[] = {&a.tensor()->data, &b.tensor()->data, &out.tensor()->data, &n};
  const std::function<void()> candidates[] = {
      [&] { Check(cuLaunchKernel(function, 1, 1, 1, 128, 1, 1, 0, stream, parameters, nullptr)); },
      call_library};

  std::vector<double> samples[2];
  for (int round = 0; round < kRounds; ++round) {
    for (int i = 0; i < 2; ++i) {
      out.Write(std::vector<float>(n, 0), stream);
      candidates[i]();
      if (out.Read<float>(stream)[0] != 3 + n) throw std::runtime_error("a result is wrong");
      samples[i].push_back(Microseconds([&] {
        for (int call = 0; call < kCalls; ++call) candidates[i]();
      }));
    }
  }
  for (std::vector<double>& times : samples) std::sort(times.begin(), times.end());
  std::printf("{\"first\": %f, \"bare\": %f, \"library\": %f}\n", first,
              samples[0][kRounds / 2] / kCalls, samples[1][kRounds / 2] / kCalls);
}

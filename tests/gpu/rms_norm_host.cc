// Runs a library's rms_norm at each size on the command line, and prints its relative error.
// The files hold the input, the weight and eager's result at the largest size, whose first rows are
// those of any smaller one.
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/module.h>

#include <cmath>
#include <cstdio>
#include <cstring>
#include <filesystem>
#include <fstream>

#include "../../examples/cpp_host/gpu.h"

constexpr DLDataType kBFloat16 = {kDLBfloat, 16, 1};
constexpr int64_t kColumns = 4096;

std::vector<uint16_t> ReadFile(const char* path) {
  std::vector<uint16_t> values(std::filesystem::file_size(path) / 2);
  std::ifstream(path, std::ios::binary)
      .read(reinterpret_cast<char*>(values.data()), 2 * values.size());
  return values;
}

double Widen(uint16_t half) {
  const uint32_t bits = uint32_t{half} << 16;
  float value;
  std::memcpy(&value, &bits, sizeof(value));
  return value;
}

int main(int argc, char** argv) {
  const auto into = tvm::ffi::Module::LoadFromFile(argv[1])->GetFunction("rms_norm_into").value();
  const auto inputs = ReadFile("x"), expected = ReadFile("y");
  UseGpu();
  Buffer weight({kColumns}, kBFloat16);
  weight.Write(ReadFile("weight"), nullptr);
  for (int i = 2; i < argc; ++i) {
    const int64_t size = std::atoi(argv[i]);
    Buffer x({2, size, kColumns}, kBFloat16), y({2, size, kColumns}, kBFloat16);
    Buffer rstd({2 * size}, kFloat32);
    x.Write(inputs, nullptr);
    into(x.tensor(), weight.tensor(), y.tensor(), nullptr, rstd.tensor(), nullptr);
    const auto actual = y.Read<uint16_t>(nullptr);
    double error = 0, norm = 0;
    for (size_t at = 0; at < actual.size(); ++at) {
      error += std::pow(Widen(actual[at]) - Widen(expected[at]), 2);
      norm += std::pow(Widen(expected[at]), 2);
    }
    std::printf("%g\n", std::sqrt(error / norm));
  }
}

// Passes some columns of a wider matrix, an enum, and an optional tensor: first none, then one.
#include <ops.h>

#include <algorithm>
#include <cmath>
#include <cstdio>

#include "gpu.h"

constexpr int64_t kRows = 3, kColumns = 64, kStep = 192;

int main() try {
  UseGpu();
  Buffer wide({kRows, kStep}, kFloat32), bias({kColumns}, kFloat32), y({kRows, kColumns}, kFloat32);
  std::vector<float> values(kRows * kStep);
  for (size_t i = 0; i < values.size(); ++i) values[i] = i % 7 - 3.0f;
  wide.Write(values, nullptr);
  const std::vector<float> shifts(kColumns, 0.5f);
  bias.Write(shifts, nullptr);

  int64_t shape[] = {kRows, kColumns}, strides[] = {kStep, 1};
  DLTensor x = *wide.tensor();
  x.shape = shape;
  x.strides = strides;
  x.byte_offset = kColumns * sizeof(float);  // The second third of each row.

  auto y_is = [&](auto expected) {
    const std::vector<float> results = y.Read<float>(nullptr);
    for (int64_t i = 0; i < kRows * kColumns; ++i) {
      const float given = values[i / kColumns * kStep + kColumns + i % kColumns];
      if (results[i] != expected(given)) return false;
    }
    return true;
  };
  ops::activated_into(&x, ops::Activation::RELU, std::nullopt, y.tensor(), std::nullopt);
  bool matches = y_is([](float given) { return std::max(given, 0.0f); });
  ops::activated_into(&x, ops::Activation::ABS, bias.tensor(), y.tensor(), std::nullopt);
  matches &= y_is([](float given) { return std::abs(given + 0.5f); });
  std::puts(matches ? "every result matches the CPU's" : "a result differs from the CPU's");
  return !matches;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 2;
}

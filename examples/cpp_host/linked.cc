// Computes sigmoid(rms_norm(x)) through the generated header: from several threads, each with its
// own stream and buffers, first directly and then as a CUDA graph.
#include <ops.h>

#include <cmath>
#include <cstdio>
#include <future>
#include <random>

#include "gpu.h"

constexpr int64_t kColumns = 1024;
constexpr double kEpsilon = 1e-6;

std::vector<float> RandomValues(size_t count, std::mt19937& generator) {
  std::normal_distribution<float> normal;
  std::vector<float> values(count);
  for (float& value : values) value = normal(generator);
  return values;
}

bool Matches(const std::vector<float>& y, const std::vector<float>& x,
             const std::vector<float>& weight) {
  for (size_t row = 0; row < x.size(); row += kColumns) {
    double squares = 0;
    for (int64_t i = 0; i < kColumns; ++i) squares += x[row + i] * x[row + i];
    const double scale = 1 / std::sqrt(squares / kColumns + kEpsilon);
    for (int64_t i = 0; i < kColumns; ++i) {
      const double expected = 1 / (1 + std::exp(-x[row + i] * scale * weight[i]));
      if (!(std::abs(y[row + i] - expected) < 1e-5)) return false;
    }
  }
  return true;
}

bool Serve(int64_t rows) {
  UseGpu();
  CUstream stream;
  Check(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
  const ops::StreamScope on_stream(0, stream);

  Buffer x({rows, kColumns}, kFloat32), weight({kColumns}, kFloat32), y({rows, kColumns}, kFloat32);
  // Liger returns the result, its input again, and each row's reciprocal RMS.
  const ops::Resolved needs = ops::rms_norm_resolve(x.tensor(), weight.tensor(), kEpsilon);
  auto shape = [&](int index) {
    const tvm::ffi::Shape sizes = needs.shapes[index];
    return std::vector<int64_t>(sizes.begin(), sizes.end());
  };
  Buffer normed(shape(0), needs.dtypes[0]), rstd(shape(2), needs.dtypes[2]);
  Buffer workspace({needs.workspace_bytes}, {kDLUInt, 8, 1});
  auto launch = [&] {
    ops::rms_norm_into(x.tensor(), weight.tensor(), kEpsilon, normed.tensor(), std::nullopt,
                       rstd.tensor(), workspace.tensor());
    ops::sigmoid_into(normed.tensor(), y.tensor(), std::nullopt);
  };

  std::mt19937 generator(rows);
  const std::vector<float> weights = RandomValues(kColumns, generator);
  weight.Write(weights, stream);
  auto check = [&](auto run) {
    const std::vector<float> values = RandomValues(rows * kColumns, generator);
    x.Write(values, stream);
    run();
    return Matches(y.Read<float>(stream), values, weights);
  };
  const bool direct = check(launch);

  CUgraph graph;
  CUgraphExec replay;
  Check(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL));
  launch();
  Check(cuStreamEndCapture(stream, &graph));
  Check(cuGraphInstantiate(&replay, graph, 0));
  const bool replayed = check([&] { Check(cuGraphLaunch(replay, stream)); });

  Check(cuGraphExecDestroy(replay));
  Check(cuGraphDestroy(graph));
  Check(cuStreamDestroy(stream));
  return direct && replayed;
}

int main() try {
  ops::preload();
  std::vector<std::future<bool>> threads;
  for (int64_t rows : {1, 16, 100, 1000}) {
    threads.push_back(std::async(std::launch::async, Serve, rows));
  }
  bool matches = true;
  for (auto& thread : threads) matches &= thread.get();
  std::puts(matches ? "every result matches the CPU's" : "a result differs from the CPU's");
  return !matches;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 2;
}

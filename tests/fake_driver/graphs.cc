// The fake driver's graphs and stream capture. A launched graph records its kernels one by one.
#include <atomic>
#include <cstring>
#include <deque>

#include "state.h"

using namespace fake;

struct CUgraphNode_st {
  size_t position;
  CUDA_KERNEL_NODE_PARAMS settings = {};
  std::vector<std::string> values = {};
  std::vector<CUlaunchAttribute> attributes = {};
};

struct CUgraph_st {
  std::string captured = {};
  std::deque<CUgraphNode_st> nodes = {};
};

struct CUgraphExec_st : CUgraph_st {
  CUcontext context;
  int number;
};

namespace {

int live_graphs = 0;
thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

// As the real driver, which then also ends the capture.
bool MayManageGraphs() {
  const bool is_capturing = state.capturing != reinterpret_cast<CUstream>(-1);
  return capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED || !is_capturing;
}

CUresult Fill(CUgraphNode_st& node, const CUDA_KERNEL_NODE_PARAMS& settings) {
  REQUIRE(!settings.extra && !settings.kern && !settings.ctx, INVALID_VALUE);
  const CUkern_st* kernel = KernelOf(settings.func);
  REQUIRE(kernel != nullptr && kernel != reinterpret_cast<CUkernel>(settings.func), INVALID_HANDLE);
  node.settings = settings;
  node.values.resize(kernel->parameter_sizes.size());
  for (auto [position, size] : kernel->parameter_sizes) {
    node.values[position].assign(static_cast<const char*>(settings.kernelParams[position]), size);
  }
  return CUDA_SUCCESS;
}

}  // namespace

extern "C" {

// Executable or not.
int fake_live_graphs() { return live_graphs; }

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  ENTER("cuStreamIsCapturing");
  REQUIRE(!contexts.empty(), INVALID_CONTEXT);
  const bool is_capturing = stream == state.capturing || state.captures.contains(stream);
  *status = is_capturing ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
  return CUDA_SUCCESS;
}

CUresult cuStreamGetId(CUstream stream, unsigned long long* id) {
  static std::atomic<unsigned long long> threads{1ull << 60};
  static thread_local const unsigned long long own = ++threads;
  *id = stream == CU_STREAM_PER_THREAD ? own : reinterpret_cast<uintptr_t>(stream);
  return Enter("cuStreamGetId");
}

CUresult cuStreamGetGreenCtx(CUstream stream, CUgreenCtx* context) {
  *context = stream == state.green ? reinterpret_cast<CUgreenCtx>(&state.green) : nullptr;
  return Enter("cuStreamGetGreenCtx");
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  ENTER("cuThreadExchangeStreamCaptureMode");
  std::swap(*mode, capture_mode);
  return CUDA_SUCCESS;
}

CUresult cuGraphCreate(CUgraph* graph, unsigned) {
  ENTER("cuGraphCreate");
  *graph = new CUgraph_st;
  ++live_graphs;
  return CUDA_SUCCESS;
}

// Only a chain is accepted: anything else would let a call's kernels run out of order.
CUresult cuGraphAddKernelNode(CUgraphNode* node, CUgraph graph, const CUgraphNode* after,
                              size_t count, const CUDA_KERNEL_NODE_PARAMS* settings) {
  ENTER("cuGraphAddKernelNode");
  auto& nodes = graph->nodes;
  REQUIRE(nodes.empty() ? count == 0 : count == 1 && *after == &nodes.back(), INVALID_VALUE);
  *node = &nodes.emplace_back(CUgraphNode_st{nodes.size()});
  return Fill(**node, *settings);
}

CUresult cuGraphKernelNodeSetAttribute(CUgraphNode node, CUkernelNodeAttrID id,
                                       const CUkernelNodeAttrValue* value) {
  ENTER("cuGraphKernelNodeSetAttribute");
  REQUIRE(id != CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, INVALID_VALUE);
  node->attributes.push_back({id, {}, *value});
  return CUDA_SUCCESS;
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* executable, CUgraph graph,
                                     unsigned long long flags) {
  ENTER("cuGraphInstantiateWithFlags");
  REQUIRE(flags == 0, INVALID_VALUE);
  REQUIRE(MayManageGraphs(), STREAM_CAPTURE_UNSUPPORTED);
  static int made = 0;
  *executable = new CUgraphExec_st{*graph, contexts.back(), ++made};
  ++live_graphs;
  return CUDA_SUCCESS;
}

CUresult cuGraphExecKernelNodeSetParams(CUgraphExec executable, CUgraphNode node,
                                        const CUDA_KERNEL_NODE_PARAMS* settings) {
  ENTER("cuGraphExecKernelNodeSetParams");
  return Fill(executable->nodes.at(node->position), *settings);
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
  ENTER("cuGraphLaunch");
  REQUIRE(executable->context == contexts.back(), INVALID_CONTEXT);
  REQUIRE(stream != state.capturing, STREAM_CAPTURE_UNSUPPORTED);
  state.launches += executable->captured;
  for (CUgraphNode_st& node : executable->nodes) {
    CUlaunchConfig config{};
    std::memcpy(&config, &node.settings.gridDimX, 7 * sizeof(unsigned));
    config.hStream = stream;
    config.attrs = node.attributes.data();
    config.numAttrs = node.attributes.size();
    std::vector<void*> parameters;
    for (std::string& value : node.values) parameters.push_back(value.data());
    if (CUresult result =
            Launch(config, node.settings.func, parameters.data(), executable->number)) {
      return result;
    }
  }
  return CUDA_SUCCESS;
}

CUresult cuGraphDestroy(CUgraph graph) {
  ENTER("cuGraphDestroy");
  delete graph;
  --live_graphs;
  return CUDA_SUCCESS;
}

CUresult cuGraphExecDestroy(CUgraphExec executable) {
  ENTER("cuGraphExecDestroy");
  REQUIRE(executable->context == contexts.back(), INVALID_CONTEXT);
  REQUIRE(MayManageGraphs(), STREAM_CAPTURE_UNSUPPORTED);
  delete executable;
  --live_graphs;
  return CUDA_SUCCESS;
}

// Only the C++ hosts use what follows.

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode) {
  ENTER("cuStreamBeginCapture");
  REQUIRE(state.captures.emplace(stream, "").second, ILLEGAL_STATE);
  return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  ENTER("cuStreamEndCapture");
  REQUIRE(state.captures.contains(stream), ILLEGAL_STATE);
  *graph = new CUgraph_st{state.captures.extract(stream).mapped()};
  ++live_graphs;
  return CUDA_SUCCESS;
}

}  // extern "C"

#include "graphs.h"

#include <algorithm>
#include <unordered_map>

#include "error.h"
#include "hash.h"

namespace cubin_launcher {

struct Graph {
  struct Written {
    cu::GraphNode handle;
    cu::Function function;
    std::vector<uint64_t> words;
  };

  void Destroy() noexcept;

  // Launches of one graph run in order, so two streams must not share it. Unlike a handle, this id
  // tells apart each thread's default stream, and a new stream from an old one at the same address.
  unsigned long long stream = 0;
  std::vector<GraphNode> nodes;
  uint64_t last_used = 0;
  std::atomic<bool> is_leased{false};
  bool has_failed = false;  // Building failed and was reported. Calls now launch plainly.

  cu::Graph handle = nullptr;
  cu::GraphExec executable = nullptr;
  std::vector<Written> written;
};

namespace {

// After this many calls, the extra cost of plain launches is about that of building the graph.
constexpr int kCallsBeforeGraph = 32;
constexpr size_t kMaxGraphs = 256;
constexpr size_t kMaxSightings = 4096;
// A graph must be idle for this many calls before it is evicted. A loop over more graphs than fit
// would otherwise evict each just before its next use.
constexpr uint64_t kIdleBeforeEviction = 4096;

// Without this mode, making or destroying an executable graph would end any other stream's capture.
class RelaxedCaptureMode {
 public:
  explicit RelaxedCaptureMode(std::string_view subject) {
    CUBIN_LAUNCHER_CALL(subject, cuThreadExchangeStreamCaptureMode, &mode_);
  }
  RelaxedCaptureMode(const RelaxedCaptureMode&) = delete;
  ~RelaxedCaptureMode() { GetDriver().cuThreadExchangeStreamCaptureMode(&mode_); }

 private:
  int mode_ = cu::kCaptureModeRelaxed;
};

// A plain launch keeps to the multiprocessors of its stream's green context. A graph's kernels run
// in the context in which the graph was built, whatever the stream.
bool IsInGreenContext(cu::Stream stream, std::string_view subject) {
  if (GetDriver().cuStreamGetGreenCtx == nullptr) return false;
  cu::GreenContext context;
  CUBIN_LAUNCHER_CALL(subject, cuStreamGetGreenCtx, stream, &context);
  return context != nullptr;
}

// Holds one context's graphs, and destroys them only while that context is current and so alive.
class GraphPool {
 public:
  // `stream` is the id of `handle`.
  Graph* Lease(cu::Stream handle, unsigned long long stream, std::span<const GraphNode> nodes,
               std::string_view subject) {
    uint64_t key = Mix(0, stream);
    for (const GraphNode& node : nodes) {
      const auto& [x, y, z] = node.geometry.grid;
      key =
          Mix(Mix(key, reinterpret_cast<uintptr_t>(node.kernel)), uint64_t{x} << 32 | y << 16 | z);
      for (unsigned size : node.geometry.block) key = Mix(key, size);
      key = Mix(key, uint64_t{node.geometry.shared_bytes} << 32 | node.attribute_bits);
    }
    ++calls_;
    const auto found = graphs_.find(key);
    Graph* graph =
        found != graphs_.end() ? &found->second : Admit(key, handle, stream, nodes, subject);
    if (graph == nullptr || graph->is_leased.load(std::memory_order_acquire) || graph->has_failed ||
        graph->stream != stream || !std::ranges::equal(graph->nodes, nodes)) {
      return nullptr;
    }
    graph->is_leased.store(true, std::memory_order_relaxed);
    graph->last_used = calls_;
    return graph;
  }

 private:
  [[gnu::noinline]] Graph* Admit(uint64_t key, cu::Stream handle, unsigned long long stream,
                                 std::span<const GraphNode> nodes, std::string_view subject) {
    if (sightings_.size() == kMaxSightings) sightings_.clear();
    if (++sightings_[key] < kCallsBeforeGraph) return nullptr;
    sightings_.erase(key);
    if (IsInGreenContext(handle, subject)) return nullptr;
    if (graphs_.size() == kMaxGraphs && !Evict(subject)) return nullptr;
    Graph& graph = graphs_[key];
    graph.stream = stream;
    graph.nodes.assign(nodes.begin(), nodes.end());
    return &graph;
  }

  bool Evict(std::string_view subject) {
    const auto oldest =
        std::ranges::min_element(graphs_, {}, [](auto& held) { return held.second.last_used; });
    Graph& graph = oldest->second;
    if (graph.is_leased || calls_ - graph.last_used < kIdleBeforeEviction) return false;
    RelaxedCaptureMode relaxed(subject);
    graph.Destroy();  // The driver lets launches that are under way finish.
    graphs_.erase(oldest);
    return true;
  }

  std::unordered_map<uint64_t, Graph> graphs_;
  std::unordered_map<uint64_t, int> sightings_;  // How often each key without a graph was seen.
  uint64_t calls_ = 0;
};

}  // namespace

void Graph::Destroy() noexcept {
  if (executable != nullptr) GetDriver().cuGraphExecDestroy(std::exchange(executable, nullptr));
  if (handle != nullptr) GetDriver().cuGraphDestroy(std::exchange(handle, nullptr));
  written.clear();
}

GraphLease::GraphLease(uint64_t context, cu::Stream stream, std::span<const GraphNode> nodes,
                       std::string_view subject)
    : stream_(stream), subject_(subject) {
  int capturing;
  CUBIN_LAUNCHER_CALL(subject, cuStreamIsCapturing, stream, &capturing);
  if (capturing != 0) return;
  unsigned long long id;
  CUBIN_LAUNCHER_CALL(subject, cuStreamGetId, stream, &id);

  static std::mutex mutex;
  static auto& pools = *new std::unordered_map<uint64_t, GraphPool>;
  std::lock_guard lock(mutex);
  graph_ = pools[context].Lease(stream, id, nodes, subject);
}

GraphLease::~GraphLease() {
  if (graph_ == nullptr) return;
  if (graph_->executable == nullptr) {
    graph_->Destroy();
    graph_->has_failed = true;
  }
  graph_->is_leased.store(false, std::memory_order_release);
}

void GraphLease::Write(const Launch& launch, void** parameters, std::span<const uint64_t> words) {
  cu::KernelNodeParameters settings{nullptr, graph_->nodes[written_].geometry, parameters};
  if (graph_->executable == nullptr) Add(launch, settings);
  Graph::Written& node = graph_->written[written_++];
  if (graph_->executable != nullptr) {
    if (!words.empty() && std::ranges::equal(words, node.words)) return;
    node.words.clear();
    settings.function = node.function;
    // Launches that are already queued keep the parameters that they had.
    CUBIN_LAUNCHER_CALL(launch.kernel->name(), cuGraphExecKernelNodeSetParams, graph_->executable,
                        node.handle, &settings);
  }
  node.words.assign(words.begin(), words.end());
}

// Nodes are added, not captured: during a capture, no other thread can synchronise the device.
[[gnu::noinline]] void GraphLease::Add(const Launch& launch, cu::KernelNodeParameters& settings) {
  const std::string& name = launch.kernel->name();
  if (written_ == 0) CUBIN_LAUNCHER_CALL(name, cuGraphCreate, &graph_->handle, 0);
  settings.function = launch.kernel->FunctionInCurrentContext();
  const cu::GraphNode* previous = written_ > 0 ? &graph_->written.back().handle : nullptr;
  cu::GraphNode node;
  CUBIN_LAUNCHER_CALL(name, cuGraphAddKernelNode, &node, graph_->handle, previous, written_ > 0,
                      &settings);
  for (const cu::LaunchAttribute& attribute : launch.attributes) {
    CUBIN_LAUNCHER_CALL(name, cuGraphKernelNodeSetAttribute, node, attribute.id, attribute.value);
  }
  graph_->written.push_back({node, settings.function, {}});
}

void GraphLease::Send() {
  if (graph_->executable == nullptr) {
    RelaxedCaptureMode relaxed(subject_);
    cu::GraphExec executable;
    // With no flags, the kernels run at the priority of the stream.
    CUBIN_LAUNCHER_CALL(subject_, cuGraphInstantiateWithFlags, &executable, graph_->handle, 0);
    graph_->executable = executable;
  }
  CUBIN_LAUNCHER_CALL(subject_, cuGraphLaunch, graph_->executable, stream_);
}

}  // namespace cubin_launcher

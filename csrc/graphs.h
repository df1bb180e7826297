// GraphLease sends a call's launches as one CUDA graph, rewriting its parameters for each call.
//
// A graph belongs to a stream and a sequence of launches, not to a plan, so that none has to be
// destroyed when a function is collected. That could happen in a capture, or after a fork.
#ifndef CUBIN_LAUNCHER_GRAPHS_H_
#define CUBIN_LAUNCHER_GRAPHS_H_

#include <span>

#include "plan.h"

namespace cubin_launcher {

// The part of one launch that is the same in all calls that share a graph.
struct GraphNode {
  const Kernel* kernel;
  cu::Geometry geometry;
  uint32_t attribute_bits;

  bool operator==(const GraphNode&) const = default;
};

struct Graph;

// Borrows a graph, which no other thread can use meanwhile. The stream's context must be current.
class GraphLease {
 public:
  // The lease is empty if the call must launch plainly: during a capture, in a green context, until
  // these launches have been seen often enough, and while another thread has their graph or there
  // is no room for it.
  GraphLease(uint64_t context, cu::Stream stream, std::span<const GraphNode> nodes,
             std::string_view subject);
  GraphLease(const GraphLease&) = delete;
  ~GraphLease();

  explicit operator bool() const { return graph_ != nullptr; }

  // Sets the next node's parameters. `words` has their values, or is empty if any exceeds a word.
  void Write(const Launch& launch, void** parameters, std::span<const uint64_t> words);

  void Send();

 private:
  void Add(const Launch& launch, cu::KernelNodeParameters& settings);

  Graph* graph_ = nullptr;
  cu::Stream stream_;
  std::string_view subject_;
  size_t written_ = 0;
};

}  // namespace cubin_launcher

#endif  // CUBIN_LAUNCHER_GRAPHS_H_

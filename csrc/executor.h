// Declares the executor, which resolves a call without touching GPU state, and then runs it.
#ifndef CUBIN_LAUNCHER_EXECUTOR_H_
#define CUBIN_LAUNCHER_EXECUTOR_H_

#include <memory>
#include <vector>

#include "graphs.h"
#include "placement.h"
#include "plan.h"

namespace cubin_launcher {

inline uint64_t Aligned(uint64_t address) { return (address + kMaxAlignment - 1) & -kMaxAlignment; }

// The working memory of one call. Frames are reused, so that a warm call allocates nothing.
struct Frame {
  Call call;
  std::shared_ptr<const void> plan_owner;
  Choices choices;
  std::vector<Slot> slots;
  std::vector<const Variant*> variants;  // The variant chosen for each step.
  int64_t scratch_bytes = 0;

  std::vector<uint64_t> addresses;  // Indexed by storage.
  std::vector<int64_t> extents;     // Backs the Layout that Concretize returned last.
  std::vector<uint64_t> words;      // The value of each parameter that has at most 8 bytes.
  std::vector<void*> parameters;
  std::vector<cu::TensorMap> tensor_maps;
  std::vector<char> struct_bytes;
  std::vector<GraphNode> nodes;
  std::vector<void*> owned;  // The host's own objects for buffers and result tensors.

  Frame* next_idle = nullptr;

  Layout Concretize(const SymbolicLayout& layout);

  void ForgetArguments() {
    call.ClearArguments();
    call.device = nullptr;
    choices.StartCall();
  }
};

// Borrows a frame from the thread's pool; calls nest when a host's allocator runs other code.
class FrameLease {
 public:
  FrameLease();
  FrameLease(const FrameLease&) = delete;
  ~FrameLease();

  Frame& operator*() const { return *frame_; }

 private:
  Frame*& idle_;
  Frame* frame_;
};

// Returns whether the call has the plan's GPU, and its kinds, dtypes and ranks of arguments.
bool Matches(const Plan& plan, const Call& call);

// Chooses each step's variant and computes every size, for a call that matches. Returns false if
// the plan does not serve the call; throws ValueError if it does but a grid is out of range.
bool Resolve(const Plan& plan, Frame& frame);

// Allocates and launches what Resolve chose. Every kernel is loaded before the first is launched.
void Run(const Plan& plan, Frame& frame);

// Launches on the caller's memory: `workspace`, and the results already in `frame.addresses`.
void RunOn(const Plan& plan, Frame& frame, uint64_t workspace);

}  // namespace cubin_launcher

#endif  // CUBIN_LAUNCHER_EXECUTOR_H_

// Which GPU a call runs on, judged by where its tensors are.
#ifndef CUBIN_LAUNCHER_PLACEMENT_H_
#define CUBIN_LAUNCHER_PLACEMENT_H_

#include <optional>

#include "call.h"

namespace cubin_launcher {

constexpr int kNoTensors = -1;  // On a GPU, that is. The call may have some in pinned memory.
constexpr int kUnusableTensors = -2;

// The ordinal of the one GPU that holds all tensors, or one of the values above.
//
// A tensor in pinned host memory is from then on described as that GPU sees it, and has the flag
// kInHostMemory. A tensor whose address is only an offset into no memory gets a null pointer.
int CommonDevice(std::vector<Argument>& arguments);

// What the driver knows about an address.
struct Allocation {
  uint64_t start;
  uint64_t bytes;
  int ordinal;
  bool is_host_memory;
};

// Empty if no GPU can reach the address. `device` gives the context in which the driver is asked.
std::optional<Allocation> AllocationAround(uint64_t address, const Device& device);

}  // namespace cubin_launcher

#endif  // CUBIN_LAUNCHER_PLACEMENT_H_

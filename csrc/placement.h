// Finds which GPU a call runs on, from where its tensors are.
#ifndef CUBIN_LAUNCHER_PLACEMENT_H_
#define CUBIN_LAUNCHER_PLACEMENT_H_

#include <optional>

#include "call.h"

namespace cubin_launcher {

constexpr int kNoTensors = -1;  // No tensor is on a GPU, though some may be in pinned memory.
constexpr int kUnusableTensors = -2;

// Returns the ordinal of the one GPU that holds all tensors, or one of the values above.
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

// Returns nullopt if no GPU can reach the address. The driver is asked in `device`'s context.
std::optional<Allocation> AllocationAround(uint64_t address, const Device& device);

}  // namespace cubin_launcher

#endif  // CUBIN_LAUNCHER_PLACEMENT_H_

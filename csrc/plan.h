// Defines Plan, the immutable data that says what a wrapper or a direct launch does for a family of
// calls. An `int32_t` that stands for a size or a value is the index of a slot.
#ifndef CUBIN_LAUNCHER_PLAN_H_
#define CUBIN_LAUNCHER_PLAN_H_

#include <array>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "choices.h"
#include "expr.h"
#include "kernel.h"

namespace cubin_launcher {

constexpr int kPlanFormat = 1;
constexpr int kMaxTensorMapRank = 5;
constexpr int64_t kMaxAlignment = 256;  // No buffer or scratch memory needs more.

// What an argument must be for the plan to apply. Its fields mirror those of Argument.
struct Input {
  Kind kind;
  int32_t tag = 0;
  int64_t value = 0;
  std::optional<std::string> data;  // Unset for bytes where only the length, `value`, counts.
  int64_t dtype = 0;
  int32_t rank = 0;
};

// Storages are numbered: the arguments, then the buffers.
struct Pointer {
  int32_t storage;
  int32_t byte_offset;
};

struct TensorMap {
  Pointer base;
  std::vector<int32_t> shape;         // Innermost first, as the driver wants them.
  std::vector<int32_t> byte_strides;  // The strides of all but the innermost dimension.
  std::vector<uint32_t> box;
  int element_type;
  int element_bytes;
  int swizzle;
  bool fill_nan;
};

struct Parameter {
  enum class Source : uint8_t {
    kSlot,
    kPointer,
    kScratch,
    kScratchPart,
    kTensorMap,
    kArgument,
    kLiteral,
    kStruct
  };
  Source source;
  int32_t index = 0;  // Selects the slot, tensor map, argument, literal or struct, or is an offset.
  Pointer pointer = {};
};

// Zeros, over which each piece is written in turn.
struct Struct {
  struct Piece {
    int32_t offset;
    int32_t size;
    Parameter value;
  };
  size_t start;  // Where it is built, among all the structs of its launch.
  int32_t size;
  std::vector<Piece> pieces;
};

// The bytes that a built-in step fills with zeros, where they are contiguous.
struct Clearing {
  Pointer start;
  int32_t bytes;
};

struct Launch {
  Kernel* kernel;
  std::array<int32_t, 3> grid;
  std::array<int32_t, 3> block;
  int32_t shared_bytes;
  int64_t scratch_bytes_per_block;
  int cluster_size;
  std::vector<cu::LaunchAttribute> attributes;
  uint32_t attribute_bits;  // `attributes` without `is_dependent`, packed for quick comparison.
  bool is_dependent;
  bool has_long_parameters;  // Some parameter may not fit in a word.
  std::optional<Clearing> clearing;
  std::vector<Parameter> parameters;
  std::vector<TensorMap> tensor_maps;
  std::vector<std::string> literals;
  std::vector<Struct> structs;
};

struct Variant {
  Program program;  // Checks the variant's conditions, then computes its launches' values.
  std::vector<Launch> launches;
};

struct Step {
  uint64_t list_id = NewListId();
  std::vector<Variant> variants;
  std::vector<int32_t> first_used;  // Indices of the buffers that this step is first to use.
  std::vector<int32_t> last_used;
};

struct SymbolicLayout {
  DLDataType dtype;
  std::vector<int32_t> shape;
  std::vector<int32_t> strides;
};

struct Buffer {
  SymbolicLayout layout;
  std::optional<int32_t> workspace_offset;  // Set for a temporary, unset for part of the result.
};

struct ResultTensor {
  int32_t storage;
  bool whole;  // The result is the argument or buffer itself, so no view is needed.
  SymbolicLayout layout;
  int32_t byte_offset;
  bool detached;  // A view of an argument that autograd would not follow back to it.
  std::vector<int32_t> copy_steps;  // Steps that only copy here, if the caller owns the results.
};

// One node of the result, in prefix order. `value` is a slot for a number, an index for a tensor,
// and otherwise what it is in an Argument.
struct ResultNode {
  Kind kind;
  int32_t tag = 0;
  int64_t value = 0;
  std::string data;
};

struct Plan {
  std::string name;
  int capability;
  std::vector<Input> inputs;
  Program program;  // Checks the guards, then computes the sizes of buffers and results.
  std::vector<Buffer> buffers;
  int32_t buffer_alignment;  // A power of two.
  // The temporaries share one allocation of `workspace_bytes` unless that exceeds the budget.
  int32_t workspace_bytes;
  int32_t workspace_budget;
  std::vector<Step> steps;
  std::vector<ResultTensor> result_tensors;
  std::vector<ResultNode> result;
  std::vector<int32_t> version_bumps;  // Arguments that eager torch would mark as changed.
  std::vector<int32_t> written_inputs;
  int32_t slot_count;
  size_t max_parameters = 0;
  size_t max_tensor_maps = 0;
  size_t max_struct_bytes = 0;
};

// Returns the CUBIN with this SHA-256, or throws.
using ImageFinder = std::function<std::string_view(const std::string& digest)>;

// Throws ValueError if the plan is damaged.
std::shared_ptr<const Plan> ReadPlan(std::string_view json, const ImageFinder& find_image);

}  // namespace cubin_launcher

#endif  // CUBIN_LAUNCHER_PLAN_H_

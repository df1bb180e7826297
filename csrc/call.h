// Defines Call: the flat arguments, device, stream and Host of one call, as the executor sees it.
#ifndef CUBIN_LAUNCHER_CALL_H_
#define CUBIN_LAUNCHER_CALL_H_

#include <dlpack/dlpack.h>

#include <algorithm>
#include <bit>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "device.h"

namespace cubin_launcher {

enum class Kind : uint8_t {
  kNone,
  kBool,
  kInt,
  kUnsigned,  // An integer in [2^63, 2^64), as its bit pattern.
  kFloat,
  kText,
  kBytes,
  kDType,
  kTensor,
  kConstant,  // An object that only Python understands, known here by a number.
  kGroup,     // A container; its items follow it.
};

inline constexpr std::string_view kKindNames[] = {"none",   "bool",     "int",   "unsigned",
                                                  "float",  "text",     "bytes", "dtype",
                                                  "tensor", "constant", "group"};

// Python numbers its own container types after these.
enum GroupTag : int32_t { kTuple, kList, kDict, kKeywords };

enum TensorFlag : int32_t {
  kRequiresGrad = 1,
  kReadOnly = 2,
  kLazyNegative = 4,
  kLazyConjugate = 8,
  kInHostMemory = 16,
  kHasOwnRules = 32  // Its class overrides torch's functions. Only a jit function is told.
};

struct Argument {
  Kind kind = Kind::kNone;
  int32_t tag = 0;    // A group's GroupTag, or a tensor's TensorFlags.
  int64_t value = 0;  // A group's length, or the index where a tensor first appears.
  std::string_view data = {};
  DLTensor tensor = {};
  void* owner = nullptr;  // The host's own object for a tensor.
};

inline constexpr DLDataType kByte = {kDLUInt, 8, 1};

inline int64_t PackDType(DLDataType dtype) { return std::bit_cast<uint32_t>(dtype); }

inline DLDataType UnpackDType(int64_t packed) {
  return std::bit_cast<DLDataType>(static_cast<uint32_t>(packed));
}

inline uint64_t AddressOf(const DLTensor& tensor) {
  return reinterpret_cast<uint64_t>(tensor.data) + tensor.byte_offset;
}

inline int64_t StrideOf(const DLTensor& tensor, int dim) {
  if (tensor.strides != nullptr) return tensor.strides[dim];
  uint64_t stride = 1;
  for (int inner = dim + 1; inner < tensor.ndim; ++inner) stride *= tensor.shape[inner];
  return static_cast<int64_t>(stride);
}

inline std::span<const int64_t> ShapeOf(const DLTensor& tensor) {
  return {tensor.shape, static_cast<size_t>(tensor.ndim)};
}

inline bool IsEmpty(const DLTensor& tensor) { return std::ranges::count(ShapeOf(tensor), 0) > 0; }

inline bool IsOnGpu(const DLTensor& tensor) {
  const auto [type, ordinal] = tensor.device;
  return (type == kDLCUDA || type == kDLCUDAManaged) && ordinal >= 0;
}

// An axis of size 1 may have any stride.
inline bool IsContiguous(const DLTensor& tensor) {
  if (tensor.strides == nullptr) return true;
  uint64_t expected = 1;
  for (int dim = tensor.ndim; dim-- > 0; expected *= tensor.shape[dim]) {
    if (static_cast<uint64_t>(tensor.strides[dim]) != expected && tensor.shape[dim] != 1) {
      return IsEmpty(tensor);
    }
  }
  return true;
}

inline int64_t ItemBytes(DLDataType dtype) { return dtype.bits * dtype.lanes / 8; }

inline uint64_t ContiguousBytes(const DLTensor& tensor) {
  uint64_t bytes = ItemBytes(tensor.dtype);
  for (int64_t size : ShapeOf(tensor)) bytes *= size;
  return bytes;
}

// State outside the arguments that a plan may depend on.
enum class Fact : uint8_t {
  kGradEnabled,
  kInferenceMode,
  kAutocast,
  kSettings,
  kCapturing,
  kDevice,
  kMultiprocessors
};

struct Layout {
  DLDataType dtype;
  std::span<const int64_t> shape;
  std::span<const int64_t> strides;
};

// Returns the bytes spanned. Plans check that this fits in 64 bits. No stride may be negative.
inline int64_t BytesOf(const Layout& layout) {
  int64_t span = 1;
  for (size_t i = 0; i < layout.shape.size(); ++i) {
    if (layout.shape[i] == 0) return 0;
    span += (layout.shape[i] - 1) * layout.strides[i];
  }
  return span * ItemBytes(layout.dtype);
}

// The caller's side of a call, which allocates and owns the buffers.
class Host {
 public:
  // Returns a fact that only the caller's framework knows: any before Fact::kCapturing.
  virtual int64_t Ask(Fact) { return 0; }
  // Allocates buffer `index` for the call's stream. The host frees what is never released.
  virtual uint64_t Allocate(int index, const Layout& layout) = 0;
  virtual void Release(int index) = 0;
  // Frees the inputs whose last use was this step. It is called if Call::frees_inputs is set.
  virtual void FreeInputsAfter(size_t) {}
  // The driver may block from here until the next call to the host.
  virtual void Launching() {}

 protected:
  ~Host() = default;
};

// New Arguments copy this. It is not const, or GCC would clear each with slow-starting `rep stos`.
[[gnu::used]] inline Argument blank_argument;

struct Call {
  Argument& Add(Kind kind, int64_t value = 0) {
    Argument& added = arguments.emplace_back(blank_argument);
    added.kind = kind;
    added.value = value;
    return added;
  }

  // Tensors that have the same owner are one argument given twice.
  Argument& AddTensor(void* owner) {
    Argument& added = Add(Kind::kTensor, owner ? FindOwner(owner) : arguments.size());
    added.owner = owner;
    return added;
  }

  void ClearArguments() {
    arguments.clear();
    owner_table_.clear();
  }

  std::vector<Argument> arguments;
  // Holds sizes and strides for tensors whose owners keep none in DLPack's form.
  std::vector<std::vector<int64_t>> geometries;
  const Device* device = nullptr;
  cu::Stream stream = nullptr;
  Host* host = nullptr;
  bool uses_graphs = false;
  bool frees_inputs = false;

 private:
  static constexpr size_t kQuickerToSearch = 64;

  // Returns the index of the first argument with this owner, or else the number of arguments.
  size_t FindOwner(void* owner) {
    if (arguments.size() > kQuickerToSearch) return FindOwnerAmongMany(owner);
    return std::ranges::find(arguments, owner, &Argument::owner) - arguments.begin();
  }

  size_t FindOwnerAmongMany(void* owner);

  // A hash table of indices into `arguments`, which allocates nothing once it has grown.
  std::vector<size_t> owner_table_;
  size_t arguments_in_table_ = 0;
};

}  // namespace cubin_launcher

#endif  // CUBIN_LAUNCHER_CALL_H_

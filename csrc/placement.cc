#include "placement.h"

#include "error.h"

namespace cubin_launcher {
namespace {

// The driver maps memory from here upwards. DLPack gives a view of a tensor that has no memory an
// address that is just the view's offset, so only a lower address is worth asking the driver about.
constexpr uint64_t kLowestUsualAddress = uint64_t{1} << 33;

constexpr std::string_view kSubject = "a tensor";

bool IsOnHost(const DLTensor& tensor) {
  return tensor.device.device_type == kDLCPU || tensor.device.device_type == kDLCUDAHost;
}

bool HasUsualAddress(const DLTensor& tensor) {
  return reinterpret_cast<uint64_t>(tensor.data) >= kLowestUsualAddress || IsEmpty(tensor);
}

template <typename Value>
std::optional<Value> Ask(cu::PointerAttribute attribute, uint64_t address) {
  Value value;
  if (GetDriver().cuPointerGetAttribute(&value, attribute, address) != 0) return std::nullopt;
  return value;
}

bool IsPinned(uint64_t address) {
  return Ask<unsigned>(cu::PointerAttribute::kMemoryType, address) == cu::kMemoryTypeHost;
}

// Returns the address by which kernels reach the tensor, or null if they cannot.
void* AddressOnGpu(const DLTensor& tensor, const Device& device) {
  ContextScope context(device, kSubject);
  if (IsOnHost(tensor) && !IsPinned(AddressOf(tensor))) return nullptr;
  return Ask<void*>(cu::PointerAttribute::kDevicePointer, AddressOf(tensor)).value_or(nullptr);
}

void AskDriverAbout(Argument& argument, const Device& device) {
  DLTensor& tensor = argument.tensor;
  void* address = IsEmpty(tensor) ? nullptr : AddressOnGpu(tensor, device);
  if (IsOnHost(tensor)) {
    if (address == nullptr && !IsEmpty(tensor)) return;
    tensor.device = {kDLCUDA, device.ordinal};
    argument.tag |= kInHostMemory;
  }
  tensor.data = address;
  tensor.byte_offset = 0;
}

[[gnu::noinline, gnu::cold]] int CommonDeviceOfUnusualTensors(std::vector<Argument>& arguments) {
  auto is_on_gpu = [](const Argument& argument) {
    return argument.kind == Kind::kTensor && IsOnGpu(argument.tensor);
  };
  const auto first = std::ranges::find_if(arguments, is_on_gpu);
  const int common = first == arguments.end() ? kNoTensors : first->tensor.device.device_id;
  bool are_usable = true;
  for (Argument& argument : arguments) {
    if (argument.kind != Kind::kTensor) continue;
    DLTensor& tensor = argument.tensor;
    if (tensor.data == nullptr) tensor.byte_offset = 0;
    try {
      if (IsOnHost(tensor) || (IsOnGpu(tensor) && tensor.data && !HasUsualAddress(tensor))) {
        const int ordinal = common == kNoTensors ? CurrentDeviceOrdinal(kSubject) : common;
        AskDriverAbout(argument,
                       GetDevice(IsOnHost(tensor) ? ordinal : tensor.device.device_id, kSubject));
      }
    } catch (const ffi::Error&) {
      // With no driver, a CPU tensor is refused for being on the CPU. Any other call fails later,
      // with an error that names its function.
    }
    are_usable &= IsOnGpu(tensor) && (tensor.data != nullptr || IsEmpty(tensor)) &&
                  (common == kNoTensors || tensor.device.device_id == common);
  }
  return are_usable ? common : kUnusableTensors;
}

}  // namespace

int CommonDevice(std::vector<Argument>& arguments) {
  int common = kNoTensors;
  for (const Argument& argument : arguments) {
    if (argument.kind != Kind::kTensor) continue;
    const DLTensor& tensor = argument.tensor;
    const int ordinal = tensor.device.device_id;
    if (!IsOnGpu(tensor) || (common != kNoTensors && common != ordinal) || !HasUsualAddress(tensor))
        [[unlikely]] {
      return CommonDeviceOfUnusualTensors(arguments);
    }
    common = ordinal;
  }
  return common;
}

std::optional<Allocation> AllocationAround(uint64_t address, const Device& device) {
  ContextScope context(device, kSubject);
  const auto ordinal = Ask<int>(cu::PointerAttribute::kDeviceOrdinal, address);
  uint64_t start, bytes;
  if (!ordinal || GetDriver().cuMemGetAddressRange(&start, &bytes, address)) return std::nullopt;
  return Allocation{start, bytes, *ordinal, IsPinned(address)};
}

}  // namespace cubin_launcher

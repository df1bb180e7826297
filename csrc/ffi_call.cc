#include "ffi_call.h"

#include <tvm/ffi/container/array.h>
#include <tvm/ffi/container/map.h>
#include <tvm/ffi/extra/c_env_api.h>

#include "tensors.h"

namespace cubin_launcher {
namespace {

constexpr int kMaxFfiNesting = 32;

// A short string lives inside its Any, so `value` must stay where it is for the whole call.
[[gnu::noinline]] void Flatten(const std::string& function, const TVMFFIAny& value, size_t position,
                               int depth, Call& call) {
  auto add = [&](Kind kind, int64_t number) { call.Add(kind, number); };
  auto add_data = [&](Kind kind, TVMFFIByteArray bytes) {
    call.Add(kind).data = {bytes.data, bytes.size};
  };

  switch (value.type_index) {
    case kTVMFFINone:
      return add(Kind::kNone, 0);
    case kTVMFFIBool:
      return add(Kind::kBool, value.v_int64);
    case kTVMFFIInt:
      return add(Kind::kInt, value.v_int64);
    case kTVMFFIFloat:
      return add(Kind::kFloat, value.v_int64);
    case kTVMFFIDataType:
      return add(Kind::kDType, PackDType(value.v_dtype));
    case kTVMFFIRawStr:
      return add_data(Kind::kText, {value.v_c_str, std::strlen(value.v_c_str)});
    case kTVMFFISmallStr:
      return add_data(Kind::kText, TVMFFISmallBytesGetContentByteArray(&value));
    case kTVMFFIStr:
      return add_data(Kind::kText, *TVMFFIBytesGetByteArrayPtr(value.v_obj));
    case kTVMFFIByteArrayPtr:
      return add_data(Kind::kBytes, *static_cast<const TVMFFIByteArray*>(value.v_ptr));
    case kTVMFFISmallBytes:
      return add_data(Kind::kBytes, TVMFFISmallBytesGetContentByteArray(&value));
    case kTVMFFIBytes:
      return add_data(Kind::kBytes, *TVMFFIBytesGetByteArrayPtr(value.v_obj));
    case kTVMFFIDLTensorPtr:
      call.AddTensor(nullptr).tensor = *static_cast<const DLTensor*>(value.v_ptr);
      return;
    case kTVMFFITensor:
      call.AddTensor(value.v_obj).tensor = *TVMFFITensorGetDLTensorPtr(value.v_obj);
      return;
    case kTVMFFIArray:
      if (depth < kMaxFfiNesting) {
        const auto* items = reinterpret_cast<const ffi::ArrayObj*>(value.v_obj);
        add(Kind::kGroup, static_cast<int64_t>(items->size()));
        for (const ffi::Any& item : *items) {
          Flatten(function, reinterpret_cast<const TVMFFIAny&>(item), position, depth + 1, call);
        }
        return;
      }
  }
  Throw("TypeError", function, "(): through tvm-ffi, argument ", position,
        " must be a tensor, a signed 64-bit number, None, text, bytes, a dtype or an array of "
        "these, got ",
        ffi::AnyView::CopyFromTVMFFIAny(value).GetTypeKey(), "; call the Python function instead");
}

// Frame::owned holds a reference to each buffer, to the workspace, and to each result tensor.
class FfiHost final : public Host {
 public:
  explicit FfiHost(Frame& frame) : frame_(frame) { frame.call.host = this; }

  ~FfiHost() {
    for (void* handle : frame_.owned) TVMFFIObjectDecRef(handle);
    frame_.owned.clear();
  }

  ffi::Any Execute(const Plan& plan) {
    CheckResultCanBeCarried(plan);
    name_ = plan.name;
    frame_.owned.resize(plan.buffers.size() + 1 + plan.result_tensors.size());
    Run(plan, frame_);
    const ResultNode* node = plan.result.data();
    return MakeFfiResult(node, frame_.slots.data(), [&](size_t i) { return MakeTensor(plan, i); });
  }

  uint64_t Allocate(int index, const Layout& layout) override {
    const Call& call = frame_.call;
    // The host's allocator orders memory on the host's stream, which cl.stream has replaced.
    const bool use_host = TVMFFIEnvGetDLPackManagedTensorAllocator() && !StreamOverride();
    const ffi::Tensor tensor = use_host
                                   ? AllocateFromEnvironment(layout, *call.device)
                                   : AllocateOnStream(layout, *call.device, call.stream, name_);
    Keep(index, tensor);
    return AddressOf(*tensor.GetDLTensorPtr());
  }

  void Release(int index) override {
    TVMFFIObjectDecRef(std::exchange(frame_.owned[index], nullptr));
  }

 private:
  void Keep(size_t index, const ffi::Tensor& tensor) {
    TVMFFIObjectIncRef(frame_.owned[index] = HandleOf(tensor));
  }

  static void CheckResultCanBeCarried(const Plan& plan) {
    for (const ResultNode& node : plan.result) {
      if (node.kind == Kind::kConstant || node.kind == Kind::kUnsigned) {
        Throw("TypeError", plan.name,
              "(): the result holds a value that tvm-ffi cannot carry; call the Python function");
      }
    }
  }

  ffi::Tensor MakeTensor(const Plan& plan, size_t index) {
    const size_t kept = plan.buffers.size() + 1 + index;
    if (frame_.owned[kept] == nullptr) {
      const ResultTensor& result = plan.result_tensors[index];
      const ffi::Tensor base = Base(result.storage);
      Keep(kept, result.whole ? base
                              : ViewOf(base, frame_.Concretize(result.layout),
                                       frame_.slots[result.byte_offset]));
    }
    return TensorFromHandle(frame_.owned[kept]);
  }

  ffi::Tensor Base(size_t storage) const {
    const std::vector<Argument>& arguments = frame_.call.arguments;
    if (storage >= arguments.size())
      return TensorFromHandle(frame_.owned[storage - arguments.size()]);
    const Argument& argument = arguments[storage];
    return argument.owner ? TensorFromHandle(argument.owner) : Borrow(argument.tensor);
  }

  Frame& frame_;
  std::string_view name_;
};

}  // namespace

void ReadFfiArguments(const std::string& function, std::span<const ffi::AnyView> arguments,
                      Call& call) {
  for (size_t i = 0; i < arguments.size(); ++i) {
    const auto& value = reinterpret_cast<const TVMFFIAny&>(arguments[i]);
    if (value.type_index == kTVMFFIDLTensorPtr) {  // This is what a C++ host passes.
      call.AddTensor(nullptr).tensor = *static_cast<const DLTensor*>(value.v_ptr);
    } else if (value.type_index == kTVMFFINone) {
      call.Add(Kind::kNone);
    } else {
      Flatten(function, value, i, 0, call);
    }
  }
}

void PlaceFfiCall(const std::string& function, Call& call) {
  int ordinal = CommonDevice(call.arguments);
  if (ordinal == kNoTensors) ordinal = CurrentDeviceOrdinal(function);
  call.device = ordinal == kUnusableTensors ? nullptr : &GetDevice(ordinal, function);
  call.stream =
      call.device ? StreamOverride().value_or(TVMFFIEnvGetStream(kDLCUDA, ordinal)) : nullptr;
}

ffi::Any MakeFfiResult(const ResultNode*& next, const Slot* slots,
                       const std::function<ffi::Any(size_t)>& make_tensor) {
  const ResultNode& node = *next++;
  switch (node.kind) {
    case Kind::kBool:
      return node.value != 0;
    case Kind::kInt:
      return slots[node.value];
    case Kind::kFloat:
      return std::bit_cast<double>(slots[node.value]);
    case Kind::kText:
      return ffi::String(node.data);
    case Kind::kBytes:
      return ffi::Bytes(node.data);
    case Kind::kDType:
      return UnpackDType(node.value);
    case Kind::kTensor:
      return make_tensor(node.value);
    case Kind::kGroup:
      break;
    default:
      return nullptr;
  }
  ffi::Array<ffi::Any> items;
  items.reserve(node.value);
  for (int64_t i = 0; i < node.value; ++i) items.push_back(MakeFfiResult(next, slots, make_tensor));
  if (node.tag != kDict) return items;
  ffi::Map<ffi::Any, ffi::Any> map;
  for (int64_t i = 0; i + 1 < node.value; i += 2) map.Set(items[i], items[i + 1]);
  return map;
}

ffi::Any CallFromFfi(Function& function, std::span<const Argument> bound,
                     std::span<const ffi::AnyView> arguments, bool uses_graphs) {
  FrameLease lease;
  Frame& frame = *lease;
  frame.call.uses_graphs = uses_graphs;
  frame.call.arguments.assign(bound.begin(), bound.end());
  ReadFfiArguments(function.name(), arguments, frame.call);
  PlaceFfiCall(function.name(), frame.call);
  FfiHost host(frame);
  return host.Execute(function.Select(frame));
}

}  // namespace cubin_launcher

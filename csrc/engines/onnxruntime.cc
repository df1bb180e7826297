// A library's exports as custom operators of ONNX Runtime's CUDA execution provider.
#include <onnxruntime_c_api.h>

#include "node.h"

namespace cubin_launcher::engines {
namespace {

// This is the first version with KernelContext_GetScratchBuffer.
constexpr uint32_t kApiVersion = 18;
static_assert(ORT_API_VERSION >= kApiVersion, "the header must be of ONNX Runtime 1.18 or newer");

const OrtApi* ort;

struct Failure {
  OrtStatus* status;
};

void Check(OrtStatus* status) {
  if (status != nullptr) throw Failure{status};
}

// Tests the status of a call that fails only if an attribute is absent or of another type.
bool Succeeds(OrtStatus* status) {
  ort->ReleaseStatus(status);
  return status == nullptr;
}

template <typename Body>
OrtStatus* Guarded(Body body) noexcept {
  try {
    body();
    return nullptr;
  } catch (const Failure& failure) {
    return failure.status;
  } catch (const ffi::Error& error) {
    const bool is_argument = error.kind() == "TypeError" || error.kind() == "ValueError";
    return ort->CreateStatus(is_argument ? ORT_INVALID_ARGUMENT : ORT_FAIL,
                             error.message().c_str());
  } catch (const std::exception& error) {
    return ort->CreateStatus(ORT_FAIL, error.what());
  }
}

class Memory final : public NodeMemory {
 public:
  Memory(OrtKernelContext* context, const OrtMemoryInfo* place, const std::vector<bool>& is_used)
      : context_(context), place_(place), is_used_(is_used) {}

  // Freeing now is safe, because the arena reuses a block only in stream order.
  ~Memory() {
    for (void* block : blocks_) ort->ReleaseStatus(ort->AllocatorFree(allocator_, block));
    if (allocator_ != nullptr) ort->ReleaseAllocator(allocator_);
  }

  std::optional<void*> Output(size_t index, std::span<const int64_t> shape, bool) override {
    if (index >= is_used_.size() || !is_used_[index]) return std::nullopt;
    OrtValue* value;
    void* data;
    Check(ort->KernelContext_GetOutput(context_, index, shape.data(), shape.size(), &value));
    Check(ort->GetTensorMutableData(value, &data));
    return data;
  }

  void* Scratch(int64_t bytes) override {
    if (bytes == 0) return nullptr;
    if (allocator_ == nullptr)
      Check(ort->KernelContext_GetAllocator(context_, place_, &allocator_));
    void* block;
    Check(ort->KernelContext_GetScratchBuffer(context_, place_, bytes, &block));
    return blocks_.emplace_back(block);
  }

 private:
  OrtKernelContext* context_;
  const OrtMemoryInfo* place_;
  const std::vector<bool>& is_used_;
  OrtAllocator* allocator_ = nullptr;
  std::vector<void*> blocks_;
};

// One node of a session, which may run it on several threads at once.
class Node {
 public:
  Node(const NodeType& type, const OrtKernelInfo* info) : type_(type) {
    CheckLibrary(info);
    for (const auto& [name, kind, is_choice] : type.parameters) {
      if (is_choice) {
        arguments_.push_back(Choice(info, name));
      } else {
        arguments_.push_back(
            {.kind = kind, .value = kind == Kind::kTensor ? 0 : Number(info, name, kind)});
      }
    }
    size_t outputs;
    Check(ort->KernelInfo_GetOutputCount(info, &outputs));
    for (size_t i = 0; i < outputs; ++i) {
      size_t terminated_length = 0;
      Check(ort->KernelInfo_GetOutputName(info, i, nullptr, &terminated_length));
      is_used_.push_back(terminated_length > 1);
    }
  }

  void Compute(OrtKernelContext* context) const {
    std::vector<Argument> arguments = arguments_;
    std::vector<std::vector<int64_t>> shapes(type_.inputs.size());
    const OrtMemoryInfo* place = nullptr;
    int ordinal = 0;
    size_t index = 0, given;
    Check(ort->KernelContext_GetInputCount(context, &given));
    for (Argument& argument : arguments) {
      if (argument.kind != Kind::kTensor) continue;
      const OrtValue* value = nullptr;
      if (index < given) Check(ort->KernelContext_GetInput(context, index, &value));
      if (value == nullptr) {
        argument.kind = Kind::kNone;
        ++index;
        continue;
      }
      Check(ort->GetTensorMemoryInfo(value, &place));
      Check(ort->MemoryInfoGetId(place, &ordinal));
      argument.tensor = Describe(value, type_.inputs[index].dtype, ordinal, shapes[index]);
      ++index;
    }
    void* stream;
    Check(ort->KernelContext_GetGPUComputeStream(context, &stream));
    Memory memory(context, place, is_used_);
    RunNode(type_, arguments, ordinal, stream, memory);
  }

 private:
  static DLTensor Describe(const OrtValue* value, DLDataType dtype, int ordinal,
                           std::vector<int64_t>& shape) {
    OrtTensorTypeAndShapeInfo* info;
    Check(ort->GetTensorTypeAndShape(value, &info));
    const std::unique_ptr<OrtTensorTypeAndShapeInfo, decltype(ort->ReleaseTensorTypeAndShapeInfo)>
        owner(info, ort->ReleaseTensorTypeAndShapeInfo);
    size_t rank;
    Check(ort->GetDimensionsCount(info, &rank));
    shape.resize(rank);
    Check(ort->GetDimensions(info, shape.data(), rank));
    void* data;
    Check(ort->GetTensorMutableData(const_cast<OrtValue*>(value), &data));
    return {data, {kDLCUDA, ordinal}, static_cast<int32_t>(rank), dtype, shape.data(), nullptr, 0};
  }

  int64_t Number(const OrtKernelInfo* info, const std::string& name, Kind kind) const {
    int64_t integer;
    float real;
    if (Succeeds(ort->KernelInfoGetAttribute_int64(info, name.c_str(), &integer))) {
      return kind == Kind::kInt ? integer : std::bit_cast<int64_t>(static_cast<double>(integer));
    }
    if (kind == Kind::kFloat &&
        Succeeds(ort->KernelInfoGetAttribute_float(info, name.c_str(), &real))) {
      return std::bit_cast<int64_t>(double{real});
    }
    ThrowMissingNumber(type_, name, kind);
  }

  // An attribute that is missing stands for None. The export checks the value when the node runs.
  Argument Choice(const OrtKernelInfo* info, const std::string& name) {
    Argument choice;
    size_t size = 0;
    if (Succeeds(ort->KernelInfoGetAttribute_int64(info, name.c_str(), &choice.value))) {
      choice.kind = Kind::kInt;
    } else if (Succeeds(ort->KernelInfoGetAttribute_string(info, name.c_str(), nullptr, &size))) {
      std::string& text = texts_.emplace_back(size, '\0');
      Check(ort->KernelInfoGetAttribute_string(info, name.c_str(), text.data(), &size));
      choice = {.kind = Kind::kText, .data = text.c_str()};
    }
    return choice;
  }

  void CheckLibrary(const OrtKernelInfo* info) const {
    char digest[128];
    size_t size = sizeof(digest);
    if (Succeeds(ort->KernelInfoGetAttribute_string(info, kDigestField, digest, &size))) {
      CheckDigest(type_, digest);
    }
  }

  const NodeType& type_;
  std::deque<std::string> texts_;
  std::vector<Argument> arguments_;
  std::vector<bool> is_used_;  // Whether the graph uses each output that the node lists.
};

struct Operator : OrtCustomOp {
  using Self = const OrtCustomOp*;

  static const NodeType& TypeOf(Self self) { return *static_cast<const Operator*>(self)->type; }

  explicit Operator(const NodeType& type) : OrtCustomOp{}, type(&type) {
    version = kApiVersion;
    GetName = [](Self self) { return TypeOf(self).name.c_str(); };
    GetExecutionProviderType = [](Self) { return "CUDAExecutionProvider"; };
    GetStartVersion = [](Self) { return 1; };
    GetEndVersion = [](Self) { return INT32_MAX; };
    GetInputTypeCount = [](Self self) { return TypeOf(self).inputs.size(); };
    GetOutputTypeCount = [](Self self) { return TypeOf(self).outputs.size(); };
    GetInputType = [](Self self, size_t index) {
      return static_cast<ONNXTensorElementDataType>(TypeOf(self).inputs[index].engine_dtype);
    };
    GetOutputType = [](Self self, size_t index) {
      return static_cast<ONNXTensorElementDataType>(TypeOf(self).outputs[index].engine_dtype);
    };
    GetInputMemoryType = [](Self, size_t) { return OrtMemTypeDefault; };
    GetInputCharacteristic = [](Self self, size_t index) {
      return TypeOf(self).inputs[index].is_optional ? INPUT_OUTPUT_OPTIONAL : INPUT_OUTPUT_REQUIRED;
    };
    GetOutputCharacteristic = [](Self, size_t) { return INPUT_OUTPUT_OPTIONAL; };
    CreateKernelV2 = [](Self self, const OrtApi*, const OrtKernelInfo* info, void** node) {
      return Guarded([&] { *node = new Node(TypeOf(self), info); });
    };
    KernelComputeV2 = [](void* node, OrtKernelContext* context) {
      return Guarded([&] { static_cast<const Node*>(node)->Compute(context); });
    };
    KernelDestroy = [](void* node) { delete static_cast<Node*>(node); };
  }

  const NodeType* type;
};

// The domain is never released, because sessions use it and do not say when they end.
OrtCustomOpDomain* MakeDomain() {
  OrtCustomOpDomain* domain;
  Check(ort->CreateCustomOpDomain(TheCatalog().domain.c_str(), &domain));
  for (const NodeType& type : TheCatalog().types) {
    Check(ort->CustomOpDomain_Add(domain, new Operator(type)));
  }
  return domain;
}

}  // namespace

extern "C" [[gnu::visibility("default")]] OrtStatus* RegisterCustomOps(OrtSessionOptions* options,
                                                                       const OrtApiBase* base) {
  static const OrtApi* const api = ort = base->GetApi(kApiVersion);
  if (api == nullptr) {
    return base->GetApi(1)->CreateStatus(ORT_FAIL, "this library needs ONNX Runtime 1.18 or newer");
  }
  return Guarded([&] {
    static OrtCustomOpDomain* const domain = MakeDomain();
    Check(ort->AddCustomOpDomain(options, domain));
  });
}

}  // namespace cubin_launcher::engines

#include "node.h"

#include "../library/embedded.h"
#include "../outputs.h"

namespace cubin_launcher::engines {
namespace {

std::vector<NodeType::Tensor> ReadTensors(const Json& json) {
  std::vector<NodeType::Tensor> tensors;
  for (const Json& item : json.Items()) {
    tensors.push_back({UnpackDType(item["dtype"].Int()), item["engine_dtype"].Below(INT32_MAX),
                       item.Has("optional")});
  }
  return tensors;
}

Catalog ReadCatalog(std::string_view archive) {
  const Json json = Json::Parse(Archive(archive).Part("nodes"));
  auto* library = new Library(archive);  // Like its kernels, it lasts as long as the process.
  Catalog catalog{json["name"].Text(), json["domain"].Text(), json["digest"].Text(), {}};
  for (const Json& node : json["types"].Items()) {
    NodeType& type = catalog.types.emplace_back();
    type.function = &library->function(node["export"].Int());
    type.name = type.function->name();
    for (const Json& parameter : node["parameters"].Items()) {
      const auto kind = static_cast<Kind>(parameter["kind"].Among(kKindNames));
      type.parameters.push_back({parameter["name"].Text(), kind, parameter.Has("choice")});
    }
    type.shapes = node["shapes"].Items();
    type.inputs = ReadTensors(node["inputs"]);
    type.outputs = ReadTensors(node["outputs"]);
    for (const Json& position : node["written"].Items()) {
      type.written.push_back(position.Below(type.parameters.size()));
    }
  }
  return catalog;
}

class NodeRun {
 public:
  NodeRun(const NodeType& type, Frame& frame, NodeMemory& memory)
      : type_(type), frame_(frame), call_(frame.call), memory_(memory) {}

  void Run() {
    const Plan* plan = &type_.function->SelectDense(frame_);
    const bool writes = !plan->written_inputs.empty();
    const std::vector<Copy> copies = PlaceCopies(writes);
    if (writes) plan = &type_.function->SelectDense(frame_);  // A plan may depend on addresses.
    AddOutputs(*plan);
    Send(copies);
    RunInto(*plan, frame_);
  }

 private:
  struct Copy {
    uint64_t target, source, bytes;
  };

  // The engine's inputs are never changed: if the plan writes any, it gets the copies instead.
  std::vector<Copy> PlaceCopies(bool writes) {
    std::vector<Copy> copies;
    size_t output = type_.outputs.size() - type_.written.size();
    for (int32_t position : type_.written) {
      DLTensor& tensor = call_.arguments[position].tensor;
      std::optional<void*> target = memory_.Output(output++, ShapeOf(tensor), writes);
      const uint64_t bytes = ContiguousBytes(tensor);
      if (bytes == 0 || !(target || writes)) continue;
      if (!target) target = memory_.Scratch(bytes);
      copies.push_back({reinterpret_cast<uint64_t>(*target), AddressOf(tensor), bytes});
      if (writes) tensor.data = *target;
    }
    return copies;
  }

  void AddOutputs(const Plan& plan) {
    const size_t results = plan.result_tensors.size();
    GrowGeometries(results + 1);
    for (size_t i = 0; i < results; ++i) {
      const ResultTensor& result = plan.result_tensors[i];
      const Layout layout = frame_.Concretize(result.layout);
      const std::optional<void*> data = memory_.Output(i, layout.shape, result.copy_steps.empty());
      if (!data && !result.copy_steps.empty()) {
        call_.Add(Kind::kNone);
      } else {
        AddTensor(i, data ? *data : memory_.Scratch(BytesOf(layout)), layout.dtype, layout.shape);
      }
    }
    const int64_t bytes = WorkspaceBytes(plan, frame_);
    AddTensor(results, memory_.Scratch(bytes), kByte, {&bytes, 1});
  }

  void GrowGeometries(size_t count) {
    if (call_.geometries.size() < count) call_.geometries.resize(count);
  }

  void AddTensor(size_t index, void* data, DLDataType dtype, std::span<const int64_t> shape) {
    std::vector<int64_t>& kept = call_.geometries[index];
    kept.assign(shape.begin(), shape.end());
    const DLDevice device{kDLCUDA, call_.device->ordinal};
    const auto rank = static_cast<int32_t>(kept.size());
    call_.AddTensor(nullptr).tensor = {data, device, rank, dtype, kept.data(), nullptr, 0};
  }

  void Send(const std::vector<Copy>& copies) const {
    if (copies.empty()) return;
    ContextScope context(*call_.device, type_.name);
    for (const auto& [target, source, bytes] : copies) {
      CUBIN_LAUNCHER_CALL(type_.name, cuMemcpyDtoDAsync, target, source, bytes, call_.stream);
    }
    context.Leave();
  }

  const NodeType& type_;
  Frame& frame_;
  Call& call_;
  NodeMemory& memory_;
};

}  // namespace

const Catalog& TheCatalog() {
  const embedded::Section section;
  static const Catalog& catalog = *new Catalog(ReadCatalog({section.begin, section.end}));
  return catalog;
}

void CheckDigest(const NodeType& type, std::string_view expected) {
  if (expected == TheCatalog().digest) return;
  Throw("ValueError", type.name,
        "(): the library must be the one that the model was exported with, ", expected, ", got ",
        TheCatalog().digest, "; copy the whole folder again, and export models ",
        "that share a process with a name= each");
}

void ThrowMissingNumber(const NodeType& type, std::string_view name, Kind kind) {
  Throw("TypeError", type.name, "(): the node must have ",
        kind == Kind::kInt ? "an int" : "a float", " attribute '", name,
        "', got none of that type; add it to the node");
}

void RunNode(const NodeType& type, std::span<const Argument> arguments, int ordinal,
             cu::Stream stream, NodeMemory& memory) {
  FrameLease lease;
  Frame& frame = *lease;
  frame.call.arguments.assign(arguments.begin(), arguments.end());
  frame.call.device = &GetDevice(ordinal, type.name);
  frame.call.stream = stream;
  NodeRun(type, frame, memory).Run();
}

}  // namespace cubin_launcher::engines

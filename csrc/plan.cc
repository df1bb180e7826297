// Reads a plan's JSON. Every index is checked here, once, so that the executor can trust the plan.
#include "plan.h"

#include <algorithm>

#include "json.h"
#include "program.h"

namespace cubin_launcher {
namespace {

struct OpInfo {
  std::string_view name;
  int arity;
};

constexpr OpInfo kOps[] = {
#define CUBIN_LAUNCHER_DESCRIBE(op, name, arity) {name, arity},
    CUBIN_LAUNCHER_OPS(CUBIN_LAUNCHER_DESCRIBE)
#undef CUBIN_LAUNCHER_DESCRIBE
};

constexpr std::string_view kFactNames[] = {"grad_enabled",   "inference_mode", "autocast",
                                           "settings",       "capturing",      "device",
                                           "multiprocessors"};
constexpr std::string_view kSourceNames[] = {"slot",       "pointer",  "scratch", "scratch_part",
                                             "tensor_map", "argument", "literal", "struct"};
constexpr int kMaxParameterBytes = 1 << 15;

class PlanReader {
 public:
  explicit PlanReader(Plan& plan) : plan_(plan) {}

  void Read(const Json& json, const ImageFinder& find_image) {
    if (json["format"].Int() != kPlanFormat) {
      Throw("ValueError", "this runtime reads plan format ", kPlanFormat, ", got format ",
            json["format"].Int(), "; upgrade cubin_launcher");
    }
    plan_.name = json["name"].Text();
    plan_.capability = json["capability"].Below(INT32_MAX);
    for (const Json& input : json["inputs"].Items()) plan_.inputs.push_back(ReadInput(input));
    for (const Json& kernel : json["kernels"].Items()) ReadKernel(kernel, find_image);

    outer_ = ReadInstructions(json["program"], 0);
    plan_.program = MakeProgram(0, outer_, {});
    plan_.slot_count = plan_.program.end_slot();
    plan_.buffer_alignment = json["buffer_alignment"].Below(kMaxAlignment + 1);
    if (!std::has_single_bit<uint32_t>(plan_.buffer_alignment)) ThrowDamaged("an alignment is odd");
    plan_.workspace_bytes = ReadSlot(json["workspace_bytes"]);
    plan_.workspace_budget = ReadSlot(json["workspace_budget"]);
    const std::vector<Json> steps = json["steps"].Items();
    plan_.steps.resize(steps.size());
    for (const Json& buffer : json["buffers"].Items()) ReadBuffer(buffer);
    for (const Json& tensor : json["result_tensors"].Items()) ReadResultTensor(tensor);
    ReadResult(json["result"].Items());
    for (const Json& argument : json["version_bumps"].Items()) {
      plan_.version_bumps.push_back(ReadArgument(argument, {Kind::kTensor}));
    }
    for (const Json& argument : json["written_inputs"].Items()) {
      plan_.written_inputs.push_back(ReadArgument(argument, {Kind::kTensor}));
    }
    for (size_t i = 0; i < steps.size(); ++i) ReadVariants(steps[i], plan_.steps[i]);
  }

 private:
  struct KernelInfo {
    Kernel* kernel;
    std::vector<size_t> parameter_sizes;
  };

  static Input ReadInput(const Json& json) {
    Input input{};
    input.kind = static_cast<Kind>(json["kind"].Among(kKindNames));
    input.tag = json["tag"].Below(INT32_MAX);
    input.value = json["value"].Int();
    input.dtype = json["dtype"].Int();
    input.rank = json["rank"].Below(INT32_MAX);
    if (!json["data"].IsNull()) input.data = json["data"].Hex();
    return input;
  }

  void ReadKernel(const Json& json, const ImageFinder& find_image) {
    const std::string digest = json["sha256"].Text();
    KernelInfo& info = kernels_.emplace_back();
    info.kernel =
        Kernel::Intern(digest, json["name"].Text(), json["symbol"].Text(), find_image(digest));
    for (const Json& size : json["parameter_sizes"].Items()) {
      info.parameter_sizes.push_back(size.Below(INT32_MAX));
    }
  }

  // The slot must belong to the plan's program, or be already written by the program read last.
  int32_t ReadSlot(const Json& json) const {
    const int32_t slot = json.Below(end_slot_);
    if (slot >= plan_.program.end_slot() && slot < first_slot_) ThrowDamaged("a slot is foreign");
    return slot;
  }

  std::vector<int32_t> ReadSlots(const Json& json) const {
    std::vector<int32_t> slots;
    for (const Json& slot : json.Items()) slots.push_back(ReadSlot(slot));
    return slots;
  }

  std::array<int32_t, 3> ReadTriple(const Json& json) const {
    return {ReadSlot(json.At(0)), ReadSlot(json.At(1)), ReadSlot(json.At(2))};
  }

  int32_t ReadArgument(const Json& json, std::initializer_list<Kind> kinds) const {
    const int32_t index = json.Below(plan_.inputs.size());
    if (std::ranges::count(kinds, plan_.inputs[index].kind) == 0) {
      ThrowDamaged("an argument is of the wrong kind");
    }
    return index;
  }

  int32_t ReadStorage(const Json& json) const {
    const int32_t storage = json.Below(plan_.inputs.size() + plan_.buffers.size());
    if (static_cast<size_t>(storage) >= plan_.inputs.size()) return storage;
    return ReadArgument(json, {Kind::kTensor});
  }

  Instruction ReadInstruction(const Json& json) const {
    const size_t op = json.At(0).Among(kOps, &OpInfo::name);
    Instruction instruction{static_cast<Op>(op)};
    if (kOps[op].arity > 0) instruction.a = ReadSlot(json.At(1));
    if (kOps[op].arity > 1) instruction.b = ReadSlot(json.At(2));
    switch (instruction.op) {
      case Op::kConst:
        instruction.immediate = json.At(1).Int();
        break;
      case Op::kScalar:
        instruction.a = ReadArgument(json.At(1), {Kind::kInt, Kind::kUnsigned, Kind::kFloat});
        break;
      case Op::kAddress:
        instruction.a = ReadArgument(json.At(1), {Kind::kTensor});
        break;
      case Op::kSize:
      case Op::kStride:
        instruction.a = ReadArgument(json.At(1), {Kind::kTensor});
        instruction.b = json.At(2).Below(plan_.inputs[instruction.a].rank);
        break;
      case Op::kFact:
        instruction.immediate = json.At(1).Among(kFactNames);
        break;
      case Op::kMath:
        instruction.immediate = json.At(2).Among(MathFunctions(), &MathFunction::name);
        break;
      default:
        if (instruction.op >= Op::kEq) instruction.immediate = json.At(3).Int();
    }
    return instruction;
  }

  std::vector<Instruction> ReadInstructions(const Json& json, int32_t first_slot) {
    std::vector<Instruction> instructions;
    first_slot_ = end_slot_ = first_slot;
    for (const Json& item : json.Items()) {
      instructions.push_back(ReadInstruction(item));
      instructions.back().out = end_slot_++;
    }
    return instructions;
  }

  SymbolicLayout ReadLayout(const Json& json) const {
    SymbolicLayout layout{UnpackDType(json["dtype"].Int()), ReadSlots(json["shape"]),
                          ReadSlots(json["strides"])};
    if (layout.shape.size() != layout.strides.size()) ThrowDamaged("a layout has two ranks");
    return layout;
  }

  void ReadBuffer(const Json& json) {
    const auto index = static_cast<int32_t>(plan_.buffers.size());
    Buffer buffer{ReadLayout(json), std::nullopt};
    if (!json["first_step"].IsNull()) {
      plan_.steps[json["first_step"].Below(plan_.steps.size())].first_used.push_back(index);
    }
    if (!json["workspace_offset"].IsNull()) {
      buffer.workspace_offset = ReadSlot(json["workspace_offset"]);
      plan_.steps[json["last_step"].Below(plan_.steps.size())].last_used.push_back(index);
    }
    plan_.buffers.push_back(std::move(buffer));
  }

  void ReadResultTensor(const Json& json) {
    const int32_t storage = ReadStorage(json["storage"]);
    const int64_t buffer = storage - static_cast<int64_t>(plan_.inputs.size());
    if (buffer >= 0 && plan_.buffers[buffer].workspace_offset) ThrowDamaged("a result is freed");
    ResultTensor& result =
        plan_.result_tensors.emplace_back(ResultTensor{storage,
                                                       json["whole"].Int() != 0,
                                                       ReadLayout(json),
                                                       ReadSlot(json["byte_offset"]),
                                                       json["detached"].Int() != 0,
                                                       {}});
    for (const Json& step : json["copy_steps"].Items()) {
      result.copy_steps.push_back(step.Below(plan_.steps.size()));
    }
  }

  void ReadResult(const std::vector<Json>& nodes) {
    int64_t awaited = 1;
    for (const Json& json : nodes) {
      ResultNode node{static_cast<Kind>(json["kind"].Among(kKindNames)),
                      json["tag"].Below(INT32_MAX), json["value"].Int(), json["data"].Hex()};
      if (awaited-- == 0) ThrowDamaged("the result is too long");
      if (node.kind == Kind::kGroup) awaited += json["value"].Below(nodes.size());
      if (node.kind == Kind::kTensor) json["value"].Below(plan_.result_tensors.size());
      if (node.kind == Kind::kInt || node.kind == Kind::kUnsigned || node.kind == Kind::kFloat) {
        ReadSlot(json["value"]);
      }
      plan_.result.push_back(std::move(node));
    }
    if (awaited != 0) ThrowDamaged("the result is cut short");
  }

  // The variants of a step share a range of slots, since only one of them runs.
  void ReadVariants(const Json& json, Step& step) {
    const int32_t first_slot = plan_.slot_count;
    for (const Json& item : json.Items()) {
      Variant& variant = step.variants.emplace_back();
      variant.program =
          MakeProgram(first_slot, ReadInstructions(item["program"], first_slot), outer_);
      plan_.slot_count = std::max(plan_.slot_count, variant.program.end_slot());
      for (const Json& launch : item["launches"].Items()) {
        variant.launches.push_back(ReadLaunch(launch));
      }
    }
  }

  Launch ReadLaunch(const Json& json) {
    const KernelInfo& info = kernels_[json["kernel"].Below(kernels_.size())];
    Launch launch{};
    launch.kernel = info.kernel;
    launch.grid = ReadTriple(json["grid"]);
    launch.block = ReadTriple(json["block"]);
    launch.shared_bytes = ReadSlot(json["shared_bytes"]);
    launch.scratch_bytes_per_block = json["scratch_bytes_per_block"].Below(INT32_MAX);
    ReadAttributes(json, launch);
    if (const Json clears = json["clears"]; !clears.IsNull()) {
      launch.clearing = {ReadPointer(clears), ReadSlot(clears["bytes"])};
    }

    const std::vector<Json> parameters = json["parameters"].Items();
    if (parameters.size() != info.parameter_sizes.size()) ThrowDamaged("a launch is misshapen");
    for (size_t i = 0; i < parameters.size(); ++i) {
      Parameter& parameter = launch.parameters.emplace_back();
      if (ReadParameter(parameters[i], launch, parameter) < info.parameter_sizes[i]) {
        ThrowDamaged("a parameter is smaller than the kernel's");
      }
    }
    plan_.max_parameters = std::max(plan_.max_parameters, parameters.size());
    plan_.max_tensor_maps = std::max(plan_.max_tensor_maps, launch.tensor_maps.size());
    return launch;
  }

  static void ReadAttributes(const Json& json, Launch& launch) {
    using Id = cu::LaunchAttributeId;
    launch.cluster_size = 1;
    if (const Json cluster = json["cluster"]; !cluster.IsNull()) {
      auto size = [&](int axis) { return static_cast<unsigned>(cluster.At(axis).Below(1024)); };
      launch.cluster_size = static_cast<int>(size(0) * size(1) * size(2));
      launch.attributes.push_back({Id::kClusterDimension, {size(0), size(1), size(2)}});
      launch.attribute_bits = size(0) << 22 | size(1) << 12 | size(2) << 2;
    }
    if (json["spread"].Int()) {
      launch.attributes.push_back({Id::kClusterSchedulingPolicy, {cu::kClusterSchedulingSpread}});
      launch.attribute_bits |= 2;
    }
    if (json["cooperative"].Int()) {
      launch.attributes.push_back({Id::kCooperative, {1}});
      launch.attribute_bits |= 1;
    }
    launch.is_dependent = json["dependent"].Int() != 0;
    if (launch.is_dependent)
      launch.attributes.push_back({Id::kProgrammaticStreamSerialization, {1}});
  }

  Pointer ReadPointer(const Json& json) const {
    return {ReadStorage(json["storage"]), ReadSlot(json["byte_offset"])};
  }

  // Returns how many bytes the driver may read from the parameter.
  size_t ReadParameter(const Json& json, Launch& launch, Parameter& parameter) const {
    using Source = Parameter::Source;
    parameter.source = static_cast<Source>(json["source"].Among(kSourceNames));
    launch.has_long_parameters |= parameter.source > Source::kScratchPart;
    switch (parameter.source) {
      case Source::kSlot:
        parameter.index = ReadSlot(json["slot"]);
        break;
      case Source::kPointer:
        parameter.pointer = ReadPointer(json);
        break;
      case Source::kScratch:
        break;
      case Source::kScratchPart:
        parameter.index = json["offset"].Below(INT32_MAX);
        break;
      case Source::kStruct:
        launch.structs.push_back(ReadStruct(json, launch));
        parameter.index = static_cast<int32_t>(launch.structs.size() - 1);
        return launch.structs.back().size;
      case Source::kTensorMap:
        parameter.index = static_cast<int32_t>(launch.tensor_maps.size());
        launch.tensor_maps.push_back(ReadTensorMap(json));
        return sizeof(cu::TensorMap);
      case Source::kArgument:
        parameter.index = ReadArgument(json["argument"], {Kind::kBytes});
        return plan_.inputs[parameter.index].value;
      case Source::kLiteral:
        parameter.index = static_cast<int32_t>(launch.literals.size());
        return launch.literals.emplace_back(json["data"].Hex()).size();
    }
    return sizeof(Slot);
  }

  Struct ReadStruct(const Json& json, Launch& launch) const {
    const size_t start =
        launch.structs.empty() ? 0 : launch.structs.back().start + launch.structs.back().size;
    Struct made{start, json["size"].Below(kMaxParameterBytes), {}};
    for (const Json& item : json["pieces"].Items()) {
      Struct::Piece piece{item.At(0).Below(made.size), 0, {}};
      piece.size = item.At(1).Below(made.size - piece.offset + 1);
      if (item.At(2)["source"].Text() == "struct" ||
          ReadParameter(item.At(2), launch, piece.value) < static_cast<size_t>(piece.size)) {
        ThrowDamaged("a struct is misshapen");
      }
      made.pieces.push_back(piece);
    }
    plan_.max_struct_bytes = std::max(plan_.max_struct_bytes, start + made.size);
    return made;
  }

  TensorMap ReadTensorMap(const Json& json) const {
    TensorMap map{ReadPointer(json),
                  ReadSlots(json["shape"]),
                  ReadSlots(json["byte_strides"]),
                  {},
                  json["element_type"].Below(INT32_MAX),
                  json["element_bytes"].Below(INT32_MAX),
                  json["swizzle"].Below(INT32_MAX),
                  json["fill_nan"].Int() != 0};
    for (const Json& size : json["box"].Items()) map.box.push_back(size.Below(INT32_MAX));
    const size_t rank = map.shape.size();
    if (rank > kMaxTensorMapRank || map.box.size() != rank || map.byte_strides.size() + 1 != rank) {
      ThrowDamaged("a tensor map is misshapen");
    }
    return map;
  }

  Plan& plan_;
  std::vector<KernelInfo> kernels_;
  std::vector<Instruction> outer_;  // The instructions of the plan's own program.
  int32_t first_slot_ = 0;
  int32_t end_slot_ = 0;
};

}  // namespace

std::shared_ptr<const Plan> ReadPlan(std::string_view json, const ImageFinder& find_image) {
  auto plan = std::make_shared<Plan>();
  PlanReader(*plan).Read(Json::Parse(json), find_image);
  return plan;
}

}  // namespace cubin_launcher

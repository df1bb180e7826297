// A library's exports as TensorRT plugins, version "1", in the namespace of the library's name.
#include <NvInferRuntime.h>

#include <cstring>

#include "../text.h"
#include "node.h"
#include "workspace.h"

namespace cubin_launcher::engines {
namespace {

namespace trt = nvinfer1;

constexpr char kUnusedField[] = "unused_outputs";  // A bit for each of the first 31 outputs.

std::atomic<trt::ILoggerFinder*> logger_finder{nullptr};

// Runs `body` and returns a status. TensorRT hears the reason for a failure through its logger.
template <typename Body>
int32_t Logged(Body body) noexcept {
  std::string message;
  try {
    body();
    return 0;
  } catch (const ffi::Error& error) {
    message = error.message();
  } catch (const std::exception& error) {
    message = error.what();
  }
  trt::ILoggerFinder* finder = logger_finder;
  if (trt::ILogger* logger = finder ? finder->findLogger() : nullptr) {
    logger->log(trt::ILogger::Severity::kERROR, message.c_str());
  }
  return -1;
}

std::span<const int64_t> ShapeOf(const trt::Dims& dims) {
  return {dims.d, static_cast<size_t>(dims.nbDims)};
}

trt::PluginFieldType FieldType(Kind kind) {
  using Type = trt::PluginFieldType;
  return kind == Kind::kText ? Type::kCHAR : kind == Kind::kInt ? Type::kINT64 : Type::kFLOAT64;
}

// Turns a formula (see symbolic/formulas.py) into a TensorRT dimension expression.
class ShapeBuilder {
 public:
  using Size = const trt::IDimensionExpr;

  ShapeBuilder(trt::IExprBuilder& builder, std::span<const Argument> arguments,
               const trt::DimsExprs* inputs)
      : builder_(builder), arguments_(arguments), inputs_(inputs) {}

  Size& Build(const Json& formula) const {
    using Op = trt::DimensionOperation;
    static constexpr std::pair<std::string_view, Op> kOps[] = {
        {"add", Op::kSUM}, {"sub", Op::kSUB}, {"mul", Op::kPROD},
        {"min", Op::kMIN}, {"max", Op::kMAX}, {"floordiv", Op::kFLOOR_DIV}};
    if (!formula.IsList()) return *builder_.constant(formula.Int());
    const std::string op = formula.At(0).Text();
    if (op == "scalar") return *builder_.constant(arguments_[formula.At(1).Int()].value);
    if (op == "size") {
      const auto before = arguments_.first(formula.At(1).Int());
      const auto input = std::ranges::count(before, Kind::kTensor, &Argument::kind);
      return *inputs_[input].d[formula.At(2).Int()];
    }
    Size &a = Build(formula.At(1)), &b = Build(formula.At(2));
    if (op == "mod") return Apply(Op::kSUB, a, Apply(Op::kPROD, Apply(Op::kFLOOR_DIV, a, b), b));
    return Apply(kOps[formula.At(0).Among(kOps, [](auto& row) { return row.first; })].second, a, b);
  }

 private:
  Size& Apply(trt::DimensionOperation op, Size& a, Size& b) const {
    return *builder_.operation(op, a, b);
  }

  trt::IExprBuilder& builder_;
  std::span<const Argument> arguments_;
  const trt::DimsExprs* inputs_;
};

class PluginMemory final : public NodeMemory {
 public:
  PluginMemory(const NodeType& type, const trt::PluginTensorDesc* descriptions,
               void* const* outputs, void* workspace, int64_t unused)
      : type_(type),
        descriptions_(descriptions),
        outputs_(outputs),
        workspace_(workspace),
        unused_(unused) {}

  std::optional<void*> Output(size_t index, std::span<const int64_t> shape,
                              bool is_written) override {
    if (!std::ranges::equal(shape, ShapeOf(descriptions_[index].dims))) {
      Throw("ValueError", type_.name, "(): output ", index, " must have shape ", ToText(shape),
            ", got ", ToText(ShapeOf(descriptions_[index].dims)),
            "; export overloads that differ in their results' shapes under other names");
    }
    if (!is_written && index < 31 && (unused_ >> index & 1)) return std::nullopt;
    return outputs_[index];
  }

  // A run calls this only once, since every output that a plan writes has memory.
  void* Scratch(int64_t) override { return workspace_; }

 private:
  const NodeType& type_;
  const trt::PluginTensorDesc* descriptions_;
  void* const* outputs_;
  void* workspace_;
  int64_t unused_;
};

class Plugin final : public trt::IPluginV3,
                     public trt::IPluginV3OneCore,
                     public trt::IPluginV3OneBuild,
                     public trt::IPluginV3OneRuntime {
 public:
  // All of `types` belong to one export.
  Plugin(std::span<const NodeType> types, std::span<const trt::PluginField> fields)
      : types_(types) {
    auto find = [&](std::string_view name) {
      const auto found = std::ranges::find(fields, name, &trt::PluginField::name);
      return found != fields.end() && found->data && found->length > 0 ? &*found : nullptr;
    };
    if (const trt::PluginField* field = find(kDigestField)) {
      const auto* text = static_cast<const char*>(field->data);
      CheckDigest(any(), {text, strnlen(text, field->length)});
    }
    if (find(kUnusedField)) unused_ = Number(kUnusedField, Kind::kInt, find(kUnusedField));
    for (const auto& [name, kind, is_choice] : any().parameters) {
      if (is_choice) {
        arguments_.push_back(Choice(name, find(name)));
      } else {
        arguments_.push_back(
            {.kind = kind, .value = kind == Kind::kTensor ? 0 : Number(name, kind, find(name))});
      }
    }
  }

  trt::IPluginCapability* getCapabilityInterface(trt::PluginCapabilityType type) noexcept override {
    if (type == trt::PluginCapabilityType::kBUILD) return static_cast<IPluginV3OneBuild*>(this);
    if (type == trt::PluginCapabilityType::kRUNTIME) return static_cast<IPluginV3OneRuntime*>(this);
    return static_cast<IPluginV3OneCore*>(this);
  }

  trt::IPluginV3* clone() noexcept override { return new Plugin(*this); }
  trt::IPluginV3* attachToContext(trt::IPluginResourceContext*) noexcept override {
    return clone();
  }

  const char* getPluginName() const noexcept override { return any().name.c_str(); }
  const char* getPluginVersion() const noexcept override { return "1"; }
  const char* getPluginNamespace() const noexcept override { return TheCatalog().name.c_str(); }
  int32_t getNbOutputs() const noexcept override {
    return static_cast<int32_t>(any().outputs.size());
  }

  // The digest is always stored, because an engine's workspace was sized for these plans only.
  const trt::PluginFieldCollection* getFieldsToSerialize() noexcept override {
    using Type = trt::PluginFieldType;
    const std::string& digest = TheCatalog().digest;
    fields_ = {{kDigestField, digest.data(), Type::kCHAR, static_cast<int32_t>(digest.size())},
               {kUnusedField, &unused_, Type::kINT64, 1}};
    for (size_t i = 0; i < arguments_.size(); ++i) {
      const Argument& own = arguments_[i];
      const char* name = any().parameters[i].name.c_str();
      if (own.kind == Kind::kText) {  // With its terminator, so that no field is empty.
        fields_.emplace_back(name, own.data.data(), Type::kCHAR, own.data.size() + 1);
      } else if (own.kind == Kind::kInt || own.kind == Kind::kFloat) {
        fields_.emplace_back(name, &own.value, FieldType(own.kind), 1);
      }
    }
    collection_ = {static_cast<int32_t>(fields_.size()), fields_.data()};
    return &collection_;
  }

  int32_t getOutputDataTypes(trt::DataType* outputs, int32_t, const trt::DataType* inputs,
                             int32_t input_count) const noexcept override {
    return Logged([&] {
      CheckCount(input_count);
      for (const NodeType::Tensor& output : TypeFor([&](size_t i) { return inputs[i]; }).outputs) {
        *outputs++ = static_cast<trt::DataType>(output.engine_dtype);
      }
    });
  }

  bool supportsFormatCombination(int32_t position, const trt::DynamicPluginTensorDesc* all, int32_t,
                                 int32_t) noexcept override {
    return all[position].desc.format == trt::TensorFormat::kLINEAR &&
           std::ranges::any_of(types_, [&](const NodeType& type) {
             const size_t inputs = type.inputs.size();
             for (size_t i = 0; i <= static_cast<size_t>(position); ++i) {
               const auto& tensor = i < inputs ? type.inputs[i] : type.outputs[i - inputs];
               if (static_cast<int>(all[i].desc.type) != tensor.engine_dtype) return false;
             }
             return true;
           });
  }

  int32_t getOutputShapes(const trt::DimsExprs* inputs, int32_t input_count, const trt::DimsExprs*,
                          int32_t, trt::DimsExprs* outputs, int32_t,
                          trt::IExprBuilder& builder) noexcept override {
    return Logged([&] {
      CheckCount(input_count);
      const ShapeBuilder shapes(builder, arguments_, inputs);
      for (const Json& shape : OverloadFor(inputs)["outputs"].Items()) {
        outputs->nbDims = 0;
        for (const Json& size : shape.Items()) outputs->d[outputs->nbDims++] = &shapes.Build(size);
        ++outputs;
      }
    });
  }

  // A profile that the library cannot serve must stop the build here, and not a later inference.
  int32_t configurePlugin(const trt::DynamicPluginTensorDesc* inputs, int32_t,
                          const trt::DynamicPluginTensorDesc*, int32_t) noexcept override {
    return Logged([&] { WorkspaceFor(inputs); });
  }

  size_t getWorkspaceSize(const trt::DynamicPluginTensorDesc* inputs, int32_t,
                          const trt::DynamicPluginTensorDesc*, int32_t) const noexcept override {
    size_t bytes = SIZE_MAX;  // No status can be returned, so this size fails the build.
    Logged([&] { bytes = WorkspaceFor(inputs); });
    return bytes;
  }

  int32_t onShapeChange(const trt::PluginTensorDesc*, int32_t, const trt::PluginTensorDesc*,
                        int32_t) noexcept override {
    return 0;
  }

  int32_t enqueue(const trt::PluginTensorDesc* inputs, const trt::PluginTensorDesc* outputs,
                  const void* const* input_data, void* const* output_data, void* workspace,
                  cudaStream_t stream) noexcept override {
    return Logged([&] {
      const NodeType& type = TypeFor([&](size_t i) { return inputs[i].type; });
      const int ordinal = CurrentDeviceOrdinal(type.name);
      Bind(type, ordinal, bound_,
           [&](size_t i) { return std::pair(&inputs[i].dims, input_data[i]); });
      PluginMemory memory(type, outputs, output_data, workspace, unused_);
      RunNode(type, bound_, ordinal, stream, memory);
    });
  }

 private:
  const NodeType& any() const { return types_.front(); }

  int64_t Number(const std::string& name, Kind kind, const trt::PluginField* field) const {
    using Type = trt::PluginFieldType;
    auto read = [&](auto value) {
      std::memcpy(&value, field->data, sizeof(value));
      return kind == Kind::kInt ? static_cast<int64_t>(value)
                                : std::bit_cast<int64_t>(static_cast<double>(value));
    };
    const Type type = field && field->length == 1 ? field->type : Type::kUNKNOWN;
    if (type == Type::kINT32) return read(int32_t{});
    if (type == Type::kINT64) return read(int64_t{});
    if (kind == Kind::kFloat && type == Type::kFLOAT32) return read(float{});
    if (kind == Kind::kFloat && type == Type::kFLOAT64) return read(double{});
    ThrowMissingNumber(any(), name, kind);
  }

  // A field that is missing stands for None. The export checks the value with the profile.
  Argument Choice(const std::string& name, const trt::PluginField* field) {
    if (field == nullptr) return {};
    if (field->type != trt::PluginFieldType::kCHAR) {
      return {.kind = Kind::kInt, .value = Number(name, Kind::kInt, field)};
    }
    const auto* text = static_cast<const char*>(field->data);
    return {.kind = Kind::kText, .data = texts_->emplace_back(text, strnlen(text, field->length))};
  }

  void CheckCount(size_t inputs) const {
    if (inputs == any().inputs.size()) return;
    Throw("TypeError", any().name, "(): the node must have ", any().inputs.size(), " inputs, got ",
          inputs, "; give numbers as attributes");
  }

  template <typename DTypeOf>
  const NodeType& TypeFor(DTypeOf dtype_of) const {
    for (const NodeType& type : types_) {
      size_t i = 0;
      while (i < type.inputs.size() && static_cast<int>(dtype_of(i)) == type.inputs[i].engine_dtype)
        ++i;
      if (i == type.inputs.size()) return type;
    }
    ThrowUnaccepted("dtypes");
  }

  // TensorRT gives no dtypes here, so this may pick the wrong overload. PluginMemory::Output throws
  // if the shapes then differ.
  const Json& OverloadFor(const trt::DimsExprs* inputs) const {
    auto has_shape = [](const Json& shape, const trt::DimsExprs& given) {
      return std::ranges::equal(shape.Items(), std::span(given.d, given.nbDims),
                                [](const Json& size, const trt::IDimensionExpr* actual) {
                                  return size.IsText() || !actual->isConstant() ||
                                         actual->getConstantValue() == size.Int();
                                });
    };
    for (const NodeType& type : types_) {
      for (const Json& overload : type.shapes) {
        const std::span given(inputs, type.inputs.size());
        const Signature& signature =
            type.function->overloads().at(overload["overload"].Int()).signature();
        if (!signature.IsCase(arguments_)) continue;
        if (std::ranges::equal(overload["inputs"].Items(), given, has_shape)) return overload;
      }
    }
    ThrowUnaccepted("shapes, with the node's attributes,");
  }

  [[noreturn]] void ThrowUnaccepted(const char* what) const {
    Throw("TypeError", any().name, "(): the inputs' ", what,
          " fit no overload. The library accepts:", any().function->Signatures());
  }

  // `describe(i)` gives an input's shape, which must outlive the arguments, and its memory.
  template <typename Describe>
  void Bind(const NodeType& type, int ordinal, std::vector<Argument>& bound,
            Describe describe) const {
    bound = arguments_;
    size_t index = 0;
    for (Argument& argument : bound) {
      if (argument.kind != Kind::kTensor) continue;
      const auto [dims, data] = describe(index);
      argument.tensor = {const_cast<void*>(data),
                         {kDLCUDA, ordinal},
                         dims->nbDims,
                         type.inputs[index++].dtype,
                         const_cast<int64_t*>(dims->d),
                         nullptr,
                         0};
    }
  }

  int64_t WorkspaceFor(const trt::DynamicPluginTensorDesc* inputs) const {
    const NodeType& type = TypeFor([&](size_t i) { return inputs[i].desc.type; });
    const Device& device = GetDevice(CurrentDeviceOrdinal(type.name), type.name);
    const void* const nowhere = nullptr;
    std::vector<Argument> least, most;
    Bind(type, device.ordinal, least, [&](size_t i) { return std::pair(&inputs[i].min, nowhere); });
    Bind(type, device.ordinal, most, [&](size_t i) { return std::pair(&inputs[i].max, nowhere); });
    type.function->Match(least, Results::kEager);
    type.function->Match(most, Results::kEager);
    return LargestWorkspace(*type.function, device, least, most);
  }

  std::span<const NodeType> types_;
  // Clones share the texts, into which their arguments point.
  std::shared_ptr<std::deque<std::string>> texts_ = std::make_shared<std::deque<std::string>>();
  std::vector<Argument> arguments_;  // The numbers, and a place for each tensor.
  int64_t unused_ = 0;
  std::vector<Argument> bound_;  // Each execution context has a plugin of its own.
  std::vector<trt::PluginField> fields_;
  trt::PluginFieldCollection collection_;
};

class Creator final : public trt::IPluginCreatorV3One {
 public:
  explicit Creator(std::span<const NodeType> types) : types_(types) {
    using Type = trt::PluginFieldType;
    fields_ = {{kDigestField, nullptr, Type::kCHAR, 0}, {kUnusedField, nullptr, Type::kINT32, 1}};
    for (const auto& [name, kind, is_choice] : types.front().parameters) {
      if (kind == Kind::kTensor) continue;
      fields_.emplace_back(name.c_str(), nullptr, FieldType(kind), kind == Kind::kText ? 0 : 1);
    }
    collection_ = {static_cast<int32_t>(fields_.size()), fields_.data()};
  }

  trt::IPluginV3* createPlugin(const char*, const trt::PluginFieldCollection* given,
                               trt::TensorRTPhase) noexcept override {
    trt::IPluginV3* plugin = nullptr;
    const trt::PluginFieldCollection fields = given ? *given : trt::PluginFieldCollection{};
    Logged([&] {
      plugin = new Plugin(types_, {fields.fields, static_cast<size_t>(fields.nbFields)});
    });
    return plugin;
  }

  const trt::PluginFieldCollection* getFieldNames() noexcept override { return &collection_; }
  const char* getPluginName() const noexcept override { return types_.front().name.c_str(); }
  const char* getPluginVersion() const noexcept override { return "1"; }
  const char* getPluginNamespace() const noexcept override { return TheCatalog().name.c_str(); }

 private:
  std::span<const NodeType> types_;
  std::vector<trt::PluginField> fields_;
  trt::PluginFieldCollection collection_;
};

std::vector<trt::IPluginCreatorInterface*> MakeCreators() {
  std::vector<trt::IPluginCreatorInterface*> creators;
  for (std::span<const NodeType> rest = TheCatalog().types; !rest.empty();) {
    const size_t count = std::ranges::count(rest, rest.front().function, &NodeType::function);
    creators.push_back(new Creator(rest.first(count)));
    rest = rest.subspan(count);
  }
  return creators;
}

}  // namespace

extern "C" [[gnu::visibility("default")]] void setLoggerFinder(trt::ILoggerFinder* finder) {
  logger_finder = finder;
}

extern "C" [[gnu::visibility("default")]] trt::IPluginCreatorInterface* const* getCreators(
    int32_t& count) {
  trt::IPluginCreatorInterface* const* found = nullptr;
  count = 0;
  Logged([&] {
    static const auto& creators = *new std::vector(MakeCreators());
    found = creators.data();
    count = static_cast<int32_t>(creators.size());
  });
  return found;
}

}  // namespace cubin_launcher::engines

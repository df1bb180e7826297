// Drives a plugin library as TensorRT's builder and runtime would, for ctypes. Its sizes are plain
// numbers, but those that the profile lets vary say that they are not constant.
#include <NvInferRuntime.h>
#include <dlfcn.h>

#include <algorithm>
#include <deque>
#include <memory>
#include <string>
#include <vector>

namespace {

using namespace nvinfer1;

struct Size final : IDimensionExpr, apiv::VDimensionExpr {
  Size(int64_t value, bool is_constant) : value(value), is_constant(is_constant) { mImpl = this; }
  bool isConstant() const override { return is_constant; }
  int64_t getConstantValue() const override { return value; }
  bool isSizeTensor() const override { return false; }

  int64_t value;
  bool is_constant;
};

struct Builder final : IExprBuilder, apiv::VExprBuilder {
  Builder() { mImpl = this; }
  const IDimensionExpr* constant(int64_t value) override {
    return &sizes.emplace_back(value, true);
  }

  const IDimensionExpr* operation(DimensionOperation op, const IDimensionExpr& first,
                                  const IDimensionExpr& second) override {
    const int64_t a = first.getConstantValue(), b = second.getConstantValue();
    const int64_t results[] = {a + b, a * b,  std::max(a, b), std::min(a, b),
                               a - b, a == b, a < b,          b ? a / b : 0};
    return &sizes.emplace_back(results[static_cast<int>(op)], false);
  }

  const IDimensionExpr* declareSizeTensor(int32_t, const IDimensionExpr&,
                                          const IDimensionExpr&) override {
    return nullptr;
  }

  std::deque<Size> sizes;
};

struct Logger final : ILogger {
  void log(Severity, const char* message) noexcept override { text += message; }
  std::string text;
} logger;

struct Finder final : ILoggerFinder {
  ILogger* findLogger() override { return &logger; }
} finder;

template <typename Capability>
Capability& As(IPluginV3& plugin, PluginCapabilityType type) {
  return *static_cast<Capability*>(plugin.getCapabilityInterface(type));
}

IPluginCreatorInterface* FindCreator(const char* path, const std::string& name) {
  void* library = dlopen(path, RTLD_NOW);
  reinterpret_cast<void (*)(ILoggerFinder*)>(dlsym(library, "setLoggerFinder"))(&finder);
  int32_t count;
  using GetCreators = IPluginCreatorInterface* const* (*)(int32_t&);
  auto* creators = reinterpret_cast<GetCreators>(dlsym(library, "getCreators"))(count);
  for (int i = 0; i < count; ++i) {
    if (static_cast<IPluginCreatorV3One*>(creators[i])->getPluginName() == name) return creators[i];
  }
  return nullptr;
}

std::unique_ptr<IPluginV3> built, running;
std::vector<DynamicPluginTensorDesc> tensors;

}  // namespace

extern "C" {

const char* logged() { return logger.text.c_str(); }

// The runtime's plugin is made anew from the builder's fields. Returns the number of outputs.
int create(IPluginRegistry* registry, const char* path, const char* name, const PluginField* fields,
           int field_count) {
  logger.text.clear();
  auto* creator = static_cast<IPluginCreatorV3One*>(
      registry ? registry->getCreator(name, "1", "ops") : FindCreator(path, name));
  const PluginFieldCollection given{field_count, fields};
  const std::unique_ptr<IPluginV3> first(
      creator ? creator->createPlugin(name, &given, TensorRTPhase::kBUILD) : nullptr);
  if (!first) return -1;
  built.reset(first->clone());
  const auto* kept =
      As<IPluginV3OneRuntime>(*built, PluginCapabilityType::kRUNTIME).getFieldsToSerialize();
  const std::unique_ptr<IPluginV3> loaded(
      creator->createPlugin(name, kept, TensorRTPhase::kRUNTIME));
  running.reset(
      As<IPluginV3OneRuntime>(*loaded, PluginCapabilityType::kRUNTIME).attachToContext(nullptr));
  return As<IPluginV3OneBuild>(*built, PluginCapabilityType::kBUILD).getNbOutputs();
}

// Fills in the outputs, which follow the inputs in `all`. Returns the size of the workspace.
int64_t configure(DynamicPluginTensorDesc* all, int inputs, int outputs) {
  auto& plugin = As<IPluginV3OneBuild>(*built, PluginCapabilityType::kBUILD);
  Builder builder;
  std::vector<DataType> types(inputs + outputs);
  std::vector<DimsExprs> shapes(inputs + outputs);
  for (int i = 0; i < inputs; ++i) {
    const auto& [now, least, most, best] = all[i];
    types[i] = now.type;
    shapes[i].nbDims = now.dims.nbDims;
    for (int d = 0; d < now.dims.nbDims; ++d) {
      shapes[i].d[d] = &builder.sizes.emplace_back(now.dims.d[d], least.d[d] == most.d[d]);
    }
  }
  if (plugin.getOutputDataTypes(&types[inputs], outputs, types.data(), inputs) ||
      plugin.getOutputShapes(shapes.data(), inputs, nullptr, 0, &shapes[inputs], outputs,
                             builder)) {
    return -1;
  }
  for (int i = inputs; i < inputs + outputs; ++i) {
    all[i].desc.type = types[i];
    all[i].desc.dims.nbDims = shapes[i].nbDims;
    for (int d = 0; d < shapes[i].nbDims; ++d)
      all[i].desc.dims.d[d] = shapes[i].d[d]->getConstantValue();
  }
  for (int i = 0; i < inputs + outputs; ++i) {
    if (!plugin.supportsFormatCombination(i, all, inputs, outputs)) return -1;
  }
  if (plugin.configurePlugin(all, inputs, all + inputs, outputs)) return -1;
  tensors.assign(all, all + inputs + outputs);
  return plugin.getWorkspaceSize(all, inputs, all + inputs, outputs);
}

int enqueue(void* const* data, int inputs, void* workspace, cudaStream_t stream) {
  auto& plugin = As<IPluginV3OneRuntime>(*running, PluginCapabilityType::kRUNTIME);
  std::vector<PluginTensorDesc> all;
  for (const DynamicPluginTensorDesc& tensor : tensors) all.push_back(tensor.desc);
  return plugin.onShapeChange(all.data(), inputs, &all[inputs], all.size() - inputs) ||
         plugin.enqueue(all.data(), &all[inputs], data, data + inputs, workspace, stream);
}

}  // extern "C"

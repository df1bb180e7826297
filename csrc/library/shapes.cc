#include "shapes.h"

#include <tvm/ffi/container/array.h>
#include <tvm/ffi/container/map.h>
#include <tvm/ffi/container/shape.h>

#include "../ffi_call.h"
#include "../outputs.h"

namespace cubin_launcher {
namespace {

// The results of a resolved call. The numbers in `result` index `numbers`, not the plan's slots.
struct Answer {
  Answer(const Plan& plan, Frame& frame)
      : result(plan.result), workspace_bytes(WorkspaceBytes(plan, frame)) {
    for (const ResultTensor& tensor : plan.result_tensors) {
      const Layout layout = frame.Concretize(tensor.layout);
      tensors.emplace_back(PackDType(layout.dtype),
                           std::vector(layout.shape.begin(), layout.shape.end()));
    }
    for (ResultNode& node : result) {
      const bool is_number = node.kind == Kind::kInt || node.kind == Kind::kFloat;
      numbers.push_back(is_number ? frame.slots[node.value] : 0);
      if (is_number) node.value = static_cast<int64_t>(numbers.size()) - 1;
    }
  }

  // Widens the workspace to suit both answers, and turns each value on which they differ into None.
  void Merge(const Answer& other) {
    workspace_bytes = std::max(workspace_bytes, other.workspace_bytes);
    shapes_vary |= tensors != other.tensors || result.size() != other.result.size();
    for (size_t i = 0; i < result.size() && !shapes_vary; ++i) {
      const ResultNode& theirs = other.result[i];
      ResultNode& ours = result[i];
      if (ours.kind == theirs.kind && ours.value == theirs.value && ours.data == theirs.data &&
          numbers[i] == other.numbers[i]) {
        continue;
      }
      shapes_vary = ours.kind >= Kind::kTensor || theirs.kind >= Kind::kTensor;
      values_vary = true;
      ours.kind = Kind::kNone;
    }
  }

  ffi::Any ToFfi() const {
    ffi::Array<ffi::Shape> shapes;
    ffi::Array<DLDataType> dtypes;
    for (const auto& [dtype, shape] : tensors) {
      shapes.push_back(ffi::Shape(shape));
      dtypes.push_back(UnpackDType(dtype));
    }
    const ResultNode* node = result.data();
    return ffi::Map<ffi::String, ffi::Any>{
        {"shapes", shapes},
        {"dtypes", dtypes},
        {"workspace_bytes", workspace_bytes},
        {"result", MakeFfiResult(node, numbers.data(), [&](size_t i) { return shapes[i]; })}};
  }

  std::vector<std::pair<int64_t, std::vector<int64_t>>> tensors;  // Each packed dtype and shape.
  std::vector<ResultNode> result;
  std::vector<Slot> numbers;
  int64_t workspace_bytes;
  bool shapes_vary = false;
  bool values_vary = false;
};

class Resolver final : public Host {
 public:
  Resolver(const Export& function, Frame& frame) : function_(function), frame_(frame) {
    frame.call.host = this;
  }

  ffi::Any Resolve(std::span<const ffi::AnyView> arguments) {
    Read(arguments);
    function_.AddOmitted(frame_.call);
    const Overload& overload = Match();
    overload.signature().Convert(frame_.call.arguments);
    std::optional<Answer> answer = OnEveryGpu(overload, &Overload::Target::fewest_multiprocessors);
    if (answer && !answer->shapes_vary && !answer->values_vary) return answer->ToFfi();

    const auto on_gpu = std::ranges::find_if(frame_.call.arguments, [](const Argument& argument) {
      return argument.kind == Kind::kTensor && IsOnGpu(argument.tensor);
    });
    if (answer && on_gpu == frame_.call.arguments.end()) {
      // With no GPU to ask, a MIG slice that differs does not spoil the answer for whole GPUs.
      if (auto whole = OnEveryGpu(overload, &Overload::Target::fewest_in_whole_gpu)) {
        whole->workspace_bytes = answer->workspace_bytes;
        answer = std::move(whole);
      }
    }
    Device stand_in = StandIn(overload.targets().front());
    if (answer && on_gpu != frame_.call.arguments.end()) {
      frame_.call.device = &GetDevice(on_gpu->tensor.device.device_id, function_.name());
    } else if (!answer) {
      frame_.call.device = &stand_in;  // Any GPU will do to say why the call is refused.
    } else if (answer->shapes_vary) {
      Throw("ValueError", function_.name(), "_resolve(): the shapes depend on the GPU or on ",
            "alignment, got no tensor on a GPU; pass the call's own tensors");
    } else {
      return answer->ToFfi();
    }
    frame_.choices.StartCall();
    return Answer(overload.Resolve(Results::kDense, frame_), frame_).ToFfi();
  }

  uint64_t Allocate(int, const Layout&) override { __builtin_unreachable(); }
  void Release(int) override {}

 private:
  static Device StandIn(const Overload::Target& target) {
    return StandInDevice(target.capability, target.most_multiprocessors);
  }

  void Read(std::span<const ffi::AnyView> arguments) {
    Call& call = frame_.call;
    for (const ffi::AnyView& argument : arguments) {
      if (auto shape = argument.try_cast<ffi::Shape>()) {
        const ffi::Shape& kept = shapes_.emplace_back(*shape);
        DLTensor tensor{};
        tensor.ndim = static_cast<int32_t>(kept.size());
        tensor.shape = const_cast<int64_t*>(kept.data());
        call.arguments.push_back({.kind = Kind::kTensor, .tensor = tensor});
      } else {
        ReadFfiArguments(function_.name(), {&argument, 1}, call);
      }
    }
  }

  const Overload& Match() const {
    const std::vector<Argument>& arguments = frame_.call.arguments;
    auto accepts = [&](const Overload& overload) {
      const Signature& signature = overload.signature();
      return signature.size() == arguments.size() && signature.Accepts(arguments);
    };
    if (!shapes_.empty() && std::ranges::count_if(function_.overloads(), accepts) > 1) {
      Throw("TypeError", function_.name(), "_resolve(): the arguments must pick one overload, ",
            "got shapes that fit several; pass tensors, which may be on the CPU or have no data");
    }
    return function_.Match(arguments, Results::kEager);
  }

  std::optional<Answer> OnEveryGpu(const Overload& overload, int Overload::Target::* fewest) {
    std::optional<Answer> merged;
    std::vector<Argument>& arguments = frame_.call.arguments;
    const std::vector<Argument> given = arguments;
    // Try the addresses as given, then all aligned, then each one element past alignment.
    for (int alignment = 0; alignment < 3; ++alignment) {
      for (size_t i = 0; i < arguments.size(); ++i) {
        DLTensor& tensor = arguments[i].tensor;
        if (alignment == 0 && tensor.data != nullptr) continue;
        const int64_t item_bytes = ItemBytes(UnpackDType(overload.signature().dtype(i)));
        tensor.data = reinterpret_cast<void*>((i + 1) << 40);
        tensor.byte_offset = alignment == 2 ? item_bytes : 0;
      }
      for (const Overload::Target& target : overload.targets()) {
        AddTarget(overload, target, target.*fewest, merged);
      }
    }
    arguments = given;
    return merged;
  }

  void AddTarget(const Overload& overload, const Overload::Target& target, int fewest,
                 std::optional<Answer>& merged) {
    Device device = StandIn(target);
    frame_.call.device = &device;
    for (; device.multiprocessors >= fewest; --device.multiprocessors) {
      frame_.choices.StartCall();
      if (const Plan* plan = overload.TryResolve(Results::kDense, frame_)) {
        merged ? merged->Merge(Answer(*plan, frame_)) : void(merged.emplace(*plan, frame_));
      }
      if (!target.reads_multiprocessors) break;
    }
  }

  const Export& function_;
  Frame& frame_;
  std::vector<ffi::Shape> shapes_;
};

}  // namespace

ffi::Any FindPlan(const Export& function, Results results, const Device& device,
                  std::span<const ffi::AnyView> arguments) {
  FrameLease lease;
  Frame& frame = *lease;
  ReadFfiArguments(function.name(), arguments, frame.call);
  const Overload& overload = function.Match(frame.call.arguments, Results::kEager);
  overload.signature().Convert(frame.call.arguments);
  frame.call.device = &device;
  int64_t position = 0;
  while (&function.overloads()[position] != &overload) ++position;
  const std::string& part = overload.PartOf(overload.Resolve(results, frame), results, device);
  return ffi::Array<ffi::Any>{position, ffi::String(part)};
}

ffi::Any ResolveShapes(const Export& function, std::span<const ffi::AnyView> arguments) {
  FrameLease lease;
  return Resolver(function, *lease).Resolve(arguments);
}

}  // namespace cubin_launcher

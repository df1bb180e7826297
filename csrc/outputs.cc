#include "outputs.h"

#include "error.h"
#include "text.h"

namespace cubin_launcher {
namespace {

const Variant kNothingToDo;

// A signature allows a negative stride only where no address depends on it.
uint64_t SpannedBytes(const DLTensor& tensor) {
  if (tensor.strides == nullptr) return ContiguousBytes(tensor);
  uint64_t span = 1;
  for (int axis = 0; axis < tensor.ndim; ++axis) {
    if (tensor.shape[axis] == 0) return 0;
    span += static_cast<uint64_t>(tensor.shape[axis] - 1) * tensor.strides[axis];
  }
  return span * ItemBytes(tensor.dtype);
}

bool Overlap(uint64_t start, uint64_t bytes, const Argument& other) {
  if (other.kind != Kind::kTensor) return false;
  const uint64_t other_start = AddressOf(other.tensor);
  return other_start < start + bytes &&
         std::max(start, other_start) <
             std::min(start + bytes, other_start + SpannedBytes(other.tensor));
}

class Outputs {
 public:
  Outputs(const Plan& plan, Frame& frame)
      : plan_(plan), frame_(frame), outputs_(frame.call.arguments.data() + plan.inputs.size()) {}

  void Run() {
    const size_t results = plan_.result_tensors.size();
    frame_.addresses.resize(plan_.inputs.size() + plan_.buffers.size());
    for (size_t i = 0; i < results; ++i) {
      CheckResult(i);
      frame_.addresses[plan_.result_tensors[i].storage] = AddressOf(outputs_[i].tensor);
    }
    CheckWorkspace(results);
    frame_.call.host = nullptr;
    RunOn(plan_, frame_, Aligned(AddressOf(outputs_[results].tensor)));
  }

 private:
  template <typename... Parts>
  [[noreturn, gnu::noinline, gnu::cold]] void Refuse(size_t output, const Parts&... parts) const {
    const bool is_result = output < plan_.result_tensors.size();
    Throw(outputs_[output].kind == Kind::kTensor ? "ValueError" : "TypeError", plan_.name,
          "_into(): ", is_result ? Join("result ", output) : "the workspace", " must ", parts...);
  }

  void CheckResult(size_t index) {
    const ResultTensor& result = plan_.result_tensors[index];
    const Argument& given = outputs_[index];
    if (given.kind == Kind::kNone) {
      for (int32_t step : result.copy_steps) frame_.variants[step] = &kNothingToDo;
      return;
    }
    auto size_in = [&](int32_t slot) { return frame_.slots[slot]; };
    if (given.kind != Kind::kTensor ||
        PackDType(given.tensor.dtype) != PackDType(result.layout.dtype) ||
        !std::ranges::equal(ShapeOf(given.tensor), result.layout.shape, {}, {}, size_in)) {
      const Layout layout = frame_.Concretize(result.layout);
      Refuse(index, "be ", ToText(layout.dtype), ToText(layout.shape), ", got ", ToText(given),
             "; ask ", plan_.name, "_resolve for the shapes");
    }
    if (const uint64_t skew = AddressOf(given.tensor) & (plan_.buffer_alignment - 1);
        skew && !IsEmpty(given.tensor)) {
      Refuse(index, "be aligned to ", plan_.buffer_alignment, " bytes, got an address ", skew,
             " bytes past that; give it an allocation of its own");
    }
    CheckMemory(index);
  }

  void CheckWorkspace(size_t index) const {
    const Argument& given = outputs_[index];
    const auto needed = static_cast<uint64_t>(WorkspaceBytes(plan_, frame_));
    const bool is_tensor = given.kind == Kind::kTensor;
    if (is_tensor ? ContiguousBytes(given.tensor) < needed
                  : given.kind != Kind::kNone || needed > 0) {
      Refuse(index, "be a tensor of at least ", needed, " bytes, got ", ToText(given), "; ask ",
             plan_.name, "_resolve for the size");
    }
    if (needed > 0) CheckMemory(index);
  }

  void CheckMemory(size_t index) const {
    const Argument& given = outputs_[index];
    if (!IsContiguous(given.tensor)) {
      Refuse(index, "be contiguous, got ", ToText(given), " with strides ",
             ToText({given.tensor.strides, ShapeOf(given.tensor).size()}), "; pass a fresh tensor");
    }
    if (given.tag & (kReadOnly | kLazyNegative | kLazyConjugate)) {
      Refuse(index, "be writable, got an immutable array or a lazily negated or conjugated ",
             "tensor; pass a fresh tensor");
    }
    const uint64_t start = AddressOf(given.tensor), bytes = ContiguousBytes(given.tensor);
    auto overlaps = [&](const Argument& other) { return Overlap(start, bytes, other); };
    if (std::ranges::any_of(outputs_ - plan_.inputs.size(), &given, overlaps)) {
      Refuse(index, "have memory of its own, got one that overlaps another argument; pass a ",
             "fresh tensor");
    }
  }

  const Plan& plan_;
  Frame& frame_;
  const Argument* outputs_;
};

}  // namespace

bool HasDenseResults(const Plan& plan) {
  std::vector<int32_t> unused;
  for (size_t i = 0; i < plan.buffers.size(); ++i) {
    if (!plan.buffers[i].workspace_offset) unused.push_back(plan.inputs.size() + i);
  }
  auto takes_one = [&](const ResultTensor& result) {
    return result.whole && std::erase(unused, result.storage) == 1;
  };
  return std::ranges::all_of(plan.result_tensors, takes_one) && unused.empty();
}

int64_t WorkspaceBytes(const Plan& plan, const Frame& frame) {
  return WorkspaceBytes(frame.slots[plan.workspace_bytes] + frame.scratch_bytes);
}

int64_t WorkspaceBytes(int64_t used_bytes) {
  return used_bytes == 0 ? 0 : used_bytes + kMaxAlignment;
}

void RunInto(const Plan& plan, Frame& frame) { Outputs(plan, frame).Run(); }

}  // namespace cubin_launcher

// Runs each plan's program on ranges in place of numbers.
#include "workspace.h"

#include "../outputs.h"

namespace cubin_launcher::engines {
namespace {

using Wide = __int128_t;

constexpr int64_t kUnbounded = int64_t{1} << 48;

struct Range {
  int64_t low = INT64_MIN;
  int64_t high = INT64_MAX;
};

// A plan does not serve a call that overflows, so what lies beyond 64 bits can be left out.
Range Hull(std::initializer_list<Wide> values) {
  auto clamp = [](Wide n) {
    return static_cast<int64_t>(std::clamp<Wide>(n, INT64_MIN, INT64_MAX));
  };
  return {clamp(std::min(values)), clamp(std::max(values))};
}

Range Product(Range a, Range b) {
  const Wide low = a.low, high = a.high;
  return Hull({low * b.low, low * b.high, high * b.low, high * b.high});
}

Wide FloorQuotient(Wide a, Wide b) { return a / b - (a % b < 0); }

Wide PowerOf2From(int64_t n) { return n <= 0 ? 0 : std::bit_ceil<uint64_t>(n); }

// Returns the result's range, which is unbounded for an operation that is not listed.
Range Apply(Op op, Range a, Range b) {
  switch (op) {
    case Op::kAdd:
      return Hull({Wide{a.low} + b.low, Wide{a.high} + b.high});
    case Op::kSub:
      return Hull({Wide{a.low} - b.high, Wide{a.high} - b.low});
    case Op::kMul:
      return Product(a, b);
    case Op::kFloorDiv:
      if (b.low < 0 || b.high == 0) return {};
      b.low = std::max<int64_t>(b.low, 1);
      return Hull({FloorQuotient(a.low, b.low), FloorQuotient(a.low, b.high),
                   FloorQuotient(a.high, b.low), FloorQuotient(a.high, b.high)});
    case Op::kMod:
      return b.low >= 0 && b.high > 0 ? Range{0, b.high - 1} : Range{};
    case Op::kMin:
      return {std::min(a.low, b.low), std::min(a.high, b.high)};
    case Op::kMax:
      return {std::max(a.low, b.low), std::max(a.high, b.high)};
    case Op::kNextPowerOf2:
      return Hull({PowerOf2From(a.low), PowerOf2From(a.high)});
    default:
      return {};
  }
}

class Bounder {
 public:
  Bounder(const Device& device, std::span<const Argument> least, std::span<const Argument> most)
      : device_(device), least_(least), most_(most) {}

  // Returns 0 for a plan that serves none of the calls.
  int64_t WorkspaceOf(const Plan& plan) const {
    std::vector<Range> slots(plan.slot_count);
    if (!Fits(plan) || !Evaluate(plan.program, slots)) return 0;
    int64_t scratch = 0;
    for (const Step& step : plan.steps) {
      for (const Variant& variant : step.variants) {
        std::vector<Range> own = slots;
        if (!Evaluate(variant.program, own)) continue;
        for (const Launch& launch : variant.launches) {
          Range bytes{launch.scratch_bytes_per_block, launch.scratch_bytes_per_block};
          for (int32_t axis : launch.grid) bytes = Product(bytes, own[axis]);
          scratch = std::max(scratch, bytes.high);
        }
      }
    }
    const int64_t temporaries = std::max<int64_t>(slots[plan.workspace_bytes].high, 0);
    return WorkspaceBytes(std::min(temporaries, kUnbounded) + std::min(scratch, kUnbounded));
  }

 private:
  bool Fits(const Plan& plan) const {
    return std::ranges::equal(plan.inputs, most_, [](const Input& input, const Argument& given) {
      return input.kind != Kind::kTensor ||
             (input.rank == given.tensor.ndim && input.dtype == PackDType(given.tensor.dtype));
    });
  }

  Range Read(const Instruction& read) const {
    const Argument &low = least_[read.a], &high = most_[read.a];
    if (read.op == Op::kScalar) return {low.value, high.value};
    if (read.op == Op::kSize) return {low.tensor.shape[read.b], high.tensor.shape[read.b]};
    return {};
  }

  bool Evaluate(const Program& program, std::vector<Range>& slots) const {
    for (size_t i = 0; i < program.initial.size(); ++i) {
      slots[program.first_slot + i] = {program.initial[i], program.initial[i]};
    }
    for (const Instruction& read : program.reads) slots[read.out] = Read(read);
    for (const Bounds& bounds : program.bounds) {
      Range& range = slots[bounds.slot];
      range = {std::max(range.low, bounds.low), std::min(range.high, bounds.high)};
      if (range.low > range.high) return false;
    }
    for (const auto& [op, out, a, b, immediate] : program.instructions) {
      const bool is_count = op == Op::kFact && Fact(immediate) == Fact::kMultiprocessors;
      slots[out] = is_count ? Range{device_.multiprocessors, device_.multiprocessors}
                            : Apply(op, slots[a], slots[b]);
    }
    return true;
  }

  const Device& device_;
  std::span<const Argument> least_, most_;
};

}  // namespace

int64_t LargestWorkspace(const Export& function, const Device& device,
                         std::span<const Argument> least, std::span<const Argument> most) {
  const Bounder bounder(device, least, most);
  int64_t largest = 0;
  for (const Overload& overload : function.overloads()) {
    for (const auto& plan : overload.DensePlans(device)) {
      largest = std::max(largest, bounder.WorkspaceOf(*plan));
    }
  }
  if (largest >= kUnbounded) {
    Throw("ValueError", function.name(), "(): the workspace must have a bound over the profile's ",
          "shapes, got none; size the wrapper's temporaries by sums, products and quotients");
  }
  return largest;
}

}  // namespace cubin_launcher::engines

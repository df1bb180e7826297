#include "formula.h"

namespace cubin_launcher {

Formula::Formula(const Json& json, std::span<const int32_t> ranks) {
  static constexpr std::pair<std::string_view, Op> kOps[] = {
      {"scalar", Op::kScalar},    {"size", Op::kSize}, {"stride", Op::kStride},
      {"add", Op::kAdd},          {"sub", Op::kSub},   {"mul", Op::kMul},
      {"mod", Op::kMod},          {"min", Op::kMin},   {"max", Op::kMax},
      {"floordiv", Op::kFloorDiv}};
  if (!json.IsList()) {
    constant_ = json.Int();
    return;
  }
  op_ = kOps[json.At(0).Among(kOps, [](auto& row) { return row.first; })].second;
  if (op_ > Op::kStride) {
    operands_ = {Formula(json.At(1), ranks), Formula(json.At(2), ranks)};
    return;
  }
  parameter_ = json.At(1).Below(ranks.size());
  if (op_ != Op::kScalar) {
    axis_ = json.At(2).Below(ranks[parameter_]);
  } else if (ranks[parameter_] != kInteger) {
    ThrowDamaged("a formula reads a parameter that is no integer");
  }
}

std::optional<int64_t> Formula::Compute(std::span<const Argument> arguments) const {
  const std::optional<int64_t> left = operands_[0].Evaluate(arguments);
  const std::optional<int64_t> right = operands_[1].Evaluate(arguments);
  if (!left || !right) return std::nullopt;
  const int64_t a = *left, b = *right;
  int64_t result;
  auto unless = [&](bool overflows) { return overflows ? std::nullopt : std::optional(result); };
  if (op_ == Op::kAdd) return unless(__builtin_add_overflow(a, b, &result));
  if (op_ == Op::kSub) return unless(__builtin_sub_overflow(a, b, &result));
  if (op_ == Op::kMul) return unless(__builtin_mul_overflow(a, b, &result));
  if (op_ == Op::kMin) return std::min(a, b);
  if (op_ == Op::kMax) return std::max(a, b);
  if (b == 0 || (b == -1 && a == INT64_MIN)) return std::nullopt;
  const bool rounds_down = a % b != 0 && (a < 0) != (b < 0);  // As in Python.
  return op_ == Op::kMod ? a % b + rounds_down * b : a / b - rounds_down;
}

}  // namespace cubin_launcher

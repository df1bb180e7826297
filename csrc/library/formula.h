// A Formula is arithmetic on a call's sizes, strides and integers; see symbolic/formulas.py.
#ifndef CUBIN_LAUNCHER_LIBRARY_FORMULA_H_
#define CUBIN_LAUNCHER_LIBRARY_FORMULA_H_

#include <optional>

#include "../expr.h"
#include "../json.h"

namespace cubin_launcher {

class Formula {
 public:
  // `ranks` has each parameter's rank, or else one of these.
  static constexpr int32_t kInteger = -1, kUnreadable = -2;

  Formula(const Json& json, std::span<const int32_t> ranks);

  // The arguments must have those ranks. There is no value if 64 bits cannot hold it.
  std::optional<int64_t> Evaluate(std::span<const Argument> arguments) const {
    if (op_ == Op::kConst) return constant_;
    if (op_ == Op::kScalar) return arguments[parameter_].value;
    if (op_ == Op::kSize) return arguments[parameter_].tensor.shape[axis_];
    if (op_ == Op::kStride) return StrideOf(arguments[parameter_].tensor, axis_);
    return Compute(arguments);
  }

  Op op() const { return op_; }
  int32_t parameter() const { return parameter_; }
  int32_t axis() const { return axis_; }

 private:
  std::optional<int64_t> Compute(std::span<const Argument> arguments) const;

  Op op_ = Op::kConst;
  int32_t parameter_ = -1, axis_ = 0;
  int64_t constant_ = 0;
  std::vector<Formula> operands_;
};

}  // namespace cubin_launcher

#endif  // CUBIN_LAUNCHER_LIBRARY_FORMULA_H_

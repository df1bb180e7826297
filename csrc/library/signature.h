// Signature checks a call against one overload of an export. Plans rely on every check made here.
#ifndef CUBIN_LAUNCHER_LIBRARY_SIGNATURE_H_
#define CUBIN_LAUNCHER_LIBRARY_SIGNATURE_H_

#include <optional>

#include "../json.h"
#include "../plan.h"

namespace cubin_launcher {

class Signature {
 public:
  // Problems are checked in this order.
  enum class Problem : uint8_t { kKind, kDType, kRank, kSize, kRange, kStrides, kAlignment };

  struct Mismatch {
    int32_t parameter;
    Problem problem;
    int32_t axis = 0;

    // The greater of two mismatches passed more checks.
    auto operator<=>(const Mismatch&) const = default;
  };

  explicit Signature(const Json& overload);

  size_t size() const { return parameters_.size(); }
  const std::string& text() const { return text_; }
  const std::string& name(size_t parameter) const { return parameters_[parameter].name; }
  int64_t dtype(size_t parameter) const { return parameters_[parameter].dtype; }

  // Checks at most the first size() arguments. A dtype of 0 bits matches any dtype.
  std::optional<Mismatch> Check(std::span<const Argument> arguments) const;

  // Says what the parameter must be, what it got, and the way out.
  std::string Explain(const Mismatch& mismatch, std::span<const Argument> arguments) const;

  // Converts each number that passed Check to the kind of its parameter.
  void Convert(std::span<Argument> arguments) const;

  bool Describes(const Plan& plan) const;

 private:
  // The range of one size, or of an integer parameter.
  struct Extent {
    std::string dim;  // Empty for a fixed size.
    int64_t min, max, multiple;
    // These locate the Dim's first appearance, if that is earlier.
    int32_t first_parameter = -1;
    int32_t first_axis = 0;
  };

  struct Declared {
    std::string name;
    Kind kind;
    int64_t dtype = 0;
    std::vector<Extent> extents;
  };

  Extent ReadExtent(const Json& size, const Json& dims) const;
  std::optional<Mismatch> CheckOne(int32_t index, std::span<const Argument> arguments) const;

  std::string text_;
  std::vector<Declared> parameters_;
};

}  // namespace cubin_launcher

#endif  // CUBIN_LAUNCHER_LIBRARY_SIGNATURE_H_

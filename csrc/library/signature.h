// What one overload of an export accepts. Its plans rely on every check that is made here.
#ifndef CUBIN_LAUNCHER_LIBRARY_SIGNATURE_H_
#define CUBIN_LAUNCHER_LIBRARY_SIGNATURE_H_

#include <optional>

#include "../json.h"
#include "../plan.h"

namespace cubin_launcher {

class Signature {
 public:
  // In the order in which they are checked.
  enum class Problem : uint8_t { kKind, kDType, kRank, kSize, kRange, kStrides, kAlignment };

  struct Mismatch {
    int32_t parameter;
    Problem problem;
    int32_t axis = 0;

    // The greater of two got further.
    auto operator<=>(const Mismatch&) const = default;
  };

  explicit Signature(const Json& overload);

  size_t size() const { return parameters_.size(); }
  const std::string& text() const { return text_; }
  const std::string& name(size_t parameter) const { return parameters_[parameter].name; }
  int64_t dtype(size_t parameter) const { return parameters_[parameter].dtype; }

  // Of the first size() arguments, or all if they are fewer. A dtype of no bits stands for any.
  std::optional<Mismatch> Check(std::span<const Argument> arguments) const;

  // What the parameter must be, what it got, and the way out.
  std::string Explain(const Mismatch& mismatch, std::span<const Argument> arguments) const;

  // Gives each number that passed Check the kind of its parameter.
  void Convert(std::span<Argument> arguments) const;

  bool Describes(const Plan& plan) const;

 private:
  // The range of one size, or of an integer parameter.
  struct Extent {
    std::string dim;  // Empty for a fixed size.
    int64_t min, max, multiple;
    // Where the Dim first appears, if that is earlier.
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

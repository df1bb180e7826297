// Signature checks a call against one overload of an export. Plans rely on every check made here.
#ifndef CUBIN_LAUNCHER_LIBRARY_SIGNATURE_H_
#define CUBIN_LAUNCHER_LIBRARY_SIGNATURE_H_

#include <optional>

#include "../json.h"
#include "../plan.h"
#include "formula.h"

namespace cubin_launcher {

class Signature {
 public:
  // Problems are checked in this order.
  enum class Problem : uint8_t {
    kKind,
    kDType,
    kChoice,
    kRank,
    kSize,
    kRange,
    kStrides,
    kAlignment,
    kRelation
  };

  struct Mismatch {
    int32_t parameter;  // Relations come after all parameters, and have size() here.
    Problem problem;
    int32_t axis = 0;  // Or the relation's index.

    // The greater of two mismatches passed more checks.
    auto operator<=>(const Mismatch&) const = default;
  };

  explicit Signature(const Json& overload);

  size_t size() const { return parameters_.size(); }
  const std::string& text() const { return text_; }
  const std::string& name(size_t parameter) const { return parameters_[parameter].name; }
  int64_t dtype(size_t parameter) const { return parameters_[parameter].dtype; }

  bool is_optional(size_t parameter) const { return parameters_[parameter].is_optional; }

  // Returns whether the choices, and which optional tensors are absent, are this overload's.
  bool IsCase(std::span<const Argument> arguments) const {
    return std::ranges::all_of(case_parameters_, [&](size_t index) {
      return index >= arguments.size() || parameters_[index].IsCase(arguments[index]);
    });
  }

  bool Accepts(std::span<const Argument> arguments) const {
    return IsCase(arguments) && !Check(arguments);
  }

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

  // One way to give a value of a choice.
  struct Spelling {
    explicit Spelling(const Json& json);
    bool Matches(const Argument& argument) const;

    Kind kind = Kind::kNone;
    int64_t value = 0;
    std::string text;
  };

  struct Declared {
    bool IsCase(const Argument& argument) const;

    std::string name;
    Kind kind = Kind::kNone;  // As the plans have it: kNone for a choice or an absent tensor.
    int64_t dtype = 0;
    std::vector<Extent> extents;
    bool is_optional = false;
    bool has_strides = false;      // If so, relations check them.
    std::vector<Spelling> chosen;  // For a choice: this overload's value, and then all values.
    std::vector<Spelling> spellings;
    std::string labels;
  };

  // A size, a stride or an integer that must equal a formula of the others.
  struct Relation {
    bool Holds(std::span<const Argument> arguments) const;

    Formula place;
    std::string declared;
    Formula formula;
  };

  void ReadParameter(const Json& json, const Json& dims);
  std::string ExplainRelation(const Relation& relation, std::span<const Argument> arguments) const;
  Extent ReadExtent(const Json& size, const Json& dims) const;
  std::optional<Mismatch> CheckOne(int32_t index, std::span<const Argument> arguments) const;

  std::string text_;
  std::vector<Declared> parameters_;
  std::vector<size_t> case_parameters_;  // The positions of the choices and optional tensors.
  std::vector<Relation> relations_;
};

}  // namespace cubin_launcher

#endif  // CUBIN_LAUNCHER_LIBRARY_SIGNATURE_H_

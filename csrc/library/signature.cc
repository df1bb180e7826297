#include "signature.h"

#include "../text.h"

namespace cubin_launcher {
namespace {

int64_t ExtentOf(const Argument& argument, int axis) {
  return argument.kind == Kind::kTensor ? argument.tensor.shape[axis] : argument.value;
}

// As in Python, a bool is an integer, and an integer will do for a float.
bool Widens(Kind given, Kind wanted) {
  return (given == Kind::kBool || given == Kind::kInt) &&
         (wanted == Kind::kInt || wanted == Kind::kFloat);
}

}  // namespace

Signature::Signature(const Json& overload) : text_(overload["signature"].Text()) {
  for (const Json& json : overload["parameters"].Items()) {
    const auto kind = static_cast<Kind>(json["kind"].Among(kKindNames));
    Declared& parameter = parameters_.emplace_back(Declared{json["name"].Text(), kind, 0, {}});
    if (kind == Kind::kTensor) {
      parameter.dtype = json["dlpack_dtype"].Int();
      if (ItemBytes(UnpackDType(parameter.dtype)) == 0) ThrowDamaged("a dtype has no size");
      for (const Json& size : json["shape"].Items()) {
        parameter.extents.push_back(ReadExtent(size, overload["dims"]));
      }
    } else if (kind == Kind::kInt && !json["dim"].IsNull()) {
      parameter.extents.push_back(ReadExtent(json["dim"], overload["dims"]));
    }
  }
}

Signature::Extent Signature::ReadExtent(const Json& size, const Json& dims) const {
  if (!size.IsText()) return {"", size.Int(), size.Int(), 1};
  const Json dim = dims[size.Text().c_str()];
  Extent extent{size.Text(), dim["min"].Int(), dim["max"].Int(), dim["multiple_of"].Int()};
  if (extent.multiple < 1) ThrowDamaged("a Dim has no step");
  for (size_t i = 0; i < parameters_.size() && extent.first_parameter < 0; ++i) {
    const std::vector<Extent>& earlier = parameters_[i].extents;
    if (auto first = std::ranges::find(earlier, extent.dim, &Extent::dim); first != earlier.end()) {
      extent.first_parameter = static_cast<int32_t>(i);
      extent.first_axis = static_cast<int32_t>(first - earlier.begin());
    }
  }
  return extent;
}

std::optional<Signature::Mismatch> Signature::Check(std::span<const Argument> arguments) const {
  const auto count = static_cast<int32_t>(std::min(size(), arguments.size()));
  for (int32_t index = 0; index < count; ++index) {
    if (auto mismatch = CheckOne(index, arguments)) return mismatch;
  }
  return std::nullopt;
}

[[gnu::always_inline]] inline std::optional<Signature::Mismatch> Signature::CheckOne(
    int32_t index, std::span<const Argument> arguments) const {
  const Declared& parameter = parameters_[index];
  const Argument& argument = arguments[index];
  const DLTensor& tensor = argument.tensor;
  const bool is_tensor = parameter.kind == Kind::kTensor;
  const auto rank = static_cast<int32_t>(parameter.extents.size());

  if (argument.kind != parameter.kind && !Widens(argument.kind, parameter.kind)) {
    return Mismatch{index, Problem::kKind};
  }
  if (is_tensor && PackDType(tensor.dtype) != parameter.dtype && tensor.dtype.bits != 0) {
    return Mismatch{index, Problem::kDType};
  }
  if (is_tensor && tensor.ndim != rank) return Mismatch{index, Problem::kRank};
  for (int32_t axis = 0; axis < rank; ++axis) {
    const Extent& extent = parameter.extents[axis];
    const int64_t size = ExtentOf(argument, axis);
    if (extent.first_parameter >= 0) {
      if (size != ExtentOf(arguments[extent.first_parameter], extent.first_axis)) {
        return Mismatch{index, Problem::kSize, axis};
      }
    } else if (size < extent.min || size > extent.max ||
               (extent.multiple != 1 && size % extent.multiple != 0)) {
      return Mismatch{index, extent.dim.empty() ? Problem::kSize : Problem::kRange, axis};
    }
  }
  if (!is_tensor) return std::nullopt;
  if (!IsContiguous(tensor)) return Mismatch{index, Problem::kStrides};
  if (AddressOf(tensor) & (ItemBytes(UnpackDType(parameter.dtype)) - 1)) {
    return Mismatch{index, Problem::kAlignment};
  }
  return std::nullopt;
}

std::string Signature::Explain(const Mismatch& mismatch,
                               std::span<const Argument> arguments) const {
  const Declared& parameter = parameters_[mismatch.parameter];
  const Argument& argument = arguments[mismatch.parameter];
  const std::string subject = Join("'", parameter.name, "' must ");
  const std::string got = Join(", got ", ToText(argument));
  switch (mismatch.problem) {
    case Problem::kKind:
      return Join(subject, "be ", parameter.kind == Kind::kInt ? "a 64-bit " : "a ",
                  kKindNames[static_cast<int>(parameter.kind)], got,
                  "; check the order of the arguments");
    case Problem::kDType:
      return Join(subject, "be ", ToText(UnpackDType(parameter.dtype)), got,
                  "; cast it, or add an overload to the library");
    case Problem::kRank:
      return Join(subject, "have rank ", parameter.extents.size(), got, "; reshape it");
    case Problem::kStrides:
      return Join(subject, "be contiguous", got, " with strides ",
                  ToText({argument.tensor.strides, parameter.extents.size()}), "; pass a copy");
    case Problem::kAlignment:
      return Join(subject, "be aligned to the size of its elements, got address ",
                  AddressOf(argument.tensor), "; pass a copy");
    default:
      break;
  }
  const Extent& extent = parameter.extents[mismatch.axis];
  const bool is_tensor = parameter.kind == Kind::kTensor;
  const std::string where = is_tensor ? Join(" in axis ", mismatch.axis) : "";
  if (extent.first_parameter >= 0) {
    return Join(subject, "have ", extent.dim, " = ",
                ExtentOf(arguments[extent.first_parameter], extent.first_axis), where, ", as '",
                name(extent.first_parameter), "' has", got, "; make the two agree");
  }
  if (extent.dim.empty()) {
    return Join(subject, "have size ", extent.min, where, got, "; add an overload to the library");
  }
  return Join(subject, "have ", extent.dim, " from ", extent.min, " to ", extent.max,
              extent.multiple == 1 ? "" : Join(" and a multiple of ", extent.multiple), where, got,
              "; build the library with a wider Dim");
}

void Signature::Convert(std::span<Argument> arguments) const {
  for (size_t i = 0; i < size(); ++i) {
    if (arguments[i].kind == parameters_[i].kind) continue;
    arguments[i].kind = parameters_[i].kind;
    if (arguments[i].kind != Kind::kFloat) continue;
    arguments[i].value = std::bit_cast<int64_t>(static_cast<double>(arguments[i].value));
  }
}

bool Signature::Describes(const Plan& plan) const {
  return std::ranges::equal(parameters_, plan.inputs, [](const Declared& ours, const Input& input) {
    const bool same_tensor =
        ours.dtype == input.dtype && static_cast<int32_t>(ours.extents.size()) == input.rank;
    return ours.kind == input.kind && (ours.kind != Kind::kTensor || same_tensor);
  });
}

}  // namespace cubin_launcher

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

Signature::Spelling::Spelling(const Json& json) {
  if (json.IsText()) {
    kind = Kind::kText;
    text = json.Text();
  } else if (!json.IsNull()) {
    kind = json.IsList() ? Kind::kDType : Kind::kInt;
    value = json.IsList() ? json.At(0).Int() : json.Int();
  }
}

bool Signature::Spelling::Matches(const Argument& argument) const {
  if (argument.kind != kind && !Widens(argument.kind, kind)) return false;
  return kind == Kind::kText ? argument.data == text
                             : kind == Kind::kNone || argument.value == value;
}

bool Signature::Declared::IsCase(const Argument& argument) const {
  if (is_optional) return (argument.kind == Kind::kNone) == (kind == Kind::kNone);
  return std::ranges::any_of(chosen, [&](const Spelling& each) { return each.Matches(argument); });
}

bool Signature::Relation::Holds(std::span<const Argument> arguments) const {
  if (place.Evaluate(arguments) == formula.Evaluate(arguments)) return true;
  const DLTensor& tensor = arguments[place.parameter()].tensor;
  return place.op() == Op::kStride && (tensor.shape[place.axis()] == 1 || IsEmpty(tensor));
}

Signature::Signature(const Json& overload) : text_(overload["signature"].Text()) {
  std::vector<int32_t> ranks;
  for (const Json& json : overload["parameters"].Items()) {
    ReadParameter(json, overload["dims"]);
    const Declared& read = parameters_.back();
    if (read.is_optional || !read.chosen.empty()) case_parameters_.push_back(size() - 1);
    const int32_t no_rank = read.kind == Kind::kInt ? Formula::kInteger : Formula::kUnreadable;
    ranks.push_back(read.kind == Kind::kTensor ? read.extents.size() : no_rank);
  }
  if (!overload.Has("relations")) return;
  for (const Json& json : overload["relations"].Items()) {
    relations_.push_back(
        {{json["place"], ranks}, json["declared"].Text(), {json["formula"], ranks}});
    if (relations_.back().place.parameter() < 0) ThrowDamaged("a relation is about no parameter");
  }
}

void Signature::ReadParameter(const Json& json, const Json& dims) {
  Declared& parameter = parameters_.emplace_back();
  parameter.name = json["name"].Text();
  if (json.Has("choices")) {
    const Json choices = json["choices"];
    for (const Json& choice : choices.Items()) {
      parameter.labels += (parameter.labels.empty() ? "" : ", ") + choice["label"].Text();
      for (const Json& each : choice["spellings"].Items()) parameter.spellings.emplace_back(each);
    }
    for (const Json& each : choices.At(json["chosen"].Int())["spellings"].Items()) {
      parameter.chosen.emplace_back(each);
    }
    return;
  }
  parameter.is_optional = json.Has("absent");
  if (parameter.is_optional && json["absent"].Int()) return;
  parameter.kind = static_cast<Kind>(json["kind"].Among(kKindNames));
  if (parameter.kind == Kind::kTensor) {
    parameter.dtype = json["dlpack_dtype"].Int();
    parameter.has_strides = json.Has("strides");
    if (ItemBytes(UnpackDType(parameter.dtype)) == 0) ThrowDamaged("a dtype has no size");
    for (const Json& size : json["shape"].Items()) {
      parameter.extents.push_back(ReadExtent(size, dims));
    }
  } else if (parameter.kind == Kind::kInt && !json["dim"].IsNull()) {
    parameter.extents.push_back(ReadExtent(json["dim"], dims));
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
  if (arguments.size() < size()) return std::nullopt;
  for (size_t index = 0; index < relations_.size(); ++index) {
    if (relations_[index].Holds(arguments)) continue;
    return Mismatch{count, Problem::kRelation, static_cast<int32_t>(index)};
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

  if (!parameter.spellings.empty()) [[unlikely]] {
    auto matches = [&](const Spelling& each) { return each.Matches(argument); };
    if (std::ranges::any_of(parameter.spellings, matches)) return std::nullopt;
    return Mismatch{index, Problem::kChoice};
  }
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
  if (!parameter.has_strides && !IsContiguous(tensor)) return Mismatch{index, Problem::kStrides};
  if (AddressOf(tensor) & (ItemBytes(UnpackDType(parameter.dtype)) - 1)) {
    return Mismatch{index, Problem::kAlignment};
  }
  return std::nullopt;
}

std::string Signature::Explain(const Mismatch& mismatch,
                               std::span<const Argument> arguments) const {
  if (mismatch.problem == Problem::kRelation) {
    return ExplainRelation(relations_[mismatch.axis], arguments);
  }
  const Declared& parameter = parameters_[mismatch.parameter];
  const Argument& argument = arguments[mismatch.parameter];
  const std::string subject = Join("'", parameter.name, "' must ");
  const std::string got = Join(", got ", ToText(argument));
  switch (mismatch.problem) {
    case Problem::kChoice:
      return Join(subject, "be one of ", parameter.labels, got,
                  "; pass one of those, or add it to the library");
    case Problem::kKind:
      if (parameter.is_optional) {
        return Join(subject, "be a tensor or None", got, "; check the order of the arguments");
      }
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
                  ToText({argument.tensor.strides, parameter.extents.size()}),
                  "; pass a copy, or declare its strides");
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

std::string Signature::ExplainRelation(const Relation& relation,
                                       std::span<const Argument> arguments) const {
  const Formula& place = relation.place;
  const Argument& argument = arguments[place.parameter()];
  const bool is_stride = place.op() == Op::kStride;
  const std::string where =
      Join(" as the ", is_stride ? "stride" : "size", " of axis ", place.axis());
  const std::string nearest = Join(relation.formula.Evaluate(arguments).value_or(0));
  std::vector<int64_t> strides(is_stride ? argument.tensor.ndim : 0);
  for (size_t axis = 0; axis < strides.size(); ++axis)
    strides[axis] = StrideOf(argument.tensor, axis);
  return Join("'", name(place.parameter()), "' must have ", relation.declared,
              place.op() == Op::kScalar ? " as its value" : where,
              nearest == relation.declared ? "" : Join(", which could be ", nearest, " here"),
              ", got ", ToText(argument), is_stride ? " with strides " + ToText(strides) : "",
              "; make the arguments agree, or build the library with wider Dims");
}

void Signature::Convert(std::span<Argument> arguments) const {
  for (size_t i = 0; i < size(); ++i) {
    if (arguments[i].kind == parameters_[i].kind || parameters_[i].kind == Kind::kNone) continue;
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

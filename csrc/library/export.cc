#include "export.h"

#include "../text.h"

namespace cubin_launcher {
namespace {

size_t ArgumentCount(const Overload& overload, Results results) {
  const size_t outputs = results == Results::kDense ? overload.optional_results().size() + 1 : 0;
  return overload.signature().size() + outputs;
}

std::string Label(const Overload& overload, size_t position) {
  const size_t inputs = overload.signature().size();
  if (position < inputs) return Join("'", overload.signature().name(position), "'");
  const bool is_result = position - inputs < overload.optional_results().size();
  return is_result ? Join("result ", position - inputs) : "the workspace";
}

bool IsKeywords(const Argument& argument) {
  return argument.kind == Kind::kGroup && argument.tag == kKeywords;
}

// Returns the index after an argument and its items.
size_t Skip(std::span<const Argument> arguments, size_t index) {
  for (int64_t left = 1; left > 0; --left, ++index) {
    if (arguments[index].kind == Kind::kGroup) left += arguments[index].value;
  }
  return index;
}

// Says why the keywords in the group at `start` were left over. A keyword stands for a position, so
// the overloads must agree on that; see keywords() in library/format/interfaces.py.
std::string ExplainKeywords(const std::deque<Overload>& overloads, Results results,
                            std::span<const Argument> arguments, size_t start) {
  size_t bound = 0;
  for (size_t i = 0; i < start; i = Skip(arguments, i)) ++bound;
  for (size_t i = start + 1; i < arguments.size(); i = Skip(arguments, i + 1)) {
    const std::string_view keyword = arguments[i].data;
    std::optional<size_t> position;
    for (const Overload& overload : overloads) {
      for (size_t at = 0; at < ArgumentCount(overload, results); ++at) {
        if (overload.ArgumentName(at, results) == keyword) position = at;
      }
    }
    if (!position) {
      return Join("got an unknown keyword, '", keyword,
                  "'; values that were built in are not passed");
    }
    for (const Overload& overload : overloads) {
      for (size_t at = 0; at < ArgumentCount(overload, results); ++at) {
        if ((overload.ArgumentName(at, results) == keyword) == (at == position)) continue;
        return Join("cannot take '", keyword, "' by keyword, because the overloads name their ",
                    "parameters differently; pass it by position");
      }
    }
    if (position < bound)
      return Join("got '", keyword, "' by position and by keyword; pass it once");
  }
  const auto longest = std::ranges::max_element(
      overloads, {}, [&](const Overload& overload) { return ArgumentCount(overload, results); });
  return Join("'", longest->ArgumentName(bound, results), "' is missing; pass every argument");
}

}  // namespace

Export::Export(std::string name, const Json& json, const Archive& archive)
    : Function(std::move(name)) {
  for (const Json& overload : json["overloads"].Items()) {
    overloads_.emplace_back(this->name(), overload, archive);
  }
  if (overloads_.empty()) ThrowDamaged("an export has no overload");
  auto all = [&](auto holds) {
    return std::ranges::all_of(overloads_, holds, &Overload::signature);
  };
  const size_t count = overloads_.front().signature().size();
  if (all([&](const Signature& each) { return each.size() == count; })) required_ = most_ = count;
  while (required_ > 0 &&
         all([&](const Signature& each) { return each.is_optional(required_ - 1); })) {
    --required_;
  }
  for (const auto& [symbol, form] : json["forms"].Fields()) {
    about_.push_back({form["metadata"].Text(), form["doc"].Text()});
  }
}

const Plan& Export::Select(Frame& frame) {
  AddOmitted(frame.call);
  return SelectFor(Results::kEager, frame);
}

const Plan& Export::SelectInto(Frame& frame) const { return SelectFor(Results::kDense, frame); }

const Plan& Export::SelectDense(Frame& frame) {
  const Overload& overload = Match(frame.call.arguments, Results::kEager);
  if (frame.call.device == nullptr) ThrowUnusable(overload, frame.call);
  overload.signature().Convert(frame.call.arguments);
  frame.choices.StartCall();
  return overload.Resolve(Results::kDense, frame);
}

const Overload& Export::Match(std::span<const Argument> arguments, Results results) const {
  for (const Overload& overload : overloads_) {
    if (arguments.size() == ArgumentCount(overload, results) &&
        overload.signature().Accepts(arguments)) {
      return overload;
    }
  }
  ThrowMismatch(arguments, results);
}

const Plan& Export::SelectFor(Results results, Frame& frame) const {
  std::vector<Argument>& arguments = frame.call.arguments;
  const Overload& overload = Match(arguments, results);
  if (frame.call.device == nullptr) ThrowUnusable(overload, frame.call);
  overload.signature().Convert(arguments);
  const size_t inputs = overload.signature().size();
  if (results == Results::kDense) {
    for (size_t i = 0; inputs + i + 1 < arguments.size(); ++i) {
      if (arguments[inputs + i].kind == Kind::kTensor) continue;
      if (IsKeywords(arguments[inputs + i])) ThrowMismatch(arguments, results);
      if (arguments[inputs + i].kind == Kind::kNone && !overload.optional_results()[i]) {
        Throw("TypeError", name(), "_into(): result ", i,
              " must be a tensor, got None; only a result that is a copy can be left out");
      }
    }
  }
  const Plan& plan = overload.Resolve(results, frame);
  if (std::ranges::any_of(std::span(arguments).first(inputs), &Argument::tag))
    CheckFlags(overload, plan, frame.call);
  return plan;
}

[[gnu::noinline]] void Export::CheckFlags(const Overload& overload, const Plan& plan,
                                          const Call& call) const {
  for (size_t i = 0; i < plan.inputs.size(); ++i) {
    const int32_t flags = call.arguments[i].tag;
    auto refuse = [&](const char* why) {
      Throw("ValueError", name(), "(): ", Label(overload, i), why);
    };
    if (flags & (kLazyNegative | kLazyConjugate)) {
      refuse(
          " must hold its values in memory, got a tensor with torch's lazy negation or "
          "conjugation bit; call .resolve_neg() or .resolve_conj()");
    }
    if (flags & kReadOnly && std::ranges::count(plan.written_inputs, i)) {
      refuse(" may be written by a kernel, got an immutable JAX array; use cl.to_jax");
    }
    if (flags & kRequiresGrad && !plan.result_tensors.empty() &&
        call.host->Ask(Fact::kGradEnabled)) {
      refuse(
          " requires grad, and a native call records no gradient; call it under "
          "torch.no_grad(), or give it a backward with cl.to_torch");
    }
  }
}

[[gnu::noinline]] void Export::ThrowMismatch(std::span<const Argument> arguments,
                                             Results results) const {
  // A container spreads over several arguments, so a wrong count is the last thing to blame.
  using Progress = std::tuple<bool, bool, Signature::Mismatch>;
  auto progress = [&](const Overload& overload) {
    const Signature::Mismatch none{INT32_MAX, Signature::Problem::kKind};
    return Progress(overload.signature().IsCase(arguments),
                    arguments.size() == ArgumentCount(overload, results),
                    overload.signature().Check(arguments).value_or(none));
  };
  const Overload& closest = *std::ranges::max_element(overloads_, {}, progress);
  const size_t keywords = std::ranges::find_if(arguments, IsKeywords) - arguments.begin();
  const bool has_keywords = keywords < arguments.size();
  const auto mismatch = has_keywords ? std::nullopt : closest.signature().Check(arguments);
  const bool is_into = results == Results::kDense;

  std::string message = Join(name(), is_into ? "_into(): " : "(): ");
  if (mismatch) {
    message += closest.signature().Explain(*mismatch, arguments);
  } else if (has_keywords) {
    message += ExplainKeywords(overloads_, results, arguments, keywords);
  } else {
    message += Join("takes ", ArgumentCount(closest, results), " arguments, got ", arguments.size(),
                    is_into ? "; pass the parameters, each result tensor, and the workspace"
                            : "; values that were built in are not passed");
  }
  message += ". The library accepts:";
  message += Signatures();
  const bool is_value = mismatch && mismatch->problem > Signature::Problem::kDType;
  Throw(is_value ? "ValueError" : "TypeError", message);
}

std::string Export::Signatures() const {
  std::string lines;
  for (const Overload& overload : overloads_) {
    const std::string line = "\n  " + overload.signature().text();
    if (!lines.ends_with(line)) lines += line;  // The cases of a signature are adjacent.
  }
  return lines;
}

[[gnu::noinline]] void Export::ThrowUnusable(const Overload& overload, const Call& call) const {
  const Argument* first = nullptr;
  for (size_t i = 0; i < call.arguments.size(); ++i) {
    if (call.arguments[i].kind != Kind::kTensor) continue;
    const DLTensor& tensor = call.arguments[i].tensor;
    const std::string subject = Join(name(), "(): ", Label(overload, i), " must ");
    if (first == nullptr) first = &call.arguments[i];
    if (!IsOnGpu(tensor)) {
      Throw("ValueError", subject, "be on a CUDA device, got ", ToText(tensor.device),
            "; move it there");
    }
    if (tensor.device.device_id != first->tensor.device.device_id) {
      Throw("ValueError", subject, "be on ", ToText(first->tensor.device), ", as ",
            Label(overload, first - call.arguments.data()), " is, got ", ToText(tensor.device),
            "; move all tensors to one device");
    }
    if (tensor.data == nullptr && !IsEmpty(tensor)) {
      Throw("ValueError", subject, "have memory, got a null pointer; only ", name(),
            "_resolve takes tensors without");
    }
  }
  __builtin_unreachable();
}

}  // namespace cubin_launcher

#include "overload.h"

#include "../outputs.h"
#include "../text.h"
#include "lazy.h"

namespace cubin_launcher {

Overload::Overload(std::string name, const Json& json, const Archive& archive)
    : name_(std::move(name)), archive_(archive), signature_(json) {
  for (const Json& result : json["result_tensors"].Items()) {
    optional_results_.push_back(result["optional"].Int() != 0);
  }
  for (const auto& [arch, target] : json["targets"].Fields()) {
    const Json multiprocessors = target["multiprocessors"];
    const char* whole = multiprocessors.Has("min_whole") ? "min_whole" : "min";  // If it is old.
    const int fewest_in_whole_gpu = multiprocessors[whole].Below(4096);
    std::string refusals;
    for (const Json& refusal : target["refuses"].Items()) refusals += "\n  " + refusal.Text();
    targets_.push_back({target["capability"].Below(INT32_MAX),
                        multiprocessors["min"].Below(4096),
                        multiprocessors["max"].Below(4096),
                        fewest_in_whole_gpu,
                        multiprocessors["exact"].Int() != 0,
                        multiprocessors["read"].Int() != 0,
                        refusals,
                        {}});
    for (const Json& pair : target["distinct"].Items()) {
      const auto count = static_cast<int64_t>(signature_.size());
      targets_.back().distinct.emplace_back(pair.At(0).Below(count), pair.At(1).Below(count));
    }
    auto& [eager, dense] = plan_sets_.emplace_back();
    for (const Json& part : target["plans"].Items()) eager.parts.push_back(part.Text());
    for (const Json& part : target["dense_plans"].Items()) dense.parts.push_back(part.Text());
  }
  if (targets_.empty()) ThrowDamaged("an overload is for no GPU");
}

std::string Overload::ArgumentName(size_t position, Results results) const {
  if (position < signature_.size()) return signature_.name(position);
  const size_t result = position - signature_.size();
  if (results == Results::kEager || result > optional_results_.size()) return "";
  return result < optional_results_.size() ? Join("result", result) : "workspace";
}

[[gnu::noinline]] void Overload::ThrowOtherGpu(const Device& device) const {
  const auto target = std::ranges::find(targets_, device.capability, &Target::capability);
  if (target == targets_.end()) {
    std::string built;
    for (const Target& other : targets_)
      built += Join(built.empty() ? "sm_" : ", sm_", other.capability);
    Throw("ValueError", name_, "(): the GPU must be one of ", built, ", got ", device.name,
          ", which is sm_", device.capability, "; build the library for that architecture too");
  }
  Throw("ValueError", name_, "(): the GPU must have ", target->most_multiprocessors,
        " multiprocessors, which is built into the wrapper's code, got ", device.name, " with ",
        device.multiprocessors, "; build the library with multiprocessors={'sm_", device.capability,
        "': ", device.multiprocessors, "}");
}

size_t Overload::FindTarget(const Device& device) const {
  const auto target = std::ranges::find(targets_, device.capability, &Target::capability);
  if (target == targets_.end() ||
      (target->is_exact && device.multiprocessors != target->most_multiprocessors)) {
    ThrowOtherGpu(device);
  }
  return target - targets_.begin();
}

const Overload::PlanSet& Overload::SetFor(size_t target, Results results) const {
  return plan_sets_[target][static_cast<int>(results)];
}

const Overload::PlanList& Overload::Plans(size_t target, Results results) const {
  const PlanSet& set = SetFor(target, results);
  return GetOrMake(set.plans, [&] { return Read(set, results); });
}

[[gnu::noinline]] std::unique_ptr<Overload::PlanList> Overload::Read(const PlanSet& set,
                                                                     Results results) const {
  auto plans = std::make_unique<PlanList>();
  for (const std::string& part : set.parts) {
    const Plan& plan = *plans->emplace_back(ReadPlan(
        archive_.Part(part), [&](const std::string& digest) { return archive_.Part(digest); }));
    const bool has_results =
        results == Results::kEager ||
        (HasDenseResults(plan) && plan.result_tensors.size() == optional_results_.size());
    if (!signature_.Describes(plan) || !has_results) ThrowDamaged("a plan is another function's");
  }
  return plans;
}

const Plan* Overload::TryResolve(Results results, Frame& frame) const {
  const size_t target = FindTarget(*frame.call.device);
  for (const auto& [first, second] : targets_[target].distinct) {
    const uint64_t address = AddressOf(frame.call.arguments[first].tensor);
    if (address != 0 && address == AddressOf(frame.call.arguments[second].tensor)) {
      Throw("ValueError", name_, "(): '", signature_.name(first), "' and '",
            signature_.name(second),
            "' must be two tensors, got one, which the wrapper treats differently; add an export ",
            "that takes it once");
    }
  }
  const PlanList& plans = Plans(target, results);
  const uint64_t list_id = SetFor(target, results).list_id;
  const size_t chosen = frame.choices.First(list_id, plans.size(), frame.call, [&](size_t i) {
    return cubin_launcher::Resolve(*plans[i], frame);
  });
  return chosen < plans.size() ? plans[chosen].get() : nullptr;
}

const Plan& Overload::Resolve(Results results, Frame& frame) const {
  if (const Plan* plan = TryResolve(results, frame)) return *plan;
  ThrowUnserved(frame);
}

[[gnu::noinline]] void Overload::ThrowUnserved(const Frame& frame) const {
  const Device& device = *frame.call.device;
  const Target& target = targets_[FindTarget(device)];
  std::string arguments;
  for (size_t i = 0; i < signature_.size(); ++i) {
    arguments += Join(i ? ", " : "", signature_.name(i), " = ", ToText(frame.call.arguments[i]));
  }
  const bool is_covered = target.fewest_multiprocessors <= device.multiprocessors &&
                          device.multiprocessors <= target.most_multiprocessors;
  const std::string remedy =
      is_covered || !target.reads_multiprocessors
          ? ""
          : Join("\nFor this GPU, build the library with multiprocessors={'sm_", device.capability,
                 "': ", device.multiprocessors, "}");
  Throw("ValueError", name_, "(): the library has no plan for ", arguments, " on a GPU with ",
        device.multiprocessors, " multiprocessors; it accepts ", signature_.text(), " with ",
        target.fewest_multiprocessors, " to ", target.most_multiprocessors,
        " multiprocessors, except where the wrapper's arithmetic overflows or is undefined",
        target.refusals.empty() ? "" : ", and where:", target.refusals, remedy);
}

std::span<const std::shared_ptr<const Plan>> Overload::DensePlans(const Device& device) const {
  return Plans(FindTarget(device), Results::kDense);
}

const std::string& Overload::PartOf(const Plan& plan, Results results, const Device& device) const {
  const size_t target = FindTarget(device);
  const PlanList& plans = Plans(target, results);
  const auto found = std::ranges::find_if(plans, [&](auto& held) { return held.get() == &plan; });
  return SetFor(target, results).parts[found - plans.begin()];
}

void Overload::Preload(const Device& device) const {
  for (Results results : {Results::kEager, Results::kDense}) {
    for (const auto& plan : Plans(FindTarget(device), results)) {
      for (const Step& step : plan->steps) {
        for (const Variant& variant : step.variants) {
          for (const Launch& launch : variant.launches) {
            launch.kernel->Prepare(device, 1, 0, launch.cluster_size);
          }
        }
      }
    }
  }
}

}  // namespace cubin_launcher

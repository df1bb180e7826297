// An Overload is one signature of an export, with its plans for each architecture.
#ifndef CUBIN_LAUNCHER_LIBRARY_OVERLOAD_H_
#define CUBIN_LAUNCHER_LIBRARY_OVERLOAD_H_

#include <atomic>
#include <deque>

#include "../executor.h"
#include "archive.h"
#include "signature.h"

namespace cubin_launcher {

// Plans make either eager's results, with their views, or dense ones in the caller's buffers.
enum class Results : uint8_t { kEager, kDense };

class Overload {
 public:
  struct Target {
    int capability;
    // The build covered this range. Unless `is_exact`, other GPUs work too if a plan accepts them.
    int fewest_multiprocessors, most_multiprocessors;
    int fewest_in_whole_gpu;  // A GPU with fewer multiprocessors is a MIG slice.
    bool is_exact;
    bool reads_multiprocessors;
    std::string refusals;
    // Pairs of parameters for which the wrapper does something else when both are one tensor.
    std::vector<std::pair<int32_t, int32_t>> distinct;
  };

  Overload(std::string name, const Json& json, const Archive& archive);

  const Signature& signature() const { return signature_; }
  const std::vector<Target>& targets() const { return targets_; }

  // Says of each result tensor whether it is only ever a copy, which the caller may decline.
  const std::vector<bool>& optional_results() const { return optional_results_; }

  // Returns the name in the generated stub, where results and the workspace follow the parameters
  // of _into. The name is empty past the last argument.
  std::string ArgumentName(size_t position, Results results) const;

  // The call must fit the signature. Returns null if no plan serves it; throws for another GPU.
  const Plan* TryResolve(Results results, Frame& frame) const;

  const Plan& Resolve(Results results, Frame& frame) const;

  // Throws if the library was not built for this GPU.
  std::span<const std::shared_ptr<const Plan>> DensePlans(const Device& device) const;

  // Names the part of the archive that holds a plan which Resolve returned.
  const std::string& PartOf(const Plan& plan, Results results, const Device& device) const;

  // Reads the plans and loads every kernel. A context must be current.
  void Preload(const Device& device) const;

 private:
  using PlanList = std::vector<std::shared_ptr<const Plan>>;

  // Plans are read on first use, so that opening a library costs the same however much it holds.
  struct PlanSet {
    ~PlanSet() { delete plans.load(); }

    uint64_t list_id = NewListId();
    std::vector<std::string> parts;
    mutable std::atomic<PlanList*> plans{nullptr};
  };

  size_t FindTarget(const Device& device) const;
  const PlanSet& SetFor(size_t target, Results results) const;
  const PlanList& Plans(size_t target, Results results) const;
  [[noreturn]] void ThrowOtherGpu(const Device& device) const;
  [[noreturn]] void ThrowUnserved(const Frame& frame) const;
  std::unique_ptr<PlanList> Read(const PlanSet& set, Results results) const;

  std::string name_;
  const Archive& archive_;
  Signature signature_;
  std::vector<bool> optional_results_;
  std::vector<Target> targets_;
  std::deque<std::array<PlanSet, 2>> plan_sets_;  // Indexed by target, then by Results.
};

}  // namespace cubin_launcher

#endif  // CUBIN_LAUNCHER_LIBRARY_OVERLOAD_H_

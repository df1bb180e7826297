// Declares Function, a named set of plans that threads share.
#ifndef CUBIN_LAUNCHER_FUNCTION_H_
#define CUBIN_LAUNCHER_FUNCTION_H_

#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "executor.h"

namespace cubin_launcher {

class Function {
 public:
  explicit Function(std::string name) : name_(std::move(name)) {}
  virtual ~Function() = default;

  // Resolves the call with a plan that lives as long as the frame's lease, or throws why there is
  // none. `frame.call.device` is null when the tensors are not all usable on one GPU.
  virtual const Plan& Select(Frame& frame) = 0;

  // Does as Select, for a caller that will add the results' buffers once it has the plan.
  virtual const Plan& SelectDense(Frame& frame) { return Select(frame); }

  const std::string& name() const { return name_; }

 private:
  std::string name_;
};

// Plans that are added while other threads call them.
class PlanTable {
 public:
  PlanTable();

  // Resolves the call with a plan that lives as long as the frame's lease, or returns null.
  const Plan* Find(Frame& frame, size_t* index = nullptr);

  // Adds plan `index`, or replaces it if `revision` is later than the one held.
  void Install(size_t index, int64_t revision, std::shared_ptr<const Plan> plan);

 private:
  struct Held {
    std::shared_ptr<const Plan> plan;
    int64_t revision = -1;
  };
  struct Table {
    uint64_t list_id = NewListId();
    std::vector<Held> plans;
  };

  std::mutex& mutex_;  // A few tables share it. It is never held across a fork.
  // The table is replaced, never changed, so that a call resolves without holding the lock.
  std::shared_ptr<const Table> table_ = std::make_shared<Table>();
};

// Throws for a call that the plan made for it does not serve.
[[noreturn]] void ThrowUnserved(const std::string& function);

// A Function that gains a plan on each miss.
class GrowingFunction : public Function {
 public:
  using Function::Function;

  const Plan& Select(Frame& frame) final;

 protected:
  // Installs a plan that serves the call, or throws the reason why there can be none.
  virtual void OnMiss(const Call& call, PlanTable& plans) = 0;

 private:
  PlanTable plans_;
};

}  // namespace cubin_launcher

#endif  // CUBIN_LAUNCHER_FUNCTION_H_

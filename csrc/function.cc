#include "function.h"

#include "error.h"

namespace cubin_launcher {

const Plan* GrowingFunction::Find(Frame& frame) {
  if (frame.call.device == nullptr) return nullptr;
  std::unique_lock lock(mutex_);
  const Table& table = *table_;
  frame.plan_owner = table_;
  lock.unlock();
  for (const auto& [plan, revision] : table) {
    if (plan && Matches(*plan, frame.call) && Resolve(*plan, frame)) return plan.get();
  }
  return nullptr;
}

const Plan& GrowingFunction::Select(Frame& frame) {
  if (const Plan* plan = Find(frame)) return *plan;
  OnMiss(frame.call);
  if (const Plan* plan = Find(frame)) return *plan;
  Throw("RuntimeError", name(),
        "(): the plan made for this call does not accept it; please report this as a bug");
}

void GrowingFunction::Install(size_t index, int64_t revision, std::shared_ptr<const Plan> plan) {
  std::lock_guard lock(mutex_);
  auto table = std::make_shared<Table>(*table_);
  if (table->size() <= index) table->resize(index + 1);
  if (revision <= (*table)[index].revision) return;
  (*table)[index] = {std::move(plan), revision};
  table_ = std::move(table);
}

}  // namespace cubin_launcher

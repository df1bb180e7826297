#include "function.h"

#include <pthread.h>

#include <atomic>

#include "error.h"

namespace cubin_launcher {
namespace {

// The set is fixed so that a fork can lock it all: a child would wait forever for a mutex that
// another thread held. Each has its own cache line. ThreadSanitizer follows at most 64 held locks.
struct alignas(64) PaddedMutex : std::mutex {};
PaddedMutex mutexes[32];

void LockAll() {
  for (std::mutex& mutex : mutexes) mutex.lock();
}

void UnlockAll() {
  for (std::mutex& mutex : mutexes) mutex.unlock();
}

std::mutex& NextMutex() {
  [[maybe_unused]] static const int registered = pthread_atfork(LockAll, UnlockAll, UnlockAll);
  static std::atomic<size_t> count{0};
  return mutexes[count++ % std::size(mutexes)];
}

}  // namespace

PlanTable::PlanTable() : mutex_(NextMutex()) {}

const Plan* PlanTable::Find(Frame& frame, size_t* index) {
  if (frame.call.device == nullptr) return nullptr;
  std::unique_lock lock(mutex_);
  const Table& table = *table_;
  frame.plan_owner = table_;
  lock.unlock();
  const size_t count = table.plans.size();
  const size_t chosen = frame.choices.First(table.list_id, count, frame.call, [&](size_t i) {
    const Plan* plan = table.plans[i].plan.get();
    return plan != nullptr && Matches(*plan, frame.call) && Resolve(*plan, frame);
  });
  if (index != nullptr) *index = chosen;
  return chosen < count ? table.plans[chosen].plan.get() : nullptr;
}

void PlanTable::Install(size_t index, int64_t revision, std::shared_ptr<const Plan> plan) {
  std::lock_guard lock(mutex_);
  auto table = std::make_shared<Table>();
  std::vector<Held>& plans = table->plans = table_->plans;
  if (plans.size() <= index) plans.resize(index + 1);
  if (revision <= plans[index].revision) return;
  plans[index] = {std::move(plan), revision};
  table_ = std::move(table);
}

void ThrowUnserved(const std::string& function) {
  Throw("RuntimeError", function,
        "(): the plan made for this call does not accept it; please report this as a bug");
}

const Plan& GrowingFunction::Select(Frame& frame) {
  if (const Plan* plan = plans_.Find(frame)) return *plan;
  OnMiss(frame.call, plans_);
  if (const Plan* plan = plans_.Find(frame)) return *plan;
  ThrowUnserved(name());
}

}  // namespace cubin_launcher

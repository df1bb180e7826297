// GetOrMake makes a value on first use, without a lock.
#ifndef CUBIN_LAUNCHER_LIBRARY_LAZY_H_
#define CUBIN_LAUNCHER_LIBRARY_LAZY_H_

#include <atomic>
#include <memory>

namespace cubin_launcher {

// Threads that race each make a value, and all use the first. There is no lock, because a child
// that is forked while another thread holds one would wait for it forever.
template <typename T, typename Make>
T& GetOrMake(std::atomic<T*>& slot, Make make) {
  T* first = slot.load(std::memory_order_acquire);
  if (first != nullptr) [[likely]]
    return *first;
  std::unique_ptr<T> made = make();
  return slot.compare_exchange_strong(first, made.get()) ? *made.release() : *first;
}

}  // namespace cubin_launcher

#endif  // CUBIN_LAUNCHER_LIBRARY_LAZY_H_

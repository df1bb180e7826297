// Choices finds the plan or variant that accepts a call, without trying all those before it.
#ifndef CUBIN_LAUNCHER_CHOICES_H_
#define CUBIN_LAUNCHER_CHOICES_H_

#include <array>
#include <memory>

#include "call.h"

namespace cubin_launcher {

// Returns an id for a list of plans or variants. Unlike an address, an id is never reused.
uint64_t NewListId();

// Remembers what recent calls chose. That is only a guess, so it is checked before use.
class Choices {
 public:
  void StartCall() { fingerprint_ = 0; }

  // Returns an index below `count` for which `accepts` holds: a remembered one, or else the first.
  // Returns `count` if there is none. The last call
  // of `accepts` is with the returned index, so the state that it leaves can be used.
  template <typename Accepts>
  size_t First(uint64_t list, size_t count, const Call& call, Accepts accepts) {
    const bool remembers = count > kQuickerToTry;
    const size_t guess = remembers ? Recall(list, call).index : count;
    if (guess < count && accepts(guess)) return guess;
    size_t index = 0;
    while (index < count && !accepts(index)) ++index;
    if (remembers) Recall(list, call).index = static_cast<uint32_t>(index);
    return index;
  }

  // Returns the index that was last stored here for such a call, or else one past any list's end.
  uint32_t& Remembered(uint64_t list, const Call& call) { return Recall(list, call).index; }

 private:
  static constexpr size_t kQuickerToTry = 3;
  static constexpr size_t kSets = 2048;

  struct Memory {
    uint32_t tag = 0;
    uint32_t index = UINT32_MAX;
  };

  Memory& Recall(uint64_t list, const Call& call);

  uint64_t fingerprint_ = 0;
  std::unique_ptr<std::array<Memory, 2>[]> sets_;  // In each pair, the newer choice comes first.
};

}  // namespace cubin_launcher

#endif  // CUBIN_LAUNCHER_CHOICES_H_

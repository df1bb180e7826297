#include "call.h"

#include "hash.h"

namespace cubin_launcher {

[[gnu::noinline]] size_t Call::FindOwnerAmongMany(void* owner) {
  constexpr size_t kEmpty = SIZE_MAX;
  if (owner_table_.size() < 2 * arguments.size()) {
    owner_table_.assign(std::bit_ceil(4 * arguments.size()), kEmpty);
    arguments_in_table_ = 0;
  }
  auto place_of = [&](void* wanted) -> size_t& {
    for (size_t hash = Mix(0, reinterpret_cast<uintptr_t>(wanted));; ++hash) {
      size_t& place = owner_table_[hash & (owner_table_.size() - 1)];
      if (place == kEmpty || arguments[place].owner == wanted) return place;
    }
  };
  for (size_t& i = arguments_in_table_; i < arguments.size(); ++i) {
    size_t& place = place_of(arguments[i].owner);
    place = std::min(place, i);
  }
  return std::min(place_of(owner), arguments.size());
}

}  // namespace cubin_launcher

// Defines a quick hash of a few words. It can collide, so its users check what they find.
#ifndef CUBIN_LAUNCHER_HASH_H_
#define CUBIN_LAUNCHER_HASH_H_

#include <cstdint>

namespace cubin_launcher {

inline uint64_t Mix(uint64_t hash, uint64_t word) {
  constexpr uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;
  hash = (hash + word + 1) * kGoldenRatio;
  return hash ^ hash >> 32;
}

}  // namespace cubin_launcher

#endif  // CUBIN_LAUNCHER_HASH_H_

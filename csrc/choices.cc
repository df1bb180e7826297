#include "choices.h"

#include <atomic>

#include "hash.h"

namespace cubin_launcher {
namespace {

// Hashes the call. Only an address's alignment counts, since that is what conditions read.
uint64_t Fingerprint(const Call& call) {
  constexpr uint64_t kAlignment = 16;
  uint64_t hash = call.device ? Mix(call.device->ordinal, call.device->multiprocessors) : 1;
  for (const Argument& argument : call.arguments) {
    hash = Mix(hash + static_cast<uint64_t>(argument.kind), argument.value + argument.tag * 64ull);
    if (argument.kind == Kind::kText)
      hash = Mix(hash, std::hash<std::string_view>()(argument.data));
    if (argument.kind != Kind::kTensor) continue;
    const DLTensor& tensor = argument.tensor;
    hash = Mix(hash, PackDType(tensor.dtype) * kAlignment + AddressOf(tensor) % kAlignment);
    for (int dim = 0; dim < tensor.ndim; ++dim) {
      hash = Mix(hash, std::rotl<uint64_t>(StrideOf(tensor, dim), 32) ^ tensor.shape[dim]);
    }
  }
  return hash;
}

}  // namespace

uint64_t NewListId() {
  static std::atomic<uint64_t> last{0};
  return ++last;
}

[[gnu::noinline]] Choices::Memory& Choices::Recall(uint64_t list, const Call& call) {
  if (sets_ == nullptr) sets_ = std::make_unique<std::array<Memory, 2>[]>(kSets);
  if (fingerprint_ == 0) fingerprint_ = Fingerprint(call);
  const uint64_t hash = Mix(fingerprint_, list);
  const auto tag = static_cast<uint32_t>(hash >> 32);
  auto& [newer, older] = sets_[hash % kSets];
  if (newer.tag == tag) return newer;
  if (older.tag == tag) return older;
  older = newer;
  return newer = {tag};
}

}  // namespace cubin_launcher

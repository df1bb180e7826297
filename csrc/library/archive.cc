#include "archive.h"

#include "../json.h"

namespace cubin_launcher {
namespace {

// As zlib's, which a library does not link.
int64_t Adler32(std::string_view bytes) {
  constexpr uint64_t kModulus = 65521;
  constexpr size_t kBytesWithoutOverflow = 1 << 24;
  uint64_t sum = 1, sum_of_sums = 0;
  for (size_t start = 0; start < bytes.size(); start += kBytesWithoutOverflow) {
    for (uint8_t byte : bytes.substr(start, kBytesWithoutOverflow)) sum_of_sums += sum += byte;
    sum %= kModulus;
    sum_of_sums %= kModulus;
  }
  return static_cast<int64_t>(sum_of_sums << 16 | sum);
}

}  // namespace

Archive::Archive(std::string_view bytes) {
  const size_t table_end = bytes.find('\n');
  if (table_end == bytes.npos) ThrowDamaged("the library has no table of parts");
  const Json table = Json::Parse(bytes.substr(0, table_end));
  if (table["format"].Int() != kLibraryFormat) {
    Throw("ValueError", "this runtime reads library format ", kLibraryFormat, ", got format ",
          table["format"].Int(), "; upgrade cubin_launcher");
  }
  bytes.remove_prefix(table_end + 1);
  if (Adler32(bytes) != table["adler32"].Int()) ThrowDamaged("its checksum is wrong");
  for (const auto& [name, size] : table["parts"].Fields()) {
    const std::string_view part = bytes.substr(0, size.Below(bytes.size() + 1));
    parts_.emplace(name, part);
    bytes.remove_prefix(part.size());
  }
  if (!bytes.empty()) ThrowDamaged("its parts do not fill it");
}

std::string_view Archive::Part(const std::string& name) const {
  const auto found = parts_.find(name);
  if (found == parts_.end()) ThrowDamaged("the library has no part " + name);
  return found->second;
}

}  // namespace cubin_launcher

#include "archive.h"

#include "../json.h"

namespace cubin_launcher {
namespace {

// Computes zlib's checksum, since a library does not link zlib.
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

// Inline code reads tvm-ffi's arrays and maps, so under another layout it would read nonsense. In
// tvm-ffi's scheme the ABI changes with the major version, and with the minor one while that is 0.
void CheckTvmFfi() {
  constexpr uint32_t kMajor = TVM_FFI_VERSION_MAJOR, kMinor = TVM_FFI_VERSION_MINOR;
  constexpr uint32_t kOldestPatch = kMajor == 0 && kMinor == 1 ? 11 : 0;
  TVMFFIVersion loaded;
  TVMFFIGetVersion(&loaded);
  const bool has_abi =
      kMajor == 0 ? loaded.minor == kMinor && loaded.patch >= kOldestPatch : loaded.minor >= kMinor;
  if (loaded.major == kMajor && has_abi) return;
  Throw("RuntimeError", "this library was built with apache-tvm-ffi ", kMajor, ".", kMinor, ".",
        TVM_FFI_VERSION_PATCH, " and needs ", kMajor, ".", kMinor, ".", kOldestPatch,
        " or a later release of that series, got the libtvm_ffi.so of ", loaded.major, ".",
        loaded.minor, ".", loaded.patch,
        "; load it in a process that has such a release, or build it again");
}

}  // namespace

Archive::Archive(std::string_view bytes) {
  CheckTvmFfi();
  const size_t table_end = bytes.find('\n');
  if (table_end == bytes.npos) ThrowDamaged("the library has no table of parts");
  const Json table = Json::Parse(bytes.substr(0, table_end));
  if (table["format"].Int() < 1 || table["format"].Int() > kLibraryFormat) {
    Throw("ValueError", "this runtime reads library formats up to ", kLibraryFormat,
          ", got format ", table["format"].Int(), "; upgrade cubin_launcher");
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

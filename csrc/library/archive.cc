#include "archive.h"

#include "../json.h"

namespace cubin_launcher {

Archive::Archive(std::string_view bytes) {
  const size_t table_end = bytes.find('\n');
  if (table_end == bytes.npos) ThrowDamaged("the library has no table of parts");
  const Json table = Json::Parse(bytes.substr(0, table_end));
  if (table["format"].Int() != kLibraryFormat) {
    Throw("ValueError", "this runtime reads library format ", kLibraryFormat, ", got format ",
          table["format"].Int(), "; upgrade cubin_launcher");
  }
  bytes.remove_prefix(table_end + 1);
  for (const auto& [name, size] : table["parts"].Fields()) {
    const std::string_view part = bytes.substr(0, size.Below(bytes.size() + 1));
    parts_.emplace(name, part);
    bytes.remove_prefix(part.size());
  }
}

std::string_view Archive::Part(const std::string& name) const {
  const auto found = parts_.find(name);
  if (found == parts_.end()) ThrowDamaged("the library has no part " + name);
  return found->second;
}

}  // namespace cubin_launcher

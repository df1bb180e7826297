// Archive reads the named parts that a library carries: its manifest, plans and CUBINs.
// library/format/archive.py writes them and describes the format.
#ifndef CUBIN_LAUNCHER_LIBRARY_ARCHIVE_H_
#define CUBIN_LAUNCHER_LIBRARY_ARCHIVE_H_

#include <string>
#include <string_view>
#include <unordered_map>

namespace cubin_launcher {

constexpr int kLibraryFormat = 2;

class Archive {
 public:
  // `bytes` must outlive the archive. Throws ValueError if they are damaged.
  explicit Archive(std::string_view bytes);

  std::string_view Part(const std::string& name) const;

 private:
  std::unordered_map<std::string, std::string_view> parts_;
};

}  // namespace cubin_launcher

#endif  // CUBIN_LAUNCHER_LIBRARY_ARCHIVE_H_

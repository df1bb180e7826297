// Library reads a library's exports from its archive, and calls them in tvm-ffi's convention.
#ifndef CUBIN_LAUNCHER_LIBRARY_LIBRARY_H_
#define CUBIN_LAUNCHER_LIBRARY_LIBRARY_H_

#include "export.h"

namespace cubin_launcher {

// These follow the order of an export's "forms" in the manifest.
enum class Form { kAllocating, kInto, kResolve };

class Library {
 public:
  // `archive` must outlive the library. Makes no driver call.
  explicit Library(std::string_view archive);

  Export& function(size_t index) { return exports_.at(index); }

  ffi::Any Call(size_t index, Form form, std::span<const ffi::AnyView> arguments,
                bool uses_graphs = false);

  // Loads every kernel on the device whose ordinal is given, or else on the current one.
  void Preload(std::span<const ffi::AnyView> arguments) const;

 private:
  Archive archive_;
  std::deque<Export> exports_;
};

}  // namespace cubin_launcher

#endif  // CUBIN_LAUNCHER_LIBRARY_LIBRARY_H_

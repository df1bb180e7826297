// Errors cross every boundary as tvm-ffi errors; the kind names the Python exception.
#ifndef CUBIN_LAUNCHER_ERROR_H_
#define CUBIN_LAUNCHER_ERROR_H_

#include <tvm/ffi/dtype.h>
#include <tvm/ffi/error.h>

#include <sstream>

namespace cubin_launcher {

namespace ffi = tvm::ffi;

// Both are out of line and cold, so that formatting never weighs on the launch path.
template <typename... Parts>
[[gnu::noinline, gnu::cold]] std::string Join(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

[[noreturn, gnu::noinline, gnu::cold]] inline void ThrowMessage(const char* kind,
                                                                std::string message) {
  throw ffi::Error(kind, std::move(message), "");
}

template <typename... Parts>
[[noreturn, gnu::noinline, gnu::cold]] void Throw(const char* kind, const Parts&... parts) {
  ThrowMessage(kind, Join(parts...));
}

}  // namespace cubin_launcher

#endif  // CUBIN_LAUNCHER_ERROR_H_

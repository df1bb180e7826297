#include "embedded.h"

#include <tvm/ffi/function.h>

#include <cstdlib>

#include "../tensors.h"
#include "lazy.h"
#include "library.h"

namespace cubin_launcher::embedded {
namespace {

// The library is never destroyed: another thread may still be calling while the process exits.
constinit std::atomic<Library*> the_library{nullptr};

[[gnu::noinline]] std::unique_ptr<Library> Open(Section section) {
  auto library = std::make_unique<Library>(std::string_view(section.begin, section.end));
  std::atexit(StopFreeing);
  return library;
}

Library& TheLibrary(Section section) {
  return GetOrMake(the_library, [&] { return Open(section); });
}

std::span<const ffi::AnyView> Views(const TVMFFIAny* arguments, int32_t count) {
  return {reinterpret_cast<const ffi::AnyView*>(arguments), static_cast<size_t>(count)};
}

ffi::Any& AsAny(TVMFFIAny* result) { return *reinterpret_cast<ffi::Any*>(result); }

}  // namespace

int Call(Section section, int index, int form, const TVMFFIAny* arguments, int32_t count,
         TVMFFIAny* result) {
  TVM_FFI_SAFE_CALL_BEGIN();
  AsAny(result) = TheLibrary(section).Call(index, static_cast<Form>(form), Views(arguments, count));
  TVM_FFI_SAFE_CALL_END();
}

int Metadata(Section section, int index, int form, TVMFFIAny* result) {
  TVM_FFI_SAFE_CALL_BEGIN();
  AsAny(result) = ffi::String(TheLibrary(section).function(index).about(form).metadata);
  TVM_FFI_SAFE_CALL_END();
}

int Doc(Section section, int index, int form, TVMFFIAny* result) {
  TVM_FFI_SAFE_CALL_BEGIN();
  AsAny(result) = ffi::String(TheLibrary(section).function(index).about(form).doc);
  TVM_FFI_SAFE_CALL_END();
}

int Preload(Section section, const TVMFFIAny* arguments, int32_t count) {
  TVM_FFI_SAFE_CALL_BEGIN();
  TheLibrary(section).Preload(Views(arguments, count));
  TVM_FFI_SAFE_CALL_END();
}

}  // namespace cubin_launcher::embedded

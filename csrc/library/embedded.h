// Declares what the few generated lines of a built library call. It includes no C++ standard
// header, so that those lines compile quickly.
#ifndef CUBIN_LAUNCHER_LIBRARY_EMBEDDED_H_
#define CUBIN_LAUNCHER_LIBRARY_EMBEDDED_H_

#include <tvm/ffi/c_api.h>

namespace cubin_launcher::embedded {

// The bounds of the section that holds the archive.
extern "C" const char cubin_launcher_archive[], cubin_launcher_archive_end[];

// The bounds are passed in, so that the runtime also links where there is no such section.
struct Section {
  const char* begin = cubin_launcher_archive;
  const char* end = cubin_launcher_archive_end;
};

// These follow tvm-ffi's convention for errors.
int Call(Section, int index, int form, const TVMFFIAny* arguments, int32_t count,
         TVMFFIAny* result);
int Metadata(Section, int index, int form, TVMFFIAny* result);
int Doc(Section, int index, int form, TVMFFIAny* result);
int Preload(Section, const TVMFFIAny* arguments, int32_t count);

}  // namespace cubin_launcher::embedded

#define CUBIN_LAUNCHER_SYMBOL(symbol, ...)                                                \
  extern "C" TVM_FFI_DLL_EXPORT int symbol(void*, [[maybe_unused]] const TVMFFIAny* args, \
                                           [[maybe_unused]] int32_t count,                \
                                           [[maybe_unused]] TVMFFIAny* result) {          \
    return cubin_launcher::embedded::__VA_ARGS__;                                         \
  }

// tvm-ffi looks for the first symbol. The generated header calls the second, which is the library's
// alone, so that a program can link two libraries whose exports share a name.
#define CUBIN_LAUNCHER_EXPORT(name, unique, index, form)                               \
  CUBIN_LAUNCHER_SYMBOL(__tvm_ffi_##name, Call({}, index, form, args, count, result))  \
  CUBIN_LAUNCHER_SYMBOL(unique, Call({}, index, form, args, count, result))            \
  CUBIN_LAUNCHER_SYMBOL(__tvm_ffi__metadata_##name, Metadata({}, index, form, result)) \
  CUBIN_LAUNCHER_SYMBOL(__tvm_ffi__doc_##name, Doc({}, index, form, result))

#define CUBIN_LAUNCHER_EXPORT_PRELOAD(unique)                        \
  CUBIN_LAUNCHER_SYMBOL(__tvm_ffi_preload, Preload({}, args, count)) \
  CUBIN_LAUNCHER_SYMBOL(unique, Preload({}, args, count))

#endif  // CUBIN_LAUNCHER_LIBRARY_EMBEDDED_H_

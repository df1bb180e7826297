// Calls a Function in tvm-ffi's convention, with tvm-ffi's stream and allocator.
#ifndef CUBIN_LAUNCHER_FFI_CALL_H_
#define CUBIN_LAUNCHER_FFI_CALL_H_

#include <tvm/ffi/any.h>

#include <span>

#include "error.h"
#include "function.h"

namespace cubin_launcher {

// Appends to the call's arguments, which then point into `arguments`.
void ReadFfiArguments(const std::string& function, std::span<const ffi::AnyView> arguments,
                      Call& call);

// Settles the call's device and stream.
void PlaceFfiCall(const std::string& function, Call& call);

// Builds the value whose nodes start at `next`, and advances `next` past them.
ffi::Any MakeFfiResult(const ResultNode*& next, const Slot* slots,
                       const std::function<ffi::Any(size_t)>& make_tensor);

// `bound` are leading arguments that the function was created with, such as a launch's grid.
ffi::Any CallFromFfi(Function& function, std::span<const Argument> bound,
                     std::span<const ffi::AnyView> arguments, bool uses_graphs);

}  // namespace cubin_launcher

#endif  // CUBIN_LAUNCHER_FFI_CALL_H_

// Works out, with no GPU, what results a call would have and how much workspace it would need.
#ifndef CUBIN_LAUNCHER_LIBRARY_SHAPES_H_
#define CUBIN_LAUNCHER_LIBRARY_SHAPES_H_

#include "export.h"

namespace cubin_launcher {

// Returns a map of "shapes", "dtypes", "workspace_bytes" and "result" that holds for every GPU of
// the library and every alignment. Only if those disagree is the driver asked about the tensors'
// GPU. A shape may stand for a tensor.
ffi::Any ResolveShapes(const Export& function, std::span<const ffi::AnyView> arguments);

// Returns the position of an example call's overload, and the archive part that holds its plan.
ffi::Any FindPlan(const Export& function, Results results, const Device& device,
                  std::span<const ffi::AnyView> arguments);

}  // namespace cubin_launcher

#endif  // CUBIN_LAUNCHER_LIBRARY_SHAPES_H_

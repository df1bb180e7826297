// Answering, with no GPU, what results a call would have and how much workspace it would need.
#ifndef CUBIN_LAUNCHER_LIBRARY_SHAPES_H_
#define CUBIN_LAUNCHER_LIBRARY_SHAPES_H_

#include "export.h"

namespace cubin_launcher {

// A shape may stand for a tensor. The answer is a map of "shapes", "dtypes", "workspace_bytes" and
// "result", and holds for every GPU of the library and every alignment. Only where those differ is
// the driver asked, about the tensors' GPU.
ffi::Any ResolveShapes(const Export& function, std::span<const ffi::AnyView> arguments);

// For a compiler's example call on such a GPU: the position of its overload, and its plan's part.
ffi::Any FindPlan(const Export& function, Results results, const Device& device,
                  std::span<const ffi::AnyView> arguments);

}  // namespace cubin_launcher

#endif  // CUBIN_LAUNCHER_LIBRARY_SHAPES_H_

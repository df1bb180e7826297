// Bounds the workspace over a range of shapes, for an engine that allocates it once. A workspace
// need not grow with the sizes, so asking at the largest shape would not do.
#ifndef CUBIN_LAUNCHER_ENGINES_WORKSPACE_H_
#define CUBIN_LAUNCHER_ENGINES_WORKSPACE_H_

#include "../library/export.h"

namespace cubin_launcher::engines {

// Returns enough bytes for every call on this GPU with sizes between those of `least` and `most`,
// whose number arguments are equal. Throws ValueError if no bound can be shown.
int64_t LargestWorkspace(const Export& function, const Device& device,
                         std::span<const Argument> least, std::span<const Argument> most);

}  // namespace cubin_launcher::engines

#endif  // CUBIN_LAUNCHER_ENGINES_WORKSPACE_H_

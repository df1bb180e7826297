// RunInto runs a plan on results and a workspace that the caller owns. It allocates nothing.
#ifndef CUBIN_LAUNCHER_OUTPUTS_H_
#define CUBIN_LAUNCHER_OUTPUTS_H_

#include "executor.h"

namespace cubin_launcher {

// Returns whether every result tensor is a whole buffer of its own, as RunInto needs.
bool HasDenseResults(const Plan& plan);

// Returns a resolved call's workspace size, with room for alignment so that any address will do.
int64_t WorkspaceBytes(const Plan& plan, const Frame& frame);
int64_t WorkspaceBytes(int64_t used_bytes);

// Checks the results and workspace that follow a resolved call's inputs, then launches. None in
// place of a result skips its copy; the caller has checked that this is allowed.
void RunInto(const Plan& plan, Frame& frame);

}  // namespace cubin_launcher

#endif  // CUBIN_LAUNCHER_OUTPUTS_H_

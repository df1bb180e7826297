// What `kernel[config]` gives: a callable with its first argument chosen. functools.partial does
// the same, but making one costs a tenth of a launch.
#ifndef CUBIN_LAUNCHER_PYTHON_LAUNCHER_H_
#define CUBIN_LAUNCHER_PYTHON_LAUNCHER_H_

#include "hooks.h"

namespace cubin_launcher::python {

// Launcher(target, config), with `.ffi`.
Ref MakeLauncherType();

}  // namespace cubin_launcher::python

#endif  // CUBIN_LAUNCHER_PYTHON_LAUNCHER_H_

// Implements `kernel[config]`, which gives a callable with its first argument bound. A Python
// __getitem__ that made a functools.partial would do the same, and cost a sixth of a launch.
#ifndef CUBIN_LAUNCHER_PYTHON_LAUNCHER_H_
#define CUBIN_LAUNCHER_PYTHON_LAUNCHER_H_

#include "callbacks.h"

namespace cubin_launcher::python {

// Returns the __getitem__ of Launchable in callables/direct_launch.py.
Ref MakeSubscript();

}  // namespace cubin_launcher::python

#endif  // CUBIN_LAUNCHER_PYTHON_LAUNCHER_H_

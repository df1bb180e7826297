// Declares the type Entry: a Function that Python calls directly, and whose misses Python serves.
#ifndef CUBIN_LAUNCHER_PYTHON_ENTRY_H_
#define CUBIN_LAUNCHER_PYTHON_ENTRY_H_

#include "callbacks.h"

namespace cubin_launcher::python {

Ref MakeEntryType();

}  // namespace cubin_launcher::python

#endif  // CUBIN_LAUNCHER_PYTHON_ENTRY_H_

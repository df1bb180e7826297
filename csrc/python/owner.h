// Owner shows Python's garbage collector a reference that a tvm-ffi function holds.
//
// A function made from a Python object holds it from C++, where the collector cannot look. A model
// that keeps the `.ffi` of one of its own methods would be a cycle that is never freed.
#ifndef CUBIN_LAUNCHER_PYTHON_OWNER_H_
#define CUBIN_LAUNCHER_PYTHON_OWNER_H_

#include "callbacks.h"

namespace cubin_launcher::python {

// Makes the class Owner(handle, held), for a function that has exactly one reference to `held`. An
// instance belongs in the __dict__ of that function's Python object, and nowhere else.
Ref MakeOwnerType();

}  // namespace cubin_launcher::python

#endif  // CUBIN_LAUNCHER_PYTHON_OWNER_H_

// Lets the tracer answer calls that no Python method can: float(n), int(x), type(n) and
// math.sqrt(n) must return plain values, and an lru_cache would keep a symbolic one forever.
//
// Rebinding those names would miss `from math import sqrt` and change what `float` is for every
// thread. Instead the callable keeps its identity and gets another call slot, which passes straight
// to the original unless the calling thread is tracing.
#ifndef CUBIN_LAUNCHER_PYTHON_REDIRECT_H_
#define CUBIN_LAUNCHER_PYTHON_REDIRECT_H_

#include "callbacks.h"

namespace cubin_launcher::python {

// Sends calls of a built-in function or type to `handler`, if `argument_types` is empty or has the
// type of a positional argument. A handler that returns NotImplemented leaves the call alone.
void RedirectCalls(PyObject* callable, PyObject* handler, PyObject* argument_types);

// Sends calls of the instances of `type` to `handler(instance, args, kwargs)`.
void RedirectInstanceCalls(PyTypeObject* type, PyObject* handler);

// Sends calls of one method written in C, however it was bound and when, to `handler(self, ...)`.
void RedirectMethodCalls(PyObject* method, PyObject* handler);

void UndoRedirects();

}  // namespace cubin_launcher::python

#endif  // CUBIN_LAUNCHER_PYTHON_REDIRECT_H_

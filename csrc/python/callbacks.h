// Lets the shim call the functions of shim/callbacks.py, and turns C++ errors into Python's.
#ifndef CUBIN_LAUNCHER_PYTHON_CALLBACKS_H_
#define CUBIN_LAUNCHER_PYTHON_CALLBACKS_H_

#include <exception>

#include "object.h"

namespace cubin_launcher::python {

inline PyObject* callbacks_module = nullptr;

// True on a thread while it runs a wrapper symbolically.
inline thread_local bool tracing = false;

// The name of the outermost frozen function that this thread is calling, or null. It is owned.
inline thread_local PyObject* frozen_caller = nullptr;

// Gives `text` as a Python string, interned once for each use of the macro.
#define CUBIN_LAUNCHER_NAME(text)                             \
  ([] {                                                       \
    static PyObject* name = PyUnicode_InternFromString(text); \
    return name;                                              \
  }())

#define CUBIN_LAUNCHER_CALLBACK(text) \
  Ref(PyObject_GetAttr(callbacks_module, CUBIN_LAUNCHER_NAME(text)))

// Runs the body of a function that Python calls, and turns what it throws into an exception.
template <typename Body>
PyObject* Guarded(Body body) noexcept {
  try {
    try {
      return body().release();
    } catch (const ffi::Error& error) {
      Ref kind(PyUnicode_FromString(error.kind().c_str()));
      PyErr_SetString(Invoke(CUBIN_LAUNCHER_CALLBACK("error_type"), kind), error.message().c_str());
    }
  } catch (const PythonError&) {
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

// Returns the exception that is set, and clears it.
inline Ref TakeError() {
  PyObject *type, *error, *traceback;
  PyErr_Fetch(&type, &error, &traceback);
  PyErr_NormalizeException(&type, &error, &traceback);
  if (traceback != nullptr) PyException_SetTraceback(error, Ref(traceback));
  Py_DECREF(type);
  return Ref(error);
}

}  // namespace cubin_launcher::python

#endif  // CUBIN_LAUNCHER_PYTHON_CALLBACKS_H_

// Reading the fields of CPython's own objects, which runs no Python code. Nothing is owned.
#ifndef CUBIN_LAUNCHER_PYTHON_FIELDS_H_
#define CUBIN_LAUNCHER_PYTHON_FIELDS_H_

#include "object.h"

// It must come after Python.h.
#include <structmember.h>

namespace cubin_launcher::python {

inline PyObject* const* TargetOf(PyObject* reference) {
  return &reinterpret_cast<PyWeakReference*>(reference)->wr_object;
}

// Returns where an object keeps the value of a slot, or null for any other descriptor.
inline PyObject* const* SlotOf(PyObject* owner, PyObject* descriptor) {
  if (!Py_IS_TYPE(descriptor, &PyMemberDescr_Type)) return nullptr;
  const PyMemberDef& member = *reinterpret_cast<PyMemberDescrObject*>(descriptor)->d_member;
  if (member.type != T_OBJECT && member.type != T_OBJECT_EX) return nullptr;
  return reinterpret_cast<PyObject**>(reinterpret_cast<char*>(owner) + member.offset);
}

inline PyObject* Referent(PyObject* reference) {
  PyObject* object = *TargetOf(reference);
  return object == Py_None || Py_REFCNT(object) == 0 ? nullptr : object;
}

inline Py_ssize_t LengthOf(PyObject* container) {
  if (PyDict_Check(container)) return PyDict_GET_SIZE(container);
  if (PyAnySet_Check(container)) return PySet_GET_SIZE(container);
  return Py_SIZE(container);  // A list, a tuple or a deque.
}

inline PyFunctionObject* AsFunction(PyObject* object) {
  return PyFunction_Check(object) ? reinterpret_cast<PyFunctionObject*>(object) : nullptr;
}

}  // namespace cubin_launcher::python

#endif  // CUBIN_LAUNCHER_PYTHON_FIELDS_H_

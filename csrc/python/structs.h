// Reads a struct of ctypes or NumPy from its memory. Reading each field from Python would take
// several times as long as the launch.
#ifndef CUBIN_LAUNCHER_PYTHON_STRUCTS_H_
#define CUBIN_LAUNCHER_PYTHON_STRUCTS_H_

#include <cstring>

#include "object.h"

namespace cubin_launcher::python {

// Returns the fields of a Packed (shim/structs.py). The struct has the address of a Python object
// at each of `offsets`. Those objects are given apart, and the bytes have zeros in their place.
inline Ref PackStruct(PyObject* layout, PyObject* offsets, PyObject* object) {
  Py_buffer view;
  if (PyObject_GetBuffer(object, &view, PyBUF_SIMPLE) != 0) throw PythonError();
  // Bytes that start empty are never shared with other code, so they may be written.
  PyObject* made = PyBytes_FromStringAndSize(nullptr, view.len);
  if (made != nullptr) std::memcpy(PyBytes_AS_STRING(made), view.buf, view.len);
  PyBuffer_Release(&view);
  const Ref data(made);

  const Ref objects = MakeTuple(PyTuple_GET_SIZE(offsets), [&](size_t i) {
    PyObject* held;
    const size_t offset = AsInt(ItemOf(offsets, i));
    if (offset + sizeof held > static_cast<size_t>(PyBytes_GET_SIZE(made))) {
      Throw("ValueError", "a struct must be as large as its type, got ", PyBytes_GET_SIZE(made),
            " bytes; pass a plain ctypes or NumPy struct");
    }
    std::memcpy(&held, PyBytes_AS_STRING(made) + offset, sizeof held);
    std::memset(PyBytes_AS_STRING(made) + offset, 0, sizeof held);
    return Ref::Borrow(held != nullptr ? held : Py_None);  // A py_object is null until it is set.
  });
  return Ref(PyTuple_Pack(4, layout, data.get(), offsets, objects.get()));
}

}  // namespace cubin_launcher::python

#endif  // CUBIN_LAUNCHER_PYTHON_STRUCTS_H_

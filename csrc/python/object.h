// Defines Ref, which owns a Python reference, and conversions that throw when CPython fails.
#ifndef CUBIN_LAUNCHER_PYTHON_OBJECT_H_
#define CUBIN_LAUNCHER_PYTHON_OBJECT_H_

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <span>
#include <string_view>
#include <utility>

#include "../error.h"

namespace cubin_launcher::python {

// Thrown when a Python exception is already set.
struct PythonError {};

class Ref {
 public:
  Ref() = default;
  // Takes over the new reference that a C API call returned, or throws if the call failed.
  explicit Ref(PyObject* result) : object_(result) {
    if (result == nullptr) throw PythonError();
  }
  Ref(Ref&& other) noexcept : object_(other.release()) {}
  Ref& operator=(Ref&& other) noexcept {
    std::swap(object_, other.object_);
    return *this;
  }
  ~Ref() { Py_XDECREF(object_); }

  static Ref Borrow(PyObject* object) { return Ref(Py_NewRef(object)); }

  operator PyObject*() const { return object_; }
  PyObject* get() const { return object_; }
  PyObject* release() { return std::exchange(object_, nullptr); }

 private:
  PyObject* object_ = nullptr;
};

inline Ref FromInt(int64_t value) { return Ref(PyLong_FromLongLong(value)); }

inline int64_t AsInt(PyObject* object) {
  const int64_t value = PyLong_AsLongLong(object);
  if (value == -1 && PyErr_Occurred()) throw PythonError();
  return value;
}

inline void* AsPointer(PyObject* object) {
  void* pointer = PyLong_AsVoidPtr(object);
  if (pointer == nullptr && PyErr_Occurred()) throw PythonError();
  return pointer;
}

inline std::string_view AsText(PyObject* text) {
  Py_ssize_t size;
  const char* data = PyUnicode_AsUTF8AndSize(text, &size);
  if (data == nullptr) throw PythonError();
  return {data, static_cast<size_t>(size)};
}

inline std::string_view AsBytes(PyObject* bytes) {
  char* data;
  Py_ssize_t size;
  if (PyBytes_AsStringAndSize(bytes, &data, &size) != 0) throw PythonError();
  return {data, static_cast<size_t>(size)};
}

// A wheel's module has only the stable ABI of Python 3.10, which is slower at these.
#ifdef Py_LIMITED_API
template <typename... Objects>
Ref Invoke(PyObject* callable, const Objects&... objects) {
  return Ref(PyObject_CallFunctionObjArgs(callable, static_cast<PyObject*>(objects)..., nullptr));
}

template <typename... Objects>
Ref CallMethod(PyObject* self, PyObject* name, const Objects&... objects) {
  return Ref(PyObject_CallMethodObjArgs(self, name, static_cast<PyObject*>(objects)..., nullptr));
}

inline PyObject* ItemOf(PyObject* tuple, size_t index) { return PyTuple_GetItem(tuple, index); }

inline void SetItem(PyObject* tuple, size_t index, Ref item) {
  PyTuple_SetItem(tuple, index, item.release());
}
#else
template <typename... Objects>
Ref Invoke(PyObject* callable, const Objects&... objects) {
  PyObject* arguments[] = {nullptr, objects...};
  return Ref(PyObject_Vectorcall(callable, arguments + 1,
                                 sizeof...(objects) | PY_VECTORCALL_ARGUMENTS_OFFSET, nullptr));
}

inline std::span<PyObject* const> ItemsOf(PyObject* tuple) {
  return {&PyTuple_GET_ITEM(tuple, 0), static_cast<size_t>(PyTuple_GET_SIZE(tuple))};
}

inline PyObject* ItemOf(PyObject* tuple, size_t index) { return ItemsOf(tuple)[index]; }

inline void SetItem(PyObject* tuple, size_t index, Ref item) {
  PyTuple_SET_ITEM(tuple, index, item.release());
}
#endif

// Returns a tuple of `make(0)` to `make(size - 1)`.
template <typename Make>
Ref MakeTuple(size_t size, Make make) {
  Ref tuple(PyTuple_New(size));
  for (size_t i = 0; i < size; ++i) SetItem(tuple, i, make(i));
  return tuple;
}

inline Ref FromInts(std::span<const int64_t> values) {
  return MakeTuple(values.size(), [&](size_t i) { return FromInt(values[i]); });
}

}  // namespace cubin_launcher::python

#endif  // CUBIN_LAUNCHER_PYTHON_OBJECT_H_

// The CPython module `_native` of a wheel. compat/standalone/package.py makes exports of it.
#include <cstdlib>

#include "../library/library.h"
#include "host.h"

namespace cubin_launcher::wheel {
namespace {

// One form of an export. Like its library, it is never freed.
struct Entry {
  Export& function;
  bool is_into;
  PyObject* through_ffi;  // Serves calls that have no array of torch or CuPy.
  std::vector<PyObject*> names, defaults;
};

std::vector<PyObject*> ItemsIn(PyObject* tuple) {
  std::vector<PyObject*> items(tuple ? Py_SIZE(tuple) : 0);
  for (size_t i = 0; i < items.size(); ++i) items[i] = ItemOf(tuple, i);
  return items;
}

// The callback raises if these kinds of array cannot be in one call. It keeps each answer alive.
PyObject* FrameworkFor(int arrays, const std::string& function) {
  static PyObject* known[kCupy + 1];  // The GIL guards them.
  if (arrays <= kCupy && known[arrays] != nullptr) return known[arrays];
  const Ref found = Invoke(CUBIN_LAUNCHER_CALLBACK("framework_for"), FromInt(arrays),
                           Ref(PyUnicode_FromString(function.c_str())));
  return arrays <= kCupy ? known[arrays] = found : found;
}

PyObject* CallEntry(PyObject* capsule, PyObject* const* arguments, Py_ssize_t count,
                    PyObject* keyword_names) {
  return Guarded([&] {
    const Entry& entry = *static_cast<const Entry*>(PyCapsule_GetPointer(capsule, nullptr));
    const std::vector<PyObject*> keywords = ItemsIn(keyword_names);
    FrameLease lease;
    Frame& frame = *lease;
    frame.call.uses_graphs = false;
    Reader reader(frame.call);
    auto in_order = [&](auto add) {
      AddInOrder(entry.names, entry.defaults, arguments, count, keywords, frame.call, add);
    };
    in_order([&](PyObject* object) { reader.Add(object); });
    PyObject* framework = FrameworkFor(reader.arrays(), entry.function.name());
    if (framework == Py_None) {
      if (std::ranges::count(frame.call.arguments, Kind::kGroup, &Argument::kind)) {
        entry.function.ThrowMismatch(frame.call.arguments,
                                     entry.is_into ? Results::kDense : Results::kEager);
      }
      const Ref given(PyList_New(0));
      in_order([&](PyObject* object) {
        if (PyList_Append(given, object) != 0) throw PythonError();
      });
      return Invoke(CUBIN_LAUNCHER_CALLBACK("call_through_ffi"), entry.through_ffi, given);
    }
    reader.Place(entry.function.name(), framework);
    FrameworkHost host(frame, framework, reader);
    return entry.is_into ? host.ExecuteInto(entry.function.SelectInto(frame))
                         : host.Execute(entry.function.Select(frame));
  });
}

PyObject* MakeEntry(PyObject*, PyObject* arguments) {
  PyObject *library, *through_ffi, *names;
  int index, is_into, omissible;
  if (!PyArg_ParseTuple(arguments, "OipOO!i", &library, &index, &is_into, &through_ffi,
                        &PyTuple_Type, &names, &omissible)) {
    return nullptr;
  }
  return Guarded([&] {
    static PyMethodDef call = {"call",
                               reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(CallEntry)),
                               METH_FASTCALL | METH_KEYWORDS, nullptr};
    auto* entry = new Entry{static_cast<Library*>(AsPointer(library))->function(index),
                            is_into != 0, Py_NewRef(through_ffi), ItemsIn(Py_NewRef(names)),
                            std::vector<PyObject*>(omissible, Py_None)};
    return Ref(PyCFunction_New(&call, Ref(PyCapsule_New(entry, nullptr, nullptr))));
  });
}

PyObject* SetCallbacks(PyObject*, PyObject* callbacks) {
  callbacks_module = Py_NewRef(callbacks);
  return Py_NewRef(Py_None);
}

}  // namespace

PyMODINIT_FUNC PyInit__native() {
  static PyMethodDef methods[] = {{"set_callbacks", SetCallbacks, METH_O, nullptr},
                                  {"make_entry", MakeEntry, METH_VARARGS, nullptr},
                                  {}};
  static PyModuleDef module = {
      PyModuleDef_HEAD_INIT, "_native", nullptr, -1, methods, nullptr, nullptr, nullptr, nullptr};
  std::atexit(StopFreeing);
  return PyModule_Create(&module);
}

}  // namespace cubin_launcher::wheel

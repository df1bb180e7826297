// The CPython module cubin_launcher_shim.
#include <tvm/ffi/extra/c_env_api.h>

#include "../tensors.h"
#include "entry.h"
#include "launcher.h"
#include "owner.h"
#include "redirect.h"

namespace cubin_launcher::python {
namespace {

PyObject* SetCallbacks(PyObject*, PyObject* callbacks) {
  callbacks_module = Py_NewRef(callbacks);
  Py_RETURN_NONE;
}

PyObject* SwapTracing(PyObject*, PyObject* flag) {
  return PyBool_FromLong(std::exchange(tracing, flag == Py_True));
}

PyObject* SwapStream(PyObject*, PyObject* handle) {
  return Guarded([&] {
    std::optional<cu::Stream> stream;
    if (handle != Py_None) stream = AsPointer(handle);
    std::swap(stream, StreamOverride());
    return stream ? Ref(PyLong_FromVoidPtr(*stream)) : Ref::Borrow(Py_None);
  });
}

PyObject* DescribeDevice(PyObject*, PyObject* ordinal) {
  return Guarded([&] {
    const Device& device = GetDevice(AsInt(ordinal), "the device");
    return Ref(Py_BuildValue("(isii)", device.capability, device.name, device.multiprocessors,
                             device.max_shared_bytes));
  });
}

PyObject* GetCurrentDevice(PyObject*, PyObject*) {
  return Guarded([] { return FromInt(CurrentDeviceOrdinal("the current device")); });
}

PyObject* GetEnvironmentStream(PyObject*, PyObject* ordinal) {
  return Guarded([&] {
    return Ref(PyLong_FromVoidPtr(TVMFFIEnvGetStream(kDLCUDA, static_cast<int>(AsInt(ordinal)))));
  });
}

PyObject* QueryCapture(PyObject*, PyObject* arguments) {
  int ordinal;
  PyObject* stream;
  if (!PyArg_ParseTuple(arguments, "iO", &ordinal, &stream)) return nullptr;
  return Guarded([&] {
    return Ref(PyBool_FromLong(IsCapturing(GetDevice(ordinal, "the device"), AsPointer(stream))));
  });
}

PyObject* Redirect(PyObject*, PyObject* arguments) {
  PyObject *callable, *handler, *types;
  if (!PyArg_ParseTuple(arguments, "OOO!", &callable, &handler, &PyTuple_Type, &types)) {
    return nullptr;
  }
  return Guarded([&] { return RedirectCalls(callable, handler, types), Ref::Borrow(Py_None); });
}

PyObject* RedirectInstances(PyObject*, PyObject* arguments) {
  PyTypeObject* type;
  PyObject* handler;
  if (!PyArg_ParseTuple(arguments, "O!O", &PyType_Type, &type, &handler)) return nullptr;
  return Guarded([&] { return RedirectInstanceCalls(type, handler), Ref::Borrow(Py_None); });
}

PyObject* RedirectMethod(PyObject*, PyObject* arguments) {
  PyObject *method, *handler;
  if (!PyArg_ParseTuple(arguments, "OO", &method, &handler)) return nullptr;
  return Guarded([&] { return RedirectMethodCalls(method, handler), Ref::Borrow(Py_None); });
}

// Gives this thread a profiler that does nothing, unless it has one; says whether it did. `marker`
// is what sys.getprofile() then answers. A profiler in Python would double the time of a trace.
PyObject* StartIdleProfiler(PyObject*, PyObject* marker) {
  if (PyThreadState_Get()->c_profilefunc != nullptr) Py_RETURN_FALSE;
  PyEval_SetProfile([](PyObject*, PyFrameObject*, int, PyObject*) { return 0; }, marker);
  Py_RETURN_TRUE;
}

PyObject* HasProfiler(PyObject*, PyObject*) {
  return PyBool_FromLong(PyThreadState_Get()->c_profilefunc != nullptr);
}

// Returns true inside a debugger's callback, such as at its prompt. No profiler runs there.
PyObject* IsInDebugger(PyObject*, PyObject*) {
  return PyBool_FromLong(PyThreadState_Get()->tracing > 0);
}

// Makes a class's instances call their `_entry`, and leaves its Python __call__ for others to read.
PyObject* CallThroughEntry(PyObject*, PyObject* type) {
  reinterpret_cast<PyTypeObject*>(type)->tp_call = [](PyObject* self, PyObject* arguments,
                                                      PyObject* keywords) {
    return Guarded([&] {
      const Ref entry(PyObject_GetAttr(self, CUBIN_LAUNCHER_NAME("_entry")));
      return Ref(PyObject_Call(entry, arguments, keywords));
    });
  };
  Py_RETURN_NONE;
}

template <void (*kAction)()>
PyObject* Do(PyObject*, PyObject*) {
  kAction();
  Py_RETURN_NONE;
}

PyMethodDef module_methods[] = {{"set_callbacks", SetCallbacks, METH_O, nullptr},
                                {"call_through_entry", CallThroughEntry, METH_O, nullptr},
                                {"swap_tracing", SwapTracing, METH_O, nullptr},
                                {"swap_stream", SwapStream, METH_O, nullptr},
                                {"describe_device", DescribeDevice, METH_O, nullptr},
                                {"current_device", GetCurrentDevice, METH_NOARGS, nullptr},
                                {"environment_stream", GetEnvironmentStream, METH_O, nullptr},
                                {"is_capturing", QueryCapture, METH_VARARGS, nullptr},
                                {"redirect", Redirect, METH_VARARGS, nullptr},
                                {"redirect_instances", RedirectInstances, METH_VARARGS, nullptr},
                                {"redirect_method", RedirectMethod, METH_VARARGS, nullptr},
                                {"undo_redirects", Do<UndoRedirects>, METH_NOARGS, nullptr},
                                {"start_idle_profiler", StartIdleProfiler, METH_O, nullptr},
                                {"has_profiler", HasProfiler, METH_NOARGS, nullptr},
                                {"is_in_debugger", IsInDebugger, METH_NOARGS, nullptr},
                                {"stop_freeing", Do<StopFreeing>, METH_NOARGS, nullptr},
                                {}};

PyModuleDef module_definition = {
    PyModuleDef_HEAD_INIT, "cubin_launcher_shim", nullptr, -1, module_methods, {}, {}, {}, {}};

}  // namespace

PyMODINIT_FUNC PyInit_cubin_launcher_shim() {
  return Guarded([] {
    Ref module(PyModule_Create(&module_definition));
    if (PyModule_AddObjectRef(module, "Entry", MakeEntryType()) != 0) throw PythonError();
    if (PyModule_AddObjectRef(module, "Owner", MakeOwnerType()) != 0) throw PythonError();
    if (PyModule_AddObjectRef(module, "subscript", MakeSubscript()) != 0) throw PythonError();
    return module;
  });
}

}  // namespace cubin_launcher::python

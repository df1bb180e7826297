// The CPython module cubin_launcher_shim.
#include <tvm/ffi/extra/c_env_api.h>

#include <span>

#include "../tensors.h"
#include "arguments.h"
#include "checklist.h"
#include "entry.h"
#include "frames.h"
#include "launcher.h"
#include "owner.h"
#include "redirect.h"
#include "structs.h"
#include "torch.h"

namespace cubin_launcher::python {
namespace {

PyObject* SetCallbacks(PyObject*, PyObject* callbacks) {
  callbacks_module = Py_NewRef(callbacks);
  Py_RETURN_NONE;
}

PyObject* SwapTracing(PyObject*, PyObject* flag) {
  return PyBool_FromLong(std::exchange(tracing, flag == Py_True));
}

PyObject* GetFrozenCaller(PyObject*, PyObject*) {
  return Py_NewRef(frozen_caller ? frozen_caller : Py_None);
}

PyObject* SwapFrozenCaller(PyObject*, PyObject* name) {
  PyObject* outer = std::exchange(frozen_caller, name == Py_None ? nullptr : Py_NewRef(name));
  return outer ? outer : Py_NewRef(Py_None);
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

PyObject* GetFrameItem(PyObject*, PyObject* arguments) {
  PyObject* frame;
  int index;
  if (!PyArg_ParseTuple(arguments, "Oi", &frame, &index)) return nullptr;
  return Guarded([&] {
    PyObject* item = FrameItem(frame, index);
    return item ? Ref::Borrow(item) : CUBIN_LAUNCHER_CALLBACK("ABSENT");
  });
}

PyObject* ReplaceFrameItem(PyObject*, PyObject* arguments) {
  PyObject *frame, *value;
  int index;
  if (!PyArg_ParseTuple(arguments, "OiO", &frame, &index, &value)) return nullptr;
  return Guarded([&] { return SetFrameItem(frame, index, value), Ref::Borrow(Py_None); });
}

PyObject* StartEvents(PyObject*, PyObject* arguments) {
  PyObject *on_start, *on_instruction, *folder;
  if (!PyArg_ParseTuple(arguments, "OOU", &on_start, &on_instruction, &folder)) return nullptr;
  return Guarded(
      [&] { return StartFrameEvents(on_start, on_instruction, folder), Ref::Borrow(Py_None); });
}

PyObject* StopEvents(PyObject*, PyObject*) { return PyBool_FromLong(StopFrameEvents()); }

// Many native classes have a __getattribute__ of their own that is only `object`'s by another name.
PyObject* IsUsualGetattribute(PyObject*, PyObject* method) {
  return PyBool_FromLong(Py_IS_TYPE(method, &PyWrapperDescr_Type) &&
                         reinterpret_cast<PyWrapperDescrObject*>(method)->d_wrapped ==
                             reinterpret_cast<void*>(PyObject_GenericGetAttr));
}

// Returns the dict in which Python looks up the object's attributes, or None.
PyObject* GetAttributes(PyObject*, PyObject* object) {
  if (PyObject* attributes = PyObject_GenericGetDict(object, nullptr)) return attributes;
  PyErr_Clear();
  Py_RETURN_NONE;
}

// Makes each field of an object that refers to `old` refer to `value`, and returns whether there
// was one. Python has no way to change what its own iterators and bound methods hold. The caller
// must know that such a field owns its reference, and that the class can work with `value` there.
PyObject* ReplaceField(PyObject*, PyObject* arguments) {
  PyObject *object, *old, *value;
  if (!PyArg_ParseTuple(arguments, "OOO", &object, &old, &value)) return nullptr;
  auto* fields = reinterpret_cast<PyObject**>(object + 1);
  const size_t count = (Py_TYPE(object)->tp_basicsize - sizeof(PyObject)) / sizeof(PyObject*);
  bool is_found = false;
  for (PyObject*& field : std::span(fields, count)) {
    if (field != old) continue;
    Py_SETREF(field, Py_NewRef(value));
    is_found = true;
  }
  return PyBool_FromLong(is_found);
}

// Returns the flat arguments that a checklist's input would add to a call.
PyObject* DescribeInput(PyObject*, PyObject* object) {
  return Guarded([&] {
    const Spelling spelling{Ref(), Ref(), true, false, true};
    Call call;
    ArgumentReader reader(spelling, call);
    reader.Add(object);
    reader.ImportForeignTensors();
    CommonDevice(call.arguments);
    return DescribeArguments(call.arguments);
  });
}

// Returns the stream on which a stage would launch beside this tensor, or with None beside none.
PyObject* StreamBeside(PyObject*, PyObject* tensor) {
  return Guarded([&] {
    const Spelling spelling{Ref(), Ref(), false};
    Call call;
    ArgumentReader reader(spelling, call);
    reader.Add(tensor);
    reader.Place("a stage");
    return Ref(PyLong_FromVoidPtr(call.stream));
  });
}

PyObject* Pack(PyObject*, PyObject* const* arguments, Py_ssize_t) {
  return Guarded([&] { return PackStruct(arguments[0], arguments[1], arguments[2]); });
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

// Returns what binds a callable to an instance, as a function in a class does, with no Python
// frame.
PyObject* AsMethod(PyObject*, PyObject* callable) { return PyInstanceMethod_New(callable); }

PyObject* AskIsCpuAutocastOn(PyObject*, PyObject*) { return PyBool_FromLong(IsCpuAutocastOn()); }

PyObject* AskIsTorchObserved(PyObject*, PyObject*) { return PyBool_FromLong(IsTorchObserved()); }

template <void (*kAction)()>
PyObject* Do(PyObject*, PyObject*) {
  kAction();
  Py_RETURN_NONE;
}

PyMethodDef module_methods[] = {
    {"set_callbacks", SetCallbacks, METH_O, nullptr},
    {"call_through_entry", CallThroughEntry, METH_O, nullptr},
    {"as_method", AsMethod, METH_O, nullptr},
    {"is_torch_observed", AskIsTorchObserved, METH_NOARGS, nullptr},
    {"is_cpu_autocast_on", AskIsCpuAutocastOn, METH_NOARGS, nullptr},
    {"swap_tracing", SwapTracing, METH_O, nullptr},
    {"frozen_caller", GetFrozenCaller, METH_NOARGS, nullptr},
    {"swap_frozen_caller", SwapFrozenCaller, METH_O, nullptr},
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
    {"frame_item", GetFrameItem, METH_VARARGS, nullptr},
    {"set_frame_item", ReplaceFrameItem, METH_VARARGS, nullptr},
    {"start_frame_events", StartEvents, METH_VARARGS, nullptr},
    {"stop_frame_events", StopEvents, METH_NOARGS, nullptr},
    {"is_usual_getattribute", IsUsualGetattribute, METH_O, nullptr},
    {"attributes_of", GetAttributes, METH_O, nullptr},
    {"replace_field", ReplaceField, METH_VARARGS, nullptr},
    {"describe_input", DescribeInput, METH_O, nullptr},
    {"stream_beside", StreamBeside, METH_O, nullptr},
    {"pack_struct", reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(Pack)), METH_FASTCALL,
     nullptr},
    {"call_in_modes", reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(CallInModes)),
     METH_FASTCALL | METH_KEYWORDS, nullptr},
    {"stop_freeing", Do<StopFreeing>, METH_NOARGS, nullptr},
    {}};

PyModuleDef module_definition = {
    PyModuleDef_HEAD_INIT, "cubin_launcher_shim", nullptr, -1, module_methods, {}, {}, {}, {}};

}  // namespace

PyMODINIT_FUNC PyInit_cubin_launcher_shim() {
  return Guarded([] {
    Ref module(PyModule_Create(&module_definition));
    if (PyModule_AddObjectRef(module, "Entry", MakeEntryType()) != 0) throw PythonError();
    if (PyModule_AddObjectRef(module, "Checklist", MakeChecklistType()) != 0) throw PythonError();
    if (PyModule_AddObjectRef(module, "Owner", MakeOwnerType()) != 0) throw PythonError();
    if (PyModule_AddObjectRef(module, "subscript", MakeSubscript()) != 0) throw PythonError();
    return module;
  });
}

}  // namespace cubin_launcher::python

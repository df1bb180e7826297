// The CPython module cubin_launcher_shim, and the tvm-ffi functions exported beside it.
#include <tvm/ffi/container/shape.h>
#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/function.h>

#include "../library/library.h"
#include "../tensors.h"
#include "entry.h"
#include "redirect.h"

namespace cubin_launcher::python {
namespace {

PyObject* SetHooks(PyObject*, PyObject* hooks) {
  hooks_module = Py_NewRef(hooks);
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

template <void (*kAction)()>
PyObject* Do(PyObject*, PyObject*) {
  kAction();
  Py_RETURN_NONE;
}

PyMethodDef module_methods[] = {{"set_hooks", SetHooks, METH_O, nullptr},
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
                                {"stop_freeing", Do<StopFreeing>, METH_NOARGS, nullptr},
                                {}};

PyModuleDef module_definition = {
    PyModuleDef_HEAD_INIT, "cubin_launcher_shim", nullptr, -1, module_methods, {}, {}, {}, {}};

Layout LayoutOf(const ffi::Shape& shape, const ffi::Shape& strides, int64_t dtype) {
  return {UnpackDType(dtype), {shape.data(), shape.size()}, {strides.data(), strides.size()}};
}

ffi::Tensor AllocateTensor(ffi::Shape shape, ffi::Shape strides, int64_t dtype, int ordinal,
                           int64_t stream) {
  return AllocateOnStream(LayoutOf(shape, strides, dtype), GetDevice(ordinal, "the device"),
                          reinterpret_cast<cu::Stream>(stream));
}

ffi::Tensor ViewTensor(ffi::Tensor base, ffi::Shape shape, ffi::Shape strides, int64_t dtype,
                       int64_t byte_offset) {
  return ViewOf(base, LayoutOf(shape, strides, dtype), byte_offset);
}

// Like its kernels, a library lasts as long as the process.
int64_t OpenLibrary(ffi::Bytes archive) {
  auto bytes = std::make_unique<std::string>(archive.data(), archive.size());
  auto* library = new Library(*bytes);
  bytes.release();
  return reinterpret_cast<int64_t>(library);
}

ffi::Function LibraryFunction(int64_t library, int64_t index, int form) {
  return ffi::Function::FromPacked(
      [=](const ffi::AnyView* arguments, int32_t count, ffi::Any* out) {
        *out = reinterpret_cast<Library*>(library)->Call(index, static_cast<Form>(form),
                                                         {arguments, static_cast<size_t>(count)});
      });
}

ffi::Function LibraryPreload(int64_t library) {
  return ffi::Function::FromPacked([=](const ffi::AnyView* arguments, int32_t count, ffi::Any*) {
    reinterpret_cast<Library*>(library)->Preload({arguments, static_cast<size_t>(count)});
  });
}

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(open_library, OpenLibrary)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(library_function, LibraryFunction)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(library_preload, LibraryPreload)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(allocate, AllocateTensor)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(view, ViewTensor)

PyMODINIT_FUNC PyInit_cubin_launcher_shim() {
  return Guarded([] {
    Ref module(PyModule_Create(&module_definition));
    if (PyModule_AddObjectRef(module, "Entry", MakeEntryType()) != 0) throw PythonError();
    return module;
  });
}

}  // namespace cubin_launcher::python

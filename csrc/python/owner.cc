#include "owner.h"

#include <tvm/ffi/object.h>

namespace cubin_launcher::python {
namespace {

struct Owner {
  PyObject ob_base;
  ffi::Object* function;  // A strong reference.
  PyObject* held;         // The function owns this reference.
};

Owner& AsOwner(PyObject* object) { return *reinterpret_cast<Owner*>(object); }

PyObject* NewOwner(PyTypeObject* type, PyObject* arguments, PyObject*) {
  PyObject *handle, *held;
  if (!PyArg_ParseTuple(arguments, "OO", &handle, &held)) return nullptr;
  return Guarded([&] {
    auto* function = static_cast<ffi::Object*>(AsPointer(handle));
    Ref object(type->tp_alloc(type, 0));
    TVMFFIObjectIncRef(function);
    AsOwner(object).function = function;
    AsOwner(object).held = held;
    return object;
  });
}

// Py_VISIT fixes the names `visit` and `arg`.
int TraverseOwner(PyObject* object, visitproc visit, void* arg) {
  const Owner& owner = AsOwner(object);
  Py_VISIT(Py_TYPE(object));
  // This owner and the Python object hold two references. A third means that C++ may still call the
  // function. From 2 the count can rise only through the Python object, so not in a collection.
  if (owner.function != nullptr && owner.function->use_count() == 2) Py_VISIT(owner.held);
  return 0;
}

void DeleteOwner(PyObject* object) {
  PyTypeObject* type = Py_TYPE(object);
  PyObject_GC_UnTrack(object);
  TVMFFIObjectDecRef(AsOwner(object).function);
  type->tp_free(object);
  Py_DECREF(type);
}

}  // namespace

Ref MakeOwnerType() {
  static PyType_Slot slots[] = {{Py_tp_new, reinterpret_cast<void*>(NewOwner)},
                                {Py_tp_dealloc, reinterpret_cast<void*>(DeleteOwner)},
                                {Py_tp_traverse, reinterpret_cast<void*>(TraverseOwner)},
                                {}};
  static PyType_Spec spec = {"cubin_launcher.Owner", sizeof(Owner), 0,
                             Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC, slots};
  return Ref(PyType_FromSpec(&spec));
}

}  // namespace cubin_launcher::python

#include "launcher.h"

#include <structmember.h>

namespace cubin_launcher::python {
namespace {

struct Launcher {
  PyObject ob_base;
  vectorcallfunc vectorcall;
  PyObject* bound;  // A method object, which puts its `self` first without copying the arguments.
};

PyObject* BoundOf(PyObject* launcher) { return reinterpret_cast<Launcher*>(launcher)->bound; }

PyObject* CallLauncher(PyObject* launcher, PyObject* const* arguments, size_t count,
                       PyObject* keywords) {
  return PyObject_Vectorcall(BoundOf(launcher), arguments, count, keywords);
}

PyObject* NewLauncher(PyObject* type, PyObject* const* arguments, size_t count, PyObject*) {
  return Guarded([&] {
    if (PyVectorcall_NARGS(count) != 2)
      Throw("TypeError", "Launcher() takes a target and a config");
    Ref bound(PyMethod_New(arguments[0], arguments[1]));
    Ref object(PyType_GenericAlloc(reinterpret_cast<PyTypeObject*>(type), 0));
    auto* launcher = reinterpret_cast<Launcher*>(object.get());
    launcher->vectorcall = CallLauncher;
    launcher->bound = bound.release();
    return object;
  });
}

PyObject* GetFfi(PyObject* launcher, void*) {
  return Guarded([&] {
    PyObject* bound = BoundOf(launcher);
    return Invoke(CUBIN_LAUNCHER_HOOK("launch_as_ffi"), PyMethod_GET_FUNCTION(bound),
                  PyMethod_GET_SELF(bound));
  });
}

// Py_VISIT fixes the names `visit` and `arg`.
int TraverseLauncher(PyObject* launcher, visitproc visit, void* arg) {
  Py_VISIT(Py_TYPE(launcher));
  Py_VISIT(BoundOf(launcher));
  return 0;
}

void DeleteLauncher(PyObject* launcher) {
  PyTypeObject* type = Py_TYPE(launcher);
  PyObject_GC_UnTrack(launcher);
  Py_DECREF(BoundOf(launcher));
  type->tp_free(launcher);
  Py_DECREF(type);
}

}  // namespace

Ref MakeLauncherType() {
  static PyGetSetDef properties[] = {
      {"ffi", GetFfi, nullptr, "The same launch as a tvm-ffi function.", nullptr}, {}};
  static PyMemberDef members[] = {
      {"__vectorcalloffset__", T_PYSSIZET, offsetof(Launcher, vectorcall), READONLY, nullptr}, {}};
  static PyType_Slot slots[] = {{Py_tp_dealloc, reinterpret_cast<void*>(DeleteLauncher)},
                                {Py_tp_traverse, reinterpret_cast<void*>(TraverseLauncher)},
                                {Py_tp_call, reinterpret_cast<void*>(PyVectorcall_Call)},
                                {Py_tp_getset, properties},
                                {Py_tp_members, members},
                                {}};
  constexpr unsigned kFlags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_HAVE_VECTORCALL |
                              Py_TPFLAGS_IMMUTABLETYPE | Py_TPFLAGS_DISALLOW_INSTANTIATION;
  static PyType_Spec spec = {"cubin_launcher.Launcher", sizeof(Launcher), 0, kFlags, slots};
  Ref type(PyType_FromSpec(&spec));
  reinterpret_cast<PyTypeObject*>(type.get())->tp_vectorcall = NewLauncher;
  return type;
}

}  // namespace cubin_launcher::python

#include "launcher.h"

#include <structmember.h>

#include <algorithm>
#include <memory>

namespace cubin_launcher::python {
namespace {

struct Launcher {
  PyObject ob_base;
  vectorcallfunc vectorcall;
  PyObject* target;
  PyObject* config;
};

Launcher& AsLauncher(PyObject* object) { return *reinterpret_cast<Launcher*>(object); }

PyObject* CallLauncher(PyObject* object, PyObject* const* arguments, size_t count,
                       PyObject* keywords) {
  const Launcher& launcher = AsLauncher(object);
  const size_t positional = PyVectorcall_NARGS(count);
  const size_t given = positional + (keywords ? PyTuple_GET_SIZE(keywords) : 0);
  PyObject* few[64];
  std::unique_ptr<PyObject*[]> many(given < std::size(few) ? nullptr : new PyObject*[given + 1]);
  PyObject** all = many ? many.get() : few;
  all[0] = launcher.config;
  std::copy_n(arguments, given, all + 1);
  return PyObject_Vectorcall(launcher.target, all, positional + 1, keywords);
}

PyTypeObject* launcher_type;

PyObject* Subscript(PyObject* kernel, PyObject* config) {
  // From now on Python comes straight here, without looking the method up.
  Py_TYPE(kernel)->tp_as_mapping->mp_subscript = Subscript;
  return Guarded([&] {
    const Ref targets(PyObject_GetAttr(kernel, CUBIN_LAUNCHER_NAME("_targets")));
    Ref object(PyType_GenericAlloc(launcher_type, 0));
    Launcher& launcher = AsLauncher(object);
    launcher.vectorcall = CallLauncher;
    launcher.target = Py_NewRef(ItemsOf(targets)[PyCallable_Check(config)]);
    launcher.config = Py_NewRef(config);
    return object;
  });
}

PyObject* GetFfi(PyObject* launcher, void*) {
  return Guarded([&] {
    return Invoke(CUBIN_LAUNCHER_CALLBACK("launch_as_ffi"), AsLauncher(launcher).target,
                  AsLauncher(launcher).config);
  });
}

// Py_VISIT fixes the names `visit` and `arg`.
int TraverseLauncher(PyObject* launcher, visitproc visit, void* arg) {
  Py_VISIT(Py_TYPE(launcher));
  Py_VISIT(AsLauncher(launcher).target);
  Py_VISIT(AsLauncher(launcher).config);
  return 0;
}

void DeleteLauncher(PyObject* launcher) {
  PyTypeObject* type = Py_TYPE(launcher);
  PyObject_GC_UnTrack(launcher);
  Py_DECREF(AsLauncher(launcher).target);
  Py_DECREF(AsLauncher(launcher).config);
  type->tp_free(launcher);
  Py_DECREF(type);
}

}  // namespace

Ref MakeSubscript() {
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
  launcher_type = reinterpret_cast<PyTypeObject*>(Ref(PyType_FromSpec(&spec)).release());
  static PyMethodDef method = {"__getitem__", Subscript, METH_O, nullptr};
  return Ref(PyDescr_NewMethod(&PyBaseObject_Type, &method));
}

}  // namespace cubin_launcher::python

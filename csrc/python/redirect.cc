#include "redirect.h"

#include <algorithm>
#include <bit>
#include <unordered_map>

namespace cubin_launcher::python {
namespace {

struct CallRedirect {
  vectorcallfunc original;
  Ref handler;
  Ref argument_types;
};

struct InstanceRedirect {
  ternaryfunc original;
  Ref handler;
};

struct MethodRedirect {
  PyMethodDef* definition = nullptr;
  PyCFunction original = nullptr;
  Ref handler;
};

// These are never destroyed: at exit there is no interpreter left to take the references back.
auto& call_redirects = *new std::unordered_map<PyObject*, CallRedirect>;
auto& instance_redirects = *new std::unordered_map<PyTypeObject*, InstanceRedirect>;
auto& method_redirect = *new MethodRedirect;

vectorcallfunc& CallSlotOf(PyObject* callable) {
  return *reinterpret_cast<vectorcallfunc*>(reinterpret_cast<char*>(callable) +
                                            Py_TYPE(callable)->tp_vectorcall_offset);
}

bool Concerns(const CallRedirect& redirect, std::span<PyObject* const> arguments) {
  const auto types = ItemsOf(redirect.argument_types);
  return types.empty() || std::ranges::any_of(arguments, [&](PyObject* argument) {
           return std::ranges::any_of(types, [&](PyObject* type) {
             return PyObject_TypeCheck(argument, reinterpret_cast<PyTypeObject*>(type));
           });
         });
}

// Calls through tp_call, as Python does when the vectorcall slot is empty.
Ref CallWithTuple(PyObject* callable, PyObject* const* arguments, size_t count, PyObject* names) {
  const Ref positional = MakeTuple(count, [&](size_t i) { return Ref::Borrow(arguments[i]); });
  Ref keywords;
  if (names != nullptr) {
    keywords = Ref(PyDict_New());
    for (PyObject* name : ItemsOf(names)) {
      if (PyDict_SetItem(keywords, name, arguments[count++]) != 0) throw PythonError();
    }
  }
  return Ref(Py_TYPE(callable)->tp_call(callable, positional, keywords));
}

PyObject* CallRedirected(PyObject* callable, PyObject* const* arguments, size_t count_and_flag,
                         PyObject* names) {
  const CallRedirect& redirect = call_redirects.at(callable);
  const vectorcallfunc original = redirect.original;
  const size_t count = PyVectorcall_NARGS(count_and_flag);
  if (tracing && Concerns(redirect, {arguments, count})) {
    PyObject* result = PyObject_Vectorcall(redirect.handler, arguments, count_and_flag, names);
    if (result != Py_NotImplemented) return result;
    Py_DECREF(result);
  }
  if (original != nullptr) return original(callable, arguments, count_and_flag, names);
  return Guarded([&] { return CallWithTuple(callable, arguments, count, names); });
}

PyObject* CallInstanceRedirected(PyObject* instance, PyObject* arguments, PyObject* keywords) {
  const InstanceRedirect& redirect = instance_redirects.at(Py_TYPE(instance));
  if (!tracing) return redirect.original(instance, arguments, keywords);
  return PyObject_CallFunctionObjArgs(redirect.handler, instance, arguments,
                                      keywords ? keywords : Py_None, nullptr);
}

PyObject* CallMethodRedirected(PyObject* self, PyObject* arguments, PyObject* keywords) {
  if (tracing) {
    return Guarded([&] {
      const Ref bound(PyMethod_New(method_redirect.handler, self));
      return Ref(PyObject_Call(bound, arguments, keywords));
    });
  }
  if (!(method_redirect.definition->ml_flags & METH_KEYWORDS)) {
    return method_redirect.original(self, arguments);
  }
  return std::bit_cast<PyCFunctionWithKeywords>(method_redirect.original)(self, arguments,
                                                                          keywords);
}

PyObject* CallPositionalMethodRedirected(PyObject* self, PyObject* arguments) {
  return CallMethodRedirected(self, arguments, nullptr);
}

}  // namespace

void RedirectCalls(PyObject* callable, PyObject* handler, PyObject* argument_types) {
  if (!PyType_Check(callable) && !PyCFunction_Check(callable)) {
    Throw("TypeError", "only built-in functions and types can be redirected");
  }
  if (call_redirects.contains(callable)) return;  // One function can have several names.
  call_redirects[callable] = {std::exchange(CallSlotOf(callable), CallRedirected),
                              Ref::Borrow(handler), Ref::Borrow(argument_types)};
}

void RedirectInstanceCalls(PyTypeObject* type, PyObject* handler) {
  instance_redirects[type] = {std::exchange(type->tp_call, CallInstanceRedirected),
                              Ref::Borrow(handler)};
}

void RedirectMethodCalls(PyObject* method, PyObject* handler) {
  if (!PyCFunction_Check(method) || !(PyCFunction_GET_FLAGS(method) & METH_VARARGS) ||
      method_redirect.definition != nullptr) {
    Throw("TraceError", "this torch's autograd.Function cannot be traced; upgrade cubin_launcher");
  }
  PyMethodDef* definition = reinterpret_cast<PyCFunctionObject*>(method)->m_ml;
  const PyCFunction replacement = definition->ml_flags & METH_KEYWORDS
                                      ? std::bit_cast<PyCFunction>(&CallMethodRedirected)
                                      : CallPositionalMethodRedirected;
  method_redirect = {definition, std::exchange(definition->ml_meth, replacement),
                     Ref::Borrow(handler)};
}

void UndoRedirects() {
  if (PyMethodDef* definition = std::exchange(method_redirect.definition, nullptr)) {
    definition->ml_meth = method_redirect.original;
  }
  for (auto& [callable, redirect] : call_redirects) CallSlotOf(callable) = redirect.original;
  for (auto& [type, redirect] : instance_redirects) type->tp_call = redirect.original;
  call_redirects.clear();
  instance_redirects.clear();
}

}  // namespace cubin_launcher::python

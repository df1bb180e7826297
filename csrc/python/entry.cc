#include "entry.h"

#include <structmember.h>
#include <tvm/ffi/function.h>

#include "../ffi_call.h"
#include "../library/library.h"
#include "host.h"
#include "jit_call.h"

namespace cubin_launcher::python {
namespace {

class Gil {
 public:
  Gil() : state_(PyGILState_Ensure()) {}
  Gil(const Gil&) = delete;
  ~Gil() { PyGILState_Release(state_); }

 private:
  PyGILState_STATE state_;
};

[[noreturn]] void RethrowAsFfiError() {
  const Ref error = TakeError();
  const Ref answer = Invoke(CUBIN_LAUNCHER_CALLBACK("describe_error"), error);
  Throw(AsText(ItemsOf(answer)[0]).data(), AsText(ItemsOf(answer)[1]));
}

class ServedFunction final : public GrowingFunction {
 public:
  // on_miss: (arguments, device, stream, facts) -> (index, revision, JSON, CUBINs by digest)
  ServedFunction(std::string name, PyObject* on_miss)
      : GrowingFunction(std::move(name)), on_miss_(on_miss) {}

 private:
  void OnMiss(const Call& call, PlanTable& plans) override {
    if (dynamic_cast<PythonHost*>(call.host) != nullptr) return AskPython(call, plans);
    // A C++ thread has Python state, and so an exception, only for as long as it holds the GIL.
    Gil gil;
    try {
      AskPython(call, plans);
    } catch (const PythonError&) {
      RethrowAsFfiError();
    }
  }

  void AskPython(const Call& call, PlanTable& plans) {
    const Ref device = call.device ? FromInt(call.device->ordinal) : Ref::Borrow(Py_None);
    const Ref answer = Invoke(on_miss_, DescribeArguments(call.arguments), device,
                              Ref(PyLong_FromVoidPtr(call.stream)), DescribeFacts(*call.host));
    InstallPlan(ItemsOf(answer), plans);
  }

  PyObject* on_miss_;  // Held by the entry.
};

struct EntryState {
  Function* function;
  std::unique_ptr<ServedFunction> served;  // Null for a library's export, which is never freed.
  Spelling spelling;
  Ref source;    // What makes the plans: on_miss, or a library's handle and an export's index.
  Ref on_trace;  // Called in the entry's place while this thread traces another function.
  Ref on_jax;    // Called in the entry's place for JAX arrays, unless it is None.
  bool uses_graphs;
  std::optional<JitCaller> jit;  // A jit function's calls from Python go here, not to `function`.
  Ref frozen_name;
};

struct Entry {
  PyObject ob_base;
  vectorcallfunc vectorcall;
  EntryState* state;
};

EntryState& StateOf(PyObject* entry) { return *reinterpret_cast<Entry*>(entry)->state; }

enum class Mode { kPlain, kInto, kNode, kOperator, kOperatorWithCopies };

template <Mode kMode>
PyObject* CallEntry(PyObject* entry, PyObject* const* arguments, size_t count, PyObject* keywords) {
  EntryState& state = StateOf(entry);
  if (tracing) return PyObject_Vectorcall(state.on_trace, arguments, count, keywords);
  return Guarded([&] {
    FrameLease lease;
    Frame& frame = *lease;
    frame.call.uses_graphs = state.uses_graphs;
    ArgumentReader reader(state.spelling, frame.call);
    reader.Read(arguments, PyVectorcall_NARGS(count), keywords);
    if (kMode == Mode::kPlain && reader.HasOnlyJaxArrays() && state.on_jax != Py_None) {
      return Ref(PyObject_Vectorcall(state.on_jax, arguments, count, keywords));
    }
    Function& function = *state.function;
    PyObject* framework = reader.Place(function.name());
    PythonHost host(frame, framework, reader.torch_tensor());
    if (kMode == Mode::kPlain) return host.Execute(function.Select(frame));
    if (kMode == Mode::kInto)
      return host.ExecuteInto(dynamic_cast<Export&>(function).SelectInto(frame));
    if (kMode == Mode::kNode) {
      std::vector<Argument>& all = frame.call.arguments;
      const size_t added = ItemsOf(arguments[PyVectorcall_NARGS(count) - 1]).size();
      const std::vector<Argument> node(all.end() - added, all.end());
      all.resize(all.size() - added - 1);
      return host.ExecuteAsNode(function.SelectDense(frame), std::span(node).subspan(1),
                                node[0].value);
    }
    return host.ExecuteAsOperator(function.Select(frame), kMode == Mode::kOperatorWithCopies);
  });
}

PyObject* CallJitEntry(PyObject* entry, PyObject* const* arguments, size_t count,
                       PyObject* keywords) {
  EntryState& state = StateOf(entry);
  if (tracing) return PyObject_Vectorcall(state.on_trace, arguments, count, keywords);
  const Given given{arguments, static_cast<size_t>(PyVectorcall_NARGS(count)), keywords};
  bool has_begun = false;
  PyObject* result = Guarded([&] {
    if (Ref made = state.jit->Call(given, has_begun)) return made;
    has_begun = true;
    return Ref(PyObject_Vectorcall(state.on_jax, arguments, count, keywords));
  });
  return result != nullptr || has_begun ? result : state.jit->Recover(given);
}

// Only a frozen function's calls pay for telling Python, should they get there, that they are.
PyObject* CallFrozenEntry(PyObject* entry, PyObject* const* arguments, size_t count,
                          PyObject* keywords) {
  if (tracing || frozen_caller != nullptr) return CallJitEntry(entry, arguments, count, keywords);
  frozen_caller = Py_NewRef(StateOf(entry).frozen_name.get());
  PyObject* result = CallJitEntry(entry, arguments, count, keywords);
  Py_CLEAR(frozen_caller);
  return result;
}

PyObject* SetFrozen(PyObject* entry, PyObject* name) {
  StateOf(entry).frozen_name = Ref::Borrow(name);
  reinterpret_cast<Entry*>(entry)->vectorcall = name == Py_None ? CallJitEntry : CallFrozenEntry;
  Py_RETURN_NONE;
}

PyObject* UseChecklists(PyObject* entry, PyObject* arguments) {
  PyObject *wrapper, *checklists, *on_miss;
  int is_strict;
  if (!PyArg_ParseTuple(arguments, "OO!Op", &wrapper, &PyList_Type, &checklists, &on_miss,
                        &is_strict)) {
    return nullptr;
  }
  return Guarded([&] {
    EntryState& state = StateOf(entry);
    state.jit.emplace(state.function->name(), state.spelling, wrapper, checklists, on_miss,
                      state.uses_graphs, is_strict);
    reinterpret_cast<Entry*>(entry)->vectorcall = CallJitEntry;
    return Ref::Borrow(Py_None);
  });
}

template <bool kIsFirst>
PyObject* RunStage(PyObject* entry, PyObject* const* arguments, Py_ssize_t count,
                   PyObject* keywords) {
  return Guarded([&] {
    const Given given{arguments + 2, static_cast<size_t>(count - 2), keywords};
    PyObject* anchor = arguments[1] == Py_None ? nullptr : arguments[1];
    return StateOf(entry).jit.value().RunForTrace(arguments[0], anchor,
                                                  kIsFirst ? &given : nullptr);
  });
}

PyObject* TakeStructs(PyObject* entry, PyObject*) {
  StateOf(entry).spelling.takes_structs = true;
  Py_RETURN_NONE;
}

PyObject* StayPlain(PyObject* entry, PyObject*) {
  StateOf(entry).jit->StayPlain();
  Py_RETURN_NONE;
}

PyObject* CallPlainAfterErrors(PyObject* entry, PyObject* on_error) {
  StateOf(entry).jit->CallPlainAfterErrors(on_error);
  Py_RETURN_NONE;
}

PyObject* GetCounts(PyObject* entry, PyObject*) {
  const Counts& counts = StateOf(entry).jit->counts();
  return Py_BuildValue("(KKK)", counts.calls, counts.plain_calls, counts.real_calls);
}

template <Mode kMode>
PyObject* CallMethod(PyObject* entry, PyObject* const* arguments, Py_ssize_t count,
                     PyObject* keywords) {
  return CallEntry<kMode>(entry, arguments, count, keywords);
}

template <bool kWithOwners>
PyObject* DescribeCall(PyObject* entry, PyObject* const* arguments, Py_ssize_t count,
                       PyObject* keywords) {
  return Guarded([&] {
    const EntryState& state = StateOf(entry);
    Call call;
    const Spelling& own = kWithOwners ? state.jit.value().spelling() : state.spelling;
    // In an example, a tensor on the CPU stands for one on the GPU.
    const Spelling spelling{Ref::Borrow(own.names), Ref::Borrow(own.defaults),
                            own.sees_requires_grad, own.has_plain_numbers, own.takes_objects};
    ArgumentReader reader(spelling, call);
    reader.Read(arguments, count, keywords);
    reader.ImportForeignTensors();
    Ref described = DescribeArguments(call.arguments);
    if (!kWithOwners) return described;
    return Ref(PyTuple_Pack(2, described.get(), OwnersOf(call.arguments).get()));
  });
}

PyObject* PlaceCall(PyObject* entry, PyObject* const* arguments, Py_ssize_t count,
                    PyObject* keywords) {
  return Guarded([&] {
    Call call;
    ArgumentReader reader(StateOf(entry).spelling, call);
    reader.Read(arguments, count, keywords);
    reader.Place(StateOf(entry).function->name());
    if (call.device == nullptr) return Ref::Borrow(Py_None);
    return Ref(Py_BuildValue("(iN)", call.device->ordinal, PyLong_FromVoidPtr(call.stream)));
  });
}

// An entry with leading arguments: the closure of a tvm-ffi function.
struct Closure {
  Closure(PyObject* entry, PyObject* bound)
      : entry(Ref::Borrow(entry)), bound(Ref::Borrow(bound)), reader(spelling, call) {
    reader.Read(ItemsOf(bound).data(), ItemsOf(bound).size(), nullptr);
  }

  Ref entry;
  Ref bound;
  Spelling spelling{Ref(PyTuple_New(0)), Ref(PyTuple_New(0)), false};
  Call call;
  ArgumentReader reader;
};

Closure* ClosureOf(void* capsule) {
  return static_cast<Closure*>(PyCapsule_GetPointer(static_cast<PyObject*>(capsule), nullptr));
}

int CallClosure(void* capsule, const TVMFFIAny* arguments, int32_t count, TVMFFIAny* result) {
  TVM_FFI_SAFE_CALL_BEGIN();
  const Closure& closure = *ClosureOf(capsule);
  const EntryState& state = StateOf(closure.entry);
  Function& function = *state.function;
  if (tracing) {
    Throw("TraceError", function.name(), "(): .ffi cannot be traced; call the function itself");
  }
  *reinterpret_cast<ffi::Any*>(result) =
      CallFromFfi(function, closure.call.arguments,
                  {reinterpret_cast<const ffi::AnyView*>(arguments), static_cast<size_t>(count)},
                  state.uses_graphs);
  TVM_FFI_SAFE_CALL_END();
}

PyObject* MakeClosure(PyObject* entry, PyObject* bound) {
  return Guarded([&] {
    auto closure = std::make_unique<Closure>(entry, bound);
    Ref capsule(PyCapsule_New(closure.get(), nullptr, [](PyObject* c) { delete ClosureOf(c); }));
    closure.release();
    return Ref(
        Py_BuildValue("(KO)", reinterpret_cast<unsigned long long>(&CallClosure), capsule.get()));
  });
}

PyObject* NewEntry(PyTypeObject* type, PyObject* arguments, PyObject*) {
  const char* name;
  PyObject *names, *defaults, *source, *on_trace, *on_jax = Py_None;
  int sees_requires_grad, uses_graphs = 0;
  if (!PyArg_ParseTuple(arguments, "sO!O!pOO|Op", &name, &PyTuple_Type, &names, &PyTuple_Type,
                        &defaults, &sees_requires_grad, &source, &on_trace, &on_jax,
                        &uses_graphs)) {
    return nullptr;
  }
  return Guarded([&] {
    auto state = std::make_unique<EntryState>();
    state->spelling = {Ref::Borrow(names), Ref::Borrow(defaults), sees_requires_grad != 0};
    state->source = Ref::Borrow(source);
    state->on_trace = Ref::Borrow(on_trace);
    state->on_jax = Ref::Borrow(on_jax);
    state->uses_graphs = uses_graphs != 0;
    if (PyTuple_Check(source)) {
      const auto fields = ItemsOf(source);
      state->spelling.has_plain_numbers = true;
      state->function = &static_cast<Library*>(AsPointer(fields[0]))->function(AsInt(fields[1]));
    } else {
      state->served = std::make_unique<ServedFunction>(name, source);
      state->function = state->served.get();
    }
    Ref object(type->tp_alloc(type, 0));
    auto* entry = reinterpret_cast<Entry*>(object.get());
    entry->vectorcall = CallEntry<Mode::kPlain>;
    entry->state = state.release();
    return object;
  });
}

// Py_VISIT fixes the names `visit` and `arg`. Any cycle also runs through a Python object that
// can be cleared, so the entry needs no tp_clear.
int TraverseEntry(PyObject* entry, visitproc visit, void* arg) {
  const EntryState& state = StateOf(entry);
  Py_VISIT(Py_TYPE(entry));
  Py_VISIT(state.spelling.defaults.get());
  Py_VISIT(state.source.get());
  Py_VISIT(state.on_trace.get());
  Py_VISIT(state.on_jax.get());
  return state.jit ? state.jit->Traverse(visit, arg) : 0;
}

void DeleteEntry(PyObject* entry) {
  PyTypeObject* type = Py_TYPE(entry);
  PyObject_GC_UnTrack(entry);
  delete &StateOf(entry);
  type->tp_free(entry);
  Py_DECREF(type);
}

PyMethodDef FastMethod(const char* name,
                       PyObject* (*method)(PyObject*, PyObject* const*, Py_ssize_t, PyObject*),
                       const char* doc) {
  return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(method)),
          METH_FASTCALL | METH_KEYWORDS, doc};
}

}  // namespace

Ref MakeEntryType() {
  static PyMethodDef methods[] = {
      FastMethod("describe", DescribeCall<false>,
                 "The flat arguments of a call, which is not made."),
      FastMethod("describe_with_owners", DescribeCall<true>,
                 "The same for checklists, with the object that each is."),
      {"use_checklists", UseChecklists, METH_VARARGS,
       "Takes a wrapper, its list of checklists, what serves misses from Python, and whether it is "
       "strict."},
      {"take_structs", TakeStructs, METH_NOARGS,
       "Has each call read structs, as a CUDA kernel takes them."},
      {"set_frozen", SetFrozen, METH_O, "Takes a frozen jit function's name, or None to thaw it."},
      {"stay_plain", StayPlain, METH_NOARGS, "Has each later miss call the wrapper itself."},
      {"call_plain_after_errors", CallPlainAfterErrors, METH_O,
       "Has an error about the arguments go to this callable, and the wrapper itself be called."},
      {"counts", GetCounts, METH_NOARGS, "The numbers of calls, plain calls and real calls."},
      FastMethod("run_first_stage", RunStage<true>,
                 "Takes an answer to a miss, an anchor or None, and the call's arguments."),
      FastMethod("run_later_stage", RunStage<false>, "The same, without the call's arguments."),
      FastMethod("place", PlaceCall, "The device and stream that a call would use, or None."),
      FastMethod("into", CallMethod<Mode::kInto>, "The _into form of a library's export."),
      FastMethod("node", CallMethod<Mode::kNode>,
                 "The call in an engine. Its last argument is (mask of unused results, *results)."),
      FastMethod("outputs", CallMethod<Mode::kOperator>, "The call, as a torch operator."),
      FastMethod("copied_outputs", CallMethod<Mode::kOperatorWithCopies>,
                 "The same, with no shared buffer."),
      {"closure", MakeClosure, METH_VARARGS,
       "The C symbol and handle of a tvm-ffi function with these leading arguments."},
      {}};
  static PyMemberDef members[] = {
      {"__vectorcalloffset__", T_PYSSIZET, offsetof(Entry, vectorcall), READONLY, nullptr}, {}};
  static PyType_Slot slots[] = {{Py_tp_new, reinterpret_cast<void*>(NewEntry)},
                                {Py_tp_dealloc, reinterpret_cast<void*>(DeleteEntry)},
                                {Py_tp_traverse, reinterpret_cast<void*>(TraverseEntry)},
                                {Py_tp_call, reinterpret_cast<void*>(PyVectorcall_Call)},
                                {Py_tp_methods, methods},
                                {Py_tp_members, members},
                                {}};
  static PyType_Spec spec = {"cubin_launcher.Entry", sizeof(Entry), 0,
                             Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_HAVE_VECTORCALL,
                             slots};
  return Ref(PyType_FromSpec(&spec));
}

}  // namespace cubin_launcher::python

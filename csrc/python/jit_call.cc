#include "jit_call.h"

#include "../hash.h"
#include "host.h"
#include "torch.h"

namespace cubin_launcher::python {

void InstallPlan(std::span<PyObject* const> fields, PlanTable& plans) {
  auto find_image = [&](const std::string& digest) {
    return AsBytes(Ref(PyMapping_GetItemString(fields[3], digest.c_str())));
  };
  plans.Install(AsInt(fields[0]), AsInt(fields[1]), ReadPlan(AsText(fields[2]), find_image));
}

Ref DescribeFacts(Host& host) {
  return MakeTuple(static_cast<size_t>(Fact::kCapturing),
                   [&](size_t fact) { return FromInt(host.Ask(Fact(fact))); });
}

namespace {

// Takes a call through the stage that is plan `index` of the checklist. `execute` gives its result.
template <typename Execute>
Ref Pass(Checklist& checklist, size_t index, Findings& found, std::span<const Argument> inputs,
         Passage& passage, Execute execute) {
  PyObject* sequel = PyList_GET_ITEM(checklist.sequels(), index);
  PyObject* released = Sequel(sequel).released;
  passage.Release(released);  // `found` holds those that this stage still needs.
  passage.Took(sequel, inputs);
  Ref result = execute();
  for (const int32_t slot : checklist.handed_on())
    passage.Append(found[slot] ? Ref::Borrow(found[slot]) : Ref());
  if (!checklist.handed_on().empty()) passage.Release(released);
  return result;
}

}  // namespace

JitCaller::JitCaller(std::string name, const Spelling& spelling, PyObject* wrapper,
                     PyObject* checklists, PyObject* on_miss, bool uses_graphs, bool is_strict)
    : name_(std::move(name)),
      spelling_{Ref::Borrow(spelling.names),
                Ref::Borrow(spelling.defaults),
                true,
                false,
                true,
                !is_strict},
      bare_spelling_{Ref(PyTuple_New(0)), Ref(PyTuple_New(0)), true, false, true, !is_strict},
      wrapper_(Ref::Borrow(wrapper)),
      checklists_(Ref::Borrow(checklists)),
      on_miss_(Ref::Borrow(on_miss)),
      uses_graphs_(uses_graphs) {
  PyObject* function = PyMethod_Check(wrapper) ? PyMethod_GET_FUNCTION(wrapper) : wrapper;
  if (!PyFunction_Check(function)) return;
  function_ = reinterpret_cast<PyFunctionObject*>(function);
  code_ = Ref::Borrow(function_->func_code);
  if (function_->func_defaults != nullptr) defaults_ = Ref::Borrow(function_->func_defaults);
}

// A tool that reloads code gives the function that it already has other parameters.
const Spelling& JitCaller::spelling() const {
  const bool is_edited = function_ != nullptr && (function_->func_code != code_.get() ||
                                                  function_->func_defaults != defaults_.get());
  return is_edited ? bare_spelling_ : spelling_;
}

// Py_VISIT fixes the names `visit` and `arg`.
int JitCaller::Traverse(visitproc visit, void* arg) const {
  for (const Ref* held :
       {&spelling_.defaults, &wrapper_, &checklists_, &on_miss_, &on_error_, &defaults_}) {
    Py_VISIT(held->get());
  }
  return 0;
}

// Returns null if none of the checklist's plans serves the call. `anchor` may be null. It is no
// input, and only gives a call that has no other tensor on a GPU its device, stream and framework.
[[gnu::always_inline]] inline Ref JitCaller::Run(Checklist& checklist, Findings& found,
                                                 ArgumentReader& reader, Frame& frame,
                                                 Passage& passage, PyObject* anchor) {
  for (int32_t input : checklist.inputs()) reader.Add(found[input]);
  const size_t count = frame.call.arguments.size();
  const bool is_anchored =
      anchor != nullptr && !reader.torch_tensor() && reader.HasOnlyTorchTensors();
  if (is_anchored) reader.Add(anchor);
  PyObject* framework = reader.Place(name_);
  if (is_anchored) frame.call.arguments.resize(count);
  PythonHost host(frame, framework, reader.torch_tensor());
  size_t index;
  const Plan* plan = checklist.plans().Find(frame, &index);
  if (plan == nullptr) return {};
  passage.has_begun = true;
  if (checklist.sequels() == nullptr) [[likely]] {
    return checklist.stores() ? host.ExecuteWithStores(*plan, checklist, found)
                              : host.Execute(*plan);
  }

  // A real call works on torch's tensors and on torch's stream.
  if (framework != nullptr || StreamOverride()) return {};
  if (passage.anchor == nullptr && reader.torch_tensor())
    passage.anchor = Ref::Borrow(reader.torch_tensor());
  host.AllocateBeside(passage.anchor);  // The stage may free any of its own tensors.
  return Pass(checklist, index, found, frame.call.arguments, passage, [&] {
    host.FreeOnTheWay(passage.last().spent, found);
    return host.ExecuteWithStores(*plan, checklist, found);
  });
}

// Runs the plan that Python has found or traced. The checks are not made again, since a trace has
// already made its early stores.
Ref JitCaller::RunAnswer(PyObject* answer, ArgumentReader& reader, Frame& frame, Passage& passage,
                         PyObject* anchor) {
  const auto fields = ItemsOf(answer);
  Checklist& checklist = ChecklistOf(fields[4]);
  InstallPlan(fields, checklist.plans());
  Findings found(checklist.size());
  found.next_access = AsInt(fields[5]);
  for (size_t slot = 0; PyObject* value : ItemsOf(fields[6])) found.Put(slot++, Py_NewRef(value));
  if (Ref result = Run(checklist, found, reader, frame, passage, anchor)) return result;
  ThrowUnserved(name_);
}

Ref JitCaller::RunForTrace(PyObject* answer, PyObject* anchor, const Given* given) {
  FrameLease lease;
  Frame& frame = *lease;
  frame.call.uses_graphs = uses_graphs_;
  ArgumentReader reader(spelling(), frame.call);
  if (given != nullptr) reader.Read(given->arguments, given->positional, given->keywords);
  bool has_begun;
  Passage passage(has_begun);
  passage.is_for_trace = true;
  const Ref result = RunAnswer(answer, reader, frame, passage, anchor);
  return Ref(PyTuple_Pack(2, result.get(), ItemsOf(passage.Describe())[0]));
}

// Returns the checklist that last served these sizes and these very objects.
[[gnu::noinline]] uint32_t& JitCaller::Remembered(Frame& frame) const {
  uint64_t list = list_id_;
  for (const Argument& argument : frame.call.arguments) {
    if (argument.kind == Kind::kConstant)
      list = Mix(list, reinterpret_cast<uintptr_t>(argument.owner));
  }
  return frame.choices.Remembered(list, frame.call);
}

Ref JitCaller::Call(const Given& given, bool& has_begun) {
  ++counts_.calls;
  FrameLease lease;
  Frame& frame = *lease;
  frame.call.uses_graphs = uses_graphs_;
  std::optional<ArgumentReader> reader;
  reader.emplace(spelling(), frame.call).Read(given.arguments, given.positional, given.keywords);
  if (reader->HasOnlyJaxArrays()) return {};
  // Whatever observes torch's operators would miss a plan's views and built-in steps.
  const bool needs_python = spelling_.takes_any_tensor && IsTorchObserved();
  const size_t count = needs_python ? 0 : PyList_GET_SIZE(checklists_.get());
  const bool has_sizes = reader->HasDescribedAll();
  uint32_t& remembered = count > 1 && has_sizes ? Remembered(frame) : latest_;
  const size_t first = remembered < count ? remembered : latest_;
  Passage passage(has_begun);
  for (size_t tried = 0; tried < count; ++tried) {
    const size_t index = first + tried < count ? first + tried : first + tried - count;
    Checklist& checklist = ChecklistOf(PyList_GET_ITEM(checklists_.get(), index));
    if (has_sizes && !checklist.Admits(frame)) continue;
    Ref result;
    {  // The findings must not keep a tensor alive through the later stages.
      Findings found(checklist.size());
      if (!checklist.Check(wrapper_, frame.call.arguments, found)) continue;
      remembered = latest_ = static_cast<uint32_t>(index);
      frame.choices.StartCall();  // The inputs will change the call's fingerprint.
      result = Run(checklist, found, *reader, frame, passage, nullptr);
    }
    if (result != nullptr)
      return checklist.sequels() ? GoOn(std::move(result), passage, given) : std::move(result);
    frame.ForgetArguments();
    reader.emplace(spelling(), frame.call).Read(given.arguments, given.positional, given.keywords);
  }
  if (stays_plain_ && reader->HasOnlyTorchTensors() && !StreamOverride()) {
    has_begun = true;
    ++counts_.plain_calls;
    return Ref(PyObject_Vectorcall(wrapper_, given.arguments, given.positional, given.keywords));
  }
  return Miss(frame, given, passage, Py_None);
}

[[gnu::noinline]] PyObject* JitCaller::Recover(const Given& given) {
  if (on_error_ == nullptr || !PyErr_ExceptionMatches(PyExc_Exception)) return nullptr;
  return Guarded([&] {
    Invoke(on_error_, TakeError());
    return Ref(PyObject_Vectorcall(wrapper_, given.arguments, given.positional, given.keywords));
  });
}

// Takes the result of a stage, and runs the rest of the call.
[[gnu::noinline]] Ref JitCaller::GoOn(Ref result, Passage& passage, const Given& given) {
  FrameLease lease;
  Frame& frame = *lease;
  frame.call.uses_graphs = uses_graphs_;
  while (passage.last().checklists != Py_None) {
    ++counts_.real_calls;
    passage.MakeRealCall(std::move(result));
    if ((result = RunNextStage(frame, passage, nullptr)) != nullptr) continue;
    const Ref tried(PyList_New(0));
    if ((result = RunNextStage(frame, passage, tried)) != nullptr) continue;
    return Miss(frame, given, passage, tried);
  }
  return result;
}

// Returns null if no stage serves the call. With `tried`, it adds to that list what Python needs to
// know of each checklist: the checklist, how many checks passed, and what those found.
Ref JitCaller::RunNextStage(Frame& frame, Passage& passage, PyObject* tried) {
  PyObject* checklists = passage.last().checklists;
  for (Py_ssize_t index = PyList_GET_SIZE(checklists); index-- > 0;) {
    PyObject* object = PyList_GET_ITEM(checklists, index);
    Checklist& checklist = ChecklistOf(object);
    Findings found(checklist.size(), &passage);
    const bool holds =
        tried ? checklist.CheckInFull(wrapper_, {}, found) : checklist.Check(wrapper_, {}, found);
    if (holds && Sequel(PyList_GET_ITEM(checklist.sequels(), 0)).is_idle) {
      return Pass(checklist, 0, found, {}, passage, [&] {
        checklist.StoreEarly(Py_None, found);
        return checklist.StoreLate(Py_None, found);
      });
    }
    frame.ForgetArguments();
    ArgumentReader reader(bare_spelling_, frame.call);
    if (Ref result = holds ? Run(checklist, found, reader, frame, passage, passage.anchor) : Ref())
      return result;
    if (tried &&
        PyList_Append(tried, Ref(PyTuple_Pack(
                                 2, object, DescribeCheck(checklist, holds, found).get()))) != 0) {
      throw PythonError();
    }
  }
  return {};
}

// `tried` is None if nothing has run. Python answers with a stage to run, or with a tuple of the
// call's result alone if it has finished the call itself.
[[gnu::noinline]] Ref JitCaller::Miss(Frame& frame, const Given& given, Passage& passage,
                                      PyObject* tried) {
  auto read = [&] {
    frame.ForgetArguments();
    auto reader = std::make_unique<ArgumentReader>(spelling(), frame.call);
    reader->Read(given.arguments, given.positional, given.keywords);
    return reader;
  };
  const auto asking = read();
  const size_t count = frame.call.arguments.size();
  const Ref owners = OwnersOf(frame.call.arguments);
  // It is not yet known which tensors the wrapper will take from its objects.
  Ref& anchor = passage.anchor;
  if (!asking->HasTensors()) {
    if (anchor == nullptr)
      anchor = Invoke(CUBIN_LAUNCHER_CALLBACK("first_tensor"), owners, wrapper_);
    if (anchor == Py_None) {
      anchor = Ref();
    } else {
      asking->Add(anchor);
    }
  }
  if (asking->HasOnlyJaxArrays()) return {};
  PyObject* framework = asking->Place(name_);
  const Ref facts = [&] {
    PythonHost host(frame, framework, asking->torch_tensor());
    return DescribeFacts(host);
  }();
  const Device* device = frame.call.device;
  const size_t named = given.keywords ? PyTuple_GET_SIZE(given.keywords) : 0;
  const Ref record = passage.Describe();
  passage.has_begun = true;
  const Py_ssize_t first_count = PyList_GET_SIZE(checklists_.get());
  Ref answer = Invoke(on_miss_, DescribeArguments(std::span(frame.call.arguments).first(count)),
                      device ? FromInt(device->ordinal) : Ref::Borrow(Py_None),
                      Ref(PyLong_FromVoidPtr(frame.call.stream)), facts, owners,
                      framework ? Py_False : Py_True, StreamOverride() ? Py_True : Py_False,
                      MakeTuple(given.positional + named,
                                [&](size_t i) { return Ref::Borrow(given.arguments[i]); }),
                      given.keywords ? Ref::Borrow(given.keywords) : Ref(PyTuple_New(0)),
                      asking->torch_tensor() ? asking->torch_tensor() : Py_None, record, tried);
  if (const Py_ssize_t now = PyList_GET_SIZE(checklists_.get());
      tried != Py_None && now > first_count) {
    // The replay has made a stricter first stage, which the old one must not keep this call from.
    latest_ = static_cast<uint32_t>(now - 1);
    list_id_ = NewListId();
  }
  if (ItemsOf(answer).size() == 1) return Ref::Borrow(ItemsOf(answer)[0]);
  passage.TakeBack(ItemsOf(record)[0]);
  auto reader = read();
  if (tried != Py_None) {  // Only the first stage has the call's own arguments.
    frame.ForgetArguments();
    reader = std::make_unique<ArgumentReader>(bare_spelling_, frame.call);
  }
  Ref result = RunAnswer(answer, *reader, frame, passage, anchor);
  if (ChecklistOf(ItemsOf(answer)[4]).sequels() == nullptr) return result;
  answer = Ref();
  return GoOn(std::move(result), passage, given);
}

}  // namespace cubin_launcher::python

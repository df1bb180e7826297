#include "jit_call.h"

#include "../hash.h"
#include "host.h"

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

JitCaller::JitCaller(std::string name, const Spelling& spelling, PyObject* wrapper,
                     PyObject* checklists, PyObject* on_miss, bool uses_graphs)
    : name_(std::move(name)),
      spelling_{Ref::Borrow(spelling.names), Ref::Borrow(spelling.defaults), true, false, true},
      bare_spelling_{Ref(PyTuple_New(0)), Ref(PyTuple_New(0)), true, false, true},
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
  for (const Ref* held : {&spelling_.defaults, &wrapper_, &checklists_, &on_miss_, &defaults_}) {
    Py_VISIT(held->get());
  }
  return 0;
}

// Returns null if none of the checklist's plans serves the call. The tensors in `placing` are no
// inputs, and only have a say in the call's device, stream and framework.
[[gnu::always_inline]] inline Ref JitCaller::Run(Checklist& checklist, Findings& found,
                                                 ArgumentReader& reader, Frame& frame,
                                                 std::span<PyObject* const> placing) {
  for (int32_t input : checklist.inputs()) reader.Add(found[input]);
  const size_t count = frame.call.arguments.size();
  for (PyObject* tensor : placing) reader.Add(tensor);
  PyObject* framework = reader.Place(name_);
  if (!placing.empty()) frame.call.arguments.resize(count);
  PythonHost host(frame, framework, reader.torch_tensor());
  const Plan* plan = checklist.plans().Find(frame);
  if (plan == nullptr) return {};
  return checklist.stores() ? host.ExecuteWithStores(*plan, checklist, found) : host.Execute(*plan);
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

Ref JitCaller::Call(PyObject* const* arguments, size_t positional, PyObject* keywords) {
  FrameLease lease;
  Frame& frame = *lease;
  frame.call.uses_graphs = uses_graphs_;
  std::optional<ArgumentReader> reader;
  reader.emplace(spelling(), frame.call).Read(arguments, positional, keywords);
  if (reader->HasOnlyJaxArrays()) return {};
  const size_t count = PyList_GET_SIZE(checklists_.get());
  const bool has_sizes = reader->HasDescribedAll();
  uint32_t& remembered = count > 1 && has_sizes ? Remembered(frame) : latest_;
  const size_t first = remembered < count ? remembered : latest_;
  for (size_t tried = 0; tried < count; ++tried) {
    const size_t index = first + tried < count ? first + tried : first + tried - count;
    Checklist& checklist = ChecklistOf(PyList_GET_ITEM(checklists_.get(), index));
    if (has_sizes && !checklist.Admits(frame)) continue;
    Findings found(checklist.size());
    if (!checklist.Check(wrapper_, frame.call.arguments, found)) continue;
    remembered = latest_ = static_cast<uint32_t>(index);
    frame.choices.StartCall();  // The inputs will change the call's fingerprint.
    if (Ref result = Run(checklist, found, *reader, frame)) return result;
    frame.ForgetArguments();
    reader.emplace(spelling(), frame.call).Read(arguments, positional, keywords);
  }
  return Miss(frame, arguments, positional, keywords);
}

[[gnu::noinline]] Ref JitCaller::Miss(Frame& frame, PyObject* const* arguments, size_t positional,
                                      PyObject* keywords) {
  auto read = [&] {
    frame.ForgetArguments();
    auto reader = std::make_unique<ArgumentReader>(spelling(), frame.call);
    reader->Read(arguments, positional, keywords);
    return reader;
  };
  const auto asking = read();
  const size_t count = frame.call.arguments.size();
  const Ref owners = OwnersOf(frame.call.arguments);
  // It is not yet known which tensors the wrapper will take from its objects.
  const Ref placing = asking->HasTensors()
                          ? Ref(PyTuple_New(0))
                          : Invoke(CUBIN_LAUNCHER_CALLBACK("first_tensors"), owners, wrapper_);
  for (PyObject* tensor : ItemsOf(placing)) asking->Add(tensor);
  if (asking->HasOnlyJaxArrays()) return {};
  PyObject* framework = asking->Place(name_);
  const Ref facts = [&] {
    PythonHost host(frame, framework, asking->torch_tensor());
    return DescribeFacts(host);
  }();
  const Device* device = frame.call.device;
  const Ref answer = Invoke(
      on_miss_, DescribeArguments(std::span(frame.call.arguments).first(count)),
      device ? FromInt(device->ordinal) : Ref::Borrow(Py_None),
      Ref(PyLong_FromVoidPtr(frame.call.stream)), facts, owners, framework ? Py_False : Py_True);

  // The checks are not made again, since a trace has already made its early stores.
  const auto fields = ItemsOf(answer);
  Checklist& checklist = ChecklistOf(fields[4]);
  InstallPlan(fields, checklist.plans());
  Findings found(checklist.size());
  found.next_access = AsInt(fields[5]);
  for (size_t slot = 0; PyObject* value : ItemsOf(fields[6])) found.Put(slot++, Py_NewRef(value));
  if (Ref result = Run(checklist, found, *read(), frame, ItemsOf(placing))) return result;
  ThrowUnserved(name_);
}

}  // namespace cubin_launcher::python

#include "host.h"

#include "../outputs.h"
#include "../text.h"
#include "arguments.h"
#include "results.h"
#include "torch.h"

namespace cubin_launcher::python {
namespace {

Ref TorchDType(int64_t packed) {
  return Ref(PyObject_GetItem(CUBIN_LAUNCHER_CALLBACK("TORCH_DTYPES"), FromInt(packed)));
}

}  // namespace

PythonHost::PythonHost(Frame& frame, PyObject* framework, PyObject* torch_tensor)
    : frame_(frame),
      framework_(framework),
      torch_argument_(StreamOverride() ? nullptr : torch_tensor) {
  frame.call.host = this;
}

PythonHost::~PythonHost() {
  gil_.Hold();
  for (size_t i = 0; i < frame_.owned.size(); ++i) Release(static_cast<int>(i));
  frame_.owned.clear();
}

void PythonHost::Begin(const Plan& plan) {
  plan_ = &plan;
  frame_.owned.resize(plan.buffers.size() + 1 + plan.result_tensors.size());
}

void PythonHost::Launch(const Plan& plan) {
  Begin(plan);
  if (!plan.steps.empty() || !plan.buffers.empty()) Run(plan, frame_);
  gil_.Hold();
  BumpVersions(plan);
}

Ref PythonHost::Execute(const Plan& plan) {
  Launch(plan);
  const ResultNode* node = plan.result.data();
  return MakeResult(plan, node);
}

// The GIL is held from the checks to the early stores, so that threads can share a counter.
Ref PythonHost::ExecuteWithStores(const Plan& plan, Checklist& checklist, Findings& found) {
  Begin(plan);
  const ResultNode* node = plan.result.data() + 1;
  if (!checklist.StoreEarly(MakeResult(plan, node), found)) return {};
  Launch(plan);
  return checklist.StoreLate(MakeResult(plan, node), found);
}

void PythonHost::FreeOnTheWay(PyObject* spent, Findings& found) {
  spent_ = spent, found_ = &found;
  frame_.call.frees_inputs = std::ranges::any_of(ItemsOf(spent), [&](PyObject* pair) {
    return Py_REFCNT(found[AsInt(ItemsOf(pair)[1])]) == 1;
  });
}

void PythonHost::FreeInputsAfter(size_t step) {
  gil_.Hold();
  for (PyObject* pair : ItemsOf(spent_)) {
    if (static_cast<size_t>(AsInt(ItemsOf(pair)[0])) == step)
      found_->Put(AsInt(ItemsOf(pair)[1]), nullptr);
  }
}

Ref PythonHost::ExecuteAsOperator(const Plan& plan, bool copies_views) {
  Launch(plan);
  const auto nodes = std::span(plan.result);
  const size_t count = std::ranges::count(nodes, Kind::kTensor, &ResultNode::kind);
  auto node = nodes.begin();
  auto next_output = [&](size_t) {
    node = std::ranges::find(node, nodes.end(), Kind::kTensor, &ResultNode::kind);
    const ResultTensor& result = plan.result_tensors[node->value];
    const bool is_first = std::none_of(nodes.begin(), node, [&](const ResultNode& earlier) {
      return earlier.kind == Kind::kTensor &&
             plan.result_tensors[earlier.value].storage == result.storage;
    });
    const size_t index = node++->value;
    const int64_t buffer = result.storage - static_cast<int64_t>(plan.inputs.size());
    if (copies_views && (buffer >= 0 ? !(is_first && result.whole) : result.detached)) {
      return Invoke(CUBIN_LAUNCHER_CALLBACK("dense_copy"), MakeTensor(plan, index));
    }
    if (buffer >= 0 && is_first) return Ref::Borrow(static_cast<PyObject*>(frame_.owned[buffer]));
    const int64_t size = 0, stride = 1;
    uint64_t address;
    return NewTensor({kByte, {&size, 1}, {&stride, 1}}, false, address);
  };
  return count == 0   ? Ref::Borrow(Py_None)
         : count == 1 ? next_output(0)
                      : MakeTuple(count, next_output);
}

Ref PythonHost::ExecuteInto(const Plan& plan) {
  Launching();
  RunInto(plan, frame_);
  gil_.Hold();
  BumpVersions(plan);
  return Ref::Borrow(Py_None);
}

Ref PythonHost::ExecuteAsNode(const Plan& plan, std::span<const Argument> results,
                              uint64_t unused) {
  if (results.size() != plan.result_tensors.size() || !HasDenseResults(plan)) {
    Throw("ValueError", plan.name, "(): the node must have ", plan.result_tensors.size(),
          " outputs, got ", results.size(), "; build the engine again");
  }
  Call& call = frame_.call;
  for (size_t i = 0; i < results.size(); ++i) {
    const Layout layout = frame_.Concretize(plan.result_tensors[i].layout);
    if (!std::ranges::equal(layout.shape, ShapeOf(results[i].tensor))) {
      Throw("ValueError", plan.name, "(): result ", i, " must have the shape that the engine ",
            "expects, ", ToText(ShapeOf(results[i].tensor)), ", got ", ToText(layout.shape),
            "; a result's shape must be one formula of the inputs' sizes");
    }
    const bool is_skipped = i < 64 && unused >> i & 1 && !plan.result_tensors[i].copy_steps.empty();
    call.arguments.push_back(is_skipped ? Argument() : results[i]);
  }
  plan_ = &plan;
  frame_.owned.resize(plan.buffers.size() + 1);
  int64_t bytes = WorkspaceBytes(plan, frame_);
  if (bytes == 0) return call.Add(Kind::kNone), ExecuteInto(plan);
  const int64_t stride = 1;
  const Layout layout{kByte, {&bytes, 1}, {&stride, 1}};
  auto* data = reinterpret_cast<void*>(Allocate(plan.buffers.size(), layout));
  const DLDevice device{kDLCUDA, call.device->ordinal};
  call.AddTensor(nullptr).tensor = {data, device, 1, layout.dtype, &bytes, nullptr, 0};
  return ExecuteInto(plan);
}

void PythonHost::BumpVersions(const Plan& plan) {
  for (int32_t argument : plan.version_bumps) {
    auto* tensor = static_cast<PyObject*>(frame_.call.arguments[argument].owner);
    if (TorchApiOf(tensor)) BumpTorchVersion(tensor);
  }
}

int64_t PythonHost::Ask(Fact fact) {
  if (framework_ != nullptr) return 0;
  if (const auto known = TorchFact(fact)) return *known;
  return AsInt(Invoke(ItemsOf(CUBIN_LAUNCHER_CALLBACK("TORCH_FACTS"))[static_cast<int>(fact)]));
}

bool PythonHost::IsTemporary(size_t index) const {
  const std::vector<Buffer>& buffers = plan_->buffers;
  return index < buffers.size() ? buffers[index].workspace_offset.has_value()
                                : index == buffers.size();
}

uint64_t PythonHost::Allocate(int index, const Layout& layout) {
  gil_.Hold();
  uint64_t address;
  frame_.owned[index] = torch_argument_ != nullptr && IsTemporary(index)
                            ? NewTorchStorage(torch_argument_, BytesOf(layout), address)
                            : NewTensor(layout, IsTemporary(index), address).release();
  return address;
}

Ref PythonHost::NewTensor(const Layout& layout, bool is_temporary, uint64_t& address) {
  if (torch_argument_ != nullptr) return NewTorchTensor(torch_argument_, layout, address);
  const Call& call = frame_.call;
  const Ref answer =
      Invoke(CUBIN_LAUNCHER_CALLBACK("allocate"), framework_ ? framework_ : Py_None,
             FromInts(layout.shape), FromInts(layout.strides), FromInt(PackDType(layout.dtype)),
             FromInt(call.device->ordinal), Ref(PyLong_FromVoidPtr(call.stream)),
             is_temporary ? Py_True : Py_False, Ref(PyUnicode_FromString(plan_->name.c_str())));
  address = AsInt(ItemsOf(answer)[1]);
  return Ref::Borrow(ItemsOf(answer)[0]);
}

void PythonHost::Release(int index) {
  void* owned = std::exchange(frame_.owned[index], nullptr);
  if (owned == nullptr) return;
  gil_.Hold();
  if (torch_argument_ != nullptr && IsTemporary(index)) return ReleaseTorchStorage(owned);
  Py_DECREF(static_cast<PyObject*>(owned));
}

Ref PythonHost::MakeResult(const Plan& plan, const ResultNode*& next) {
  return BuildResult(next, frame_.slots.data(), [&](const ResultNode& node) {
    return node.kind == Kind::kTensor ? MakeTensor(plan, node.value) : TorchDType(node.value);
  });
}

Ref PythonHost::MakeTensor(const Plan& plan, size_t index) {
  void*& made = frame_.owned[plan.buffers.size() + 1 + index];
  if (made == nullptr) {
    const ResultTensor& result = plan.result_tensors[index];
    const std::vector<Argument>& arguments = frame_.call.arguments;
    const auto storage = static_cast<size_t>(result.storage);
    auto* base = static_cast<PyObject*>(storage < arguments.size()
                                            ? arguments[storage].owner
                                            : frame_.owned[storage - arguments.size()]);
    made = result.whole ? Py_NewRef(base) : MakeView(result, base).release();
  }
  return Ref::Borrow(static_cast<PyObject*>(made));
}

Ref PythonHost::MakeView(const ResultTensor& result, PyObject* base) {
  const Layout layout = frame_.Concretize(result.layout);
  const int64_t byte_offset = frame_.slots[result.byte_offset];
  if (TorchApiOf(base)) {
    if (Ref view = TorchView(base, layout, byte_offset, result.detached)) return view;
    Throw("ValueError", plan_->name, "(): a view in the result must lie in its tensor's storage, ",
          "at a multiple of its element's size, got ", ToText(layout.dtype), ToText(layout.shape),
          " at byte ", byte_offset, "; check how the wrapper makes it");
  }
  return Invoke(CUBIN_LAUNCHER_CALLBACK("view"), base, FromInts(layout.shape),
                FromInts(layout.strides), FromInt(PackDType(layout.dtype)), FromInt(byte_offset));
}

}  // namespace cubin_launcher::python

#include "host.h"

#include "../outputs.h"
#include "../python/results.h"

namespace cubin_launcher::wheel {

FrameworkHost::FrameworkHost(Frame& frame, PyObject* framework, const Reader& reader)
    : frame_(frame), framework_(framework), reader_(reader) {
  frame.call.host = this;
}

FrameworkHost::~FrameworkHost() {
  gil_.Hold();
  for (void* owned : frame_.owned) Py_XDECREF(static_cast<PyObject*>(owned));
  frame_.owned.clear();
}

Ref FrameworkHost::Execute(const Plan& plan) {
  plan_ = &plan;
  frame_.owned.resize(plan.buffers.size() + 1 + plan.result_tensors.size());
  Run(plan, frame_);
  gil_.Hold();
  BumpVersions(plan);
  const ResultNode* first = plan.result.data();
  return BuildResult(first, frame_.slots.data(), [&](const ResultNode& node) {
    return node.kind == Kind::kTensor ? MakeTensor(node.value) : DType(node.value);
  });
}

Ref FrameworkHost::ExecuteInto(const Plan& plan) {
  gil_.Release();
  RunInto(plan, frame_);
  gil_.Hold();
  BumpVersions(plan);
  return Ref::Borrow(Py_None);
}

void FrameworkHost::BumpVersions(const Plan& plan) {
  if (reader_.arrays() != kTorch) return;
  for (int32_t argument : plan.version_bumps) {
    auto* tensor = static_cast<PyObject*>(frame_.call.arguments[argument].owner);
    CallMethod(framework_, CUBIN_LAUNCHER_NAME("mark_changed"), tensor);
  }
}

int64_t FrameworkHost::Ask(Fact fact) {
  if (fact != Fact::kGradEnabled || reader_.arrays() != kTorch) return 0;
  return CallMethod(framework_, CUBIN_LAUNCHER_NAME("is_grad_enabled")) == Py_True;
}

Ref FrameworkHost::DType(int64_t packed) const {
  return CallMethod(framework_, CUBIN_LAUNCHER_NAME("dtype_of"), FromInt(packed));
}

// CuPy's pool would hand a temporary out again while a graph still uses it at every replay.
bool FrameworkHost::IsCapturedTemporary(size_t index) const {
  const bool is_temporary =
      index == plan_->buffers.size() || plan_->buffers[index].workspace_offset;
  return is_temporary && IsCapturing(*frame_.call.device, frame_.call.stream);
}

uint64_t FrameworkHost::Allocate(int index, const Layout& layout) {
  gil_.Hold();
  const Call& call = frame_.call;
  if (reader_.arrays() == kTorch) {
    DLTensor made;
    frame_.owned[index] = NewTorchTensor(layout).release();
    if (reader_.torch_api()->dltensor_from_py_object_no_sync(frame_.owned[index], &made) != 0) {
      throw PythonError();
    }
    return AddressOf(made);
  }
  if (IsCapturedTemporary(index)) {
    in_graph_.emplace_back(index, AllocateOnStream(layout, *call.device, call.stream, plan_->name));
    return AddressOf(*in_graph_.back().second.GetDLTensorPtr());
  }
  const Ref answer =
      CallMethod(framework_, CUBIN_LAUNCHER_NAME("allocate"), FromInts(layout.shape),
                 FromInts(layout.strides), DType(PackDType(layout.dtype)),
                 FromInt(call.device->ordinal), Ref(PyLong_FromVoidPtr(call.stream)));
  frame_.owned[index] = Py_NewRef(ItemOf(answer, 0));
  return AsInt(ItemOf(answer, 1));
}

// The quick way allocates only on the current device, and no Python runs on the way there.
Ref FrameworkHost::NewTorchTensor(const Layout& layout) {
  const int ordinal = frame_.call.device->ordinal;
  if (quick_empty_ == nullptr) {
    quick_empty_ = Ref(PyObject_GetAttr(framework_, CUBIN_LAUNCHER_NAME("quick_empty")));
    if (quick_empty_ != Py_None &&
        AsInt(CallMethod(framework_, CUBIN_LAUNCHER_NAME("current_device"))) != ordinal) {
      quick_empty_ = Ref::Borrow(Py_None);
    }
  }
  const Ref shape = FromInts(layout.shape), strides = FromInts(layout.strides);
  const Ref dtype = DType(PackDType(layout.dtype));
  if (quick_empty_ != Py_None) return Invoke(quick_empty_, shape, strides, dtype);
  PyObject* beside = reader_.torch_tensor() ? reader_.torch_tensor() : Py_None;
  return CallMethod(framework_, CUBIN_LAUNCHER_NAME("empty"), shape, strides, dtype, beside,
                    FromInt(ordinal));
}

void FrameworkHost::Release(int index) {
  gil_.Hold();
  Py_XDECREF(static_cast<PyObject*>(std::exchange(frame_.owned[index], nullptr)));
  std::erase_if(in_graph_, [&](const auto& held) { return held.first == index; });
}

Ref FrameworkHost::MakeTensor(size_t index) {
  void*& made = frame_.owned[plan_->buffers.size() + 1 + index];
  if (made == nullptr) {
    const ResultTensor& result = plan_->result_tensors[index];
    const std::vector<Argument>& arguments = frame_.call.arguments;
    const int64_t buffer = result.storage - static_cast<int64_t>(arguments.size());
    auto* base =
        static_cast<PyObject*>(buffer < 0 ? arguments[result.storage].owner : frame_.owned[buffer]);
    const DLDataType dtype =
        buffer < 0 ? arguments[result.storage].tensor.dtype : plan_->buffers[buffer].layout.dtype;
    made = result.whole ? Py_NewRef(base) : MakeView(result, base, dtype).release();
  }
  return Ref::Borrow(static_cast<PyObject*>(made));
}

Ref FrameworkHost::MakeView(const ResultTensor& result, PyObject* base, DLDataType dtype_of_base) {
  const Layout layout = frame_.Concretize(result.layout);
  const int64_t byte_offset = frame_.slots[result.byte_offset], dtype = PackDType(layout.dtype);
  const Ref shape = FromInts(layout.shape), strides = FromInts(layout.strides);
  const bool is_torch = reader_.arrays() == kTorch;
  if (is_torch && byte_offset == 0 && dtype == PackDType(dtype_of_base) && !result.detached) {
    return CallMethod(base, CUBIN_LAUNCHER_NAME("as_strided"), shape, strides);
  }
  Ref view = CallMethod(framework_, CUBIN_LAUNCHER_NAME("view"), base, shape, strides, DType(dtype),
                        FromInt(byte_offset));
  if (is_torch && result.detached) return CallMethod(view, CUBIN_LAUNCHER_NAME("detach"));
  return view;
}

}  // namespace cubin_launcher::wheel

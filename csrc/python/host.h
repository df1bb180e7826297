// The host of a call from Python: the caller's framework allocates, and results are its objects.
#ifndef CUBIN_LAUNCHER_PYTHON_HOST_H_
#define CUBIN_LAUNCHER_PYTHON_HOST_H_

#include "../executor.h"
#include "callbacks.h"

namespace cubin_launcher::python {

// Frame::owned holds a reference to each buffer, to the workspace, and to each result tensor.
// Where torch allocates, a temporary is only a storage, and no Python object.
class PythonHost final : public Host {
 public:
  // `framework` is null for torch. `torch_tensor` is one of the call's, if it has any.
  PythonHost(Frame& frame, PyObject* framework, PyObject* torch_tensor);
  ~PythonHost();

  Ref Execute(const Plan& plan);
  Ref ExecuteInto(const Plan& plan);

  // Into results whose shapes an engine chose. Bit `i` of `unused` lets a copy into result `i` go.
  Ref ExecuteAsNode(const Plan& plan, std::span<const Argument> results, uint64_t unused);

  // As a torch operator must: only fresh tensors, one for each tensor in the result. That is the
  // buffer where the result first uses it, and otherwise an empty tensor. With `copies_views`, a
  // result that is only a part of a buffer, a second view of one, or a detached input, is a copy
  // instead.
  Ref ExecuteAsOperator(const Plan& plan, bool copies_views);

  int64_t Ask(Fact fact) override;
  uint64_t Allocate(int index, const Layout& layout) override;
  void Release(int index) override;
  void Launching() override;

 private:
  void HoldGil();
  void Launch(const Plan& plan);
  Ref NewTensor(const Layout& layout, bool is_temporary, uint64_t& address);
  bool IsTemporary(size_t index) const;
  void BumpVersions(const Plan& plan);
  Ref MakeResult(const Plan& plan, const ResultNode*& next);
  Ref MakeTensor(const Plan& plan, size_t index);
  Ref MakeView(const ResultTensor& result, PyObject* base);

  Frame& frame_;
  PyObject* framework_;
  PyObject* beside_;  // Null unless torch allocates, and for its own current stream.
  const Plan* plan_ = nullptr;
  PyThreadState* released_ = nullptr;
};

}  // namespace cubin_launcher::python

#endif  // CUBIN_LAUNCHER_PYTHON_HOST_H_

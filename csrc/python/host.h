// PythonHost runs a call from Python. The caller's framework allocates the buffers, and the results
// are that framework's objects.
#ifndef CUBIN_LAUNCHER_PYTHON_HOST_H_
#define CUBIN_LAUNCHER_PYTHON_HOST_H_

#include "../executor.h"
#include "checklist.h"
#include "gil.h"

namespace cubin_launcher::python {

// Frame::owned holds a reference to each buffer, to the workspace, and to each result tensor.
// Where torch allocates, a temporary is only a storage, and no Python object.
class PythonHost final : public Host {
 public:
  // `framework` is null for torch. `torch_tensor` is one of the call's, if it has any.
  PythonHost(Frame& frame, PyObject* framework, PyObject* torch_tensor);
  ~PythonHost();

  Ref Execute(const Plan& plan);

  // Runs a plan whose result is a pair: what it computes for the early stores, and for the late.
  // Returns null, having done nothing, if the call needs another trace.
  Ref ExecuteWithStores(const Plan& plan, Checklist& checklist, Findings& found);

  void AllocateBeside(PyObject* tensor) { torch_argument_ = tensor; }

  // Has the next plan free these inputs as it goes, if nothing else holds one; see Sequel::spent.
  void FreeOnTheWay(PyObject* spent, Findings& found);

  Ref ExecuteInto(const Plan& plan);

  // Writes into results whose shapes an engine chose. If bit `i` of `unused` is set and result `i`
  // is only a copy, that copy is skipped.
  Ref ExecuteAsNode(const Plan& plan, std::span<const Argument> results, uint64_t unused);

  // Returns only fresh tensors, as a torch operator must, one for each tensor in the result: the
  // buffer where the result first uses it, and otherwise an empty tensor. With `copies_views`, a
  // part of a buffer, a second view of one, or a detached input is returned as a copy instead.
  Ref ExecuteAsOperator(const Plan& plan, bool copies_views);

  int64_t Ask(Fact fact) override;
  uint64_t Allocate(int index, const Layout& layout) override;
  void Release(int index) override;
  void Launching() override { gil_.Release(); }
  void FreeInputsAfter(size_t step) override;

 private:
  void Begin(const Plan& plan);
  void Launch(const Plan& plan);
  Ref NewTensor(const Layout& layout, bool is_temporary, uint64_t& address);
  bool IsTemporary(size_t index) const;
  void BumpVersions(const Plan& plan);
  Ref MakeResult(const Plan& plan, const ResultNode*& next);
  Ref MakeTensor(const Plan& plan, size_t index);
  Ref MakeView(const ResultTensor& result, PyObject* base);

  Frame& frame_;
  PyObject* framework_;
  PyObject*
      torch_argument_;  // A tensor argument if torch allocates on its own stream, or else null.
  const Plan* plan_ = nullptr;
  PyObject* spent_ = nullptr;
  Findings* found_ = nullptr;
  LentGil gil_;
};

}  // namespace cubin_launcher::python

#endif  // CUBIN_LAUNCHER_PYTHON_HOST_H_

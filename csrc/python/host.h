// The host of a call from Python: the caller's framework allocates, and results are its objects.
#ifndef CUBIN_LAUNCHER_PYTHON_HOST_H_
#define CUBIN_LAUNCHER_PYTHON_HOST_H_

#include "../executor.h"
#include "hooks.h"

namespace cubin_launcher::python {

// Frame::owned holds a reference to each buffer, to the workspace, and to each result tensor.
class PythonHost final : public Host {
 public:
  // `framework` is null for torch.
  PythonHost(Frame& frame, PyObject* framework);
  ~PythonHost();

  Ref Execute(const Plan& plan);
  Ref ExecuteInto(const Plan& plan);

  int64_t Ask(Fact fact) override;
  uint64_t Allocate(int index, const Layout& layout) override;
  void Release(int index) override;
  void Launching() override;

 private:
  void HoldGil();
  void BumpVersion(const Argument& argument);
  Ref MakeResult(const Plan& plan, const ResultNode*& next);
  Ref MakeTensor(const Plan& plan, size_t index);
  Ref MakeView(const Plan& plan, const ResultTensor& result, PyObject* base);

  Frame& frame_;
  PyObject* framework_;
  PyThreadState* released_ = nullptr;
};

}  // namespace cubin_launcher::python

#endif  // CUBIN_LAUNCHER_PYTHON_HOST_H_

// FrameworkHost runs a wheel's call. The buffers are arrays that torch or CuPy makes in Python.
#ifndef CUBIN_LAUNCHER_WHEEL_HOST_H_
#define CUBIN_LAUNCHER_WHEEL_HOST_H_

#include "../executor.h"
#include "../python/gil.h"
#include "../tensors.h"
#include "arguments.h"

namespace cubin_launcher::wheel {

// Frame::owned holds a reference to each buffer, to the workspace, and to each result tensor.
class FrameworkHost final : public Host {
 public:
  // `framework` is of a class in compat/standalone/frameworks.py.
  FrameworkHost(Frame& frame, PyObject* framework, const Reader& reader);
  ~FrameworkHost();

  Ref Execute(const Plan& plan);
  Ref ExecuteInto(const Plan& plan);

  int64_t Ask(Fact fact) override;
  uint64_t Allocate(int index, const Layout& layout) override;
  void Release(int index) override;
  void Launching() override { gil_.Release(); }

 private:
  Ref DType(int64_t packed) const;
  Ref NewTorchTensor(const Layout& layout);
  bool IsCapturedTemporary(size_t index) const;
  Ref MakeTensor(size_t index);
  Ref MakeView(const ResultTensor& result, PyObject* base, DLDataType dtype_of_base);
  void BumpVersions(const Plan& plan);

  Frame& frame_;
  PyObject* framework_;
  const Reader& reader_;
  const Plan* plan_ = nullptr;
  Ref quick_empty_;
  std::vector<std::pair<int, ffi::Tensor>> in_graph_;  // Temporaries from the driver, by index.
  LentGil gil_;
};

}  // namespace cubin_launcher::wheel

#endif  // CUBIN_LAUNCHER_WHEEL_HOST_H_

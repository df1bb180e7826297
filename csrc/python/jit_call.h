// A jit function's call from Python, for which each plan has a checklist that must pass first.
#ifndef CUBIN_LAUNCHER_PYTHON_JIT_CALL_H_
#define CUBIN_LAUNCHER_PYTHON_JIT_CALL_H_

#include <optional>

#include "arguments.h"
#include "checklist.h"

namespace cubin_launcher::python {

// Takes the fields that encode a plan in an answer to a miss: index, revision, JSON, and CUBINs.
void InstallPlan(std::span<PyObject* const> fields, PlanTable& plans);

// Returns the value of each fact that only the caller's framework knows.
Ref DescribeFacts(Host& host);

class JitCaller {
 public:
  // `checklists` is a list to which `on_miss` adds. `spelling` is that of the wrapper as it is now.
  JitCaller(std::string name, const Spelling& spelling, PyObject* wrapper, PyObject* checklists,
            PyObject* on_miss, bool uses_graphs);

  // Returns null, having done nothing, if all of the call's tensors are JAX arrays.
  Ref Call(PyObject* const* arguments, size_t positional, PyObject* keywords);

  const Spelling& spelling() const;
  int Traverse(visitproc visit, void* arg) const;

 private:
  Ref Run(Checklist& checklist, Findings& found, ArgumentReader& reader, Frame& frame,
          std::span<PyObject* const> placing = {});
  uint32_t& Remembered(Frame& frame) const;
  Ref Miss(Frame& frame, PyObject* const* arguments, size_t positional, PyObject* keywords);

  std::string name_;
  Spelling spelling_;
  Spelling bare_spelling_;  // It binds no keyword and no default.
  Ref wrapper_, checklists_, on_miss_;
  Ref code_, defaults_;  // Those of the function that `spelling_` was made from, if there is one.
  PyFunctionObject* function_ = nullptr;
  bool uses_graphs_;
  uint64_t list_id_ = NewListId();
  uint32_t latest_ = 0;  // The checklist that served the last call. The GIL guards it.
};

}  // namespace cubin_launcher::python

#endif  // CUBIN_LAUNCHER_PYTHON_JIT_CALL_H_

// A jit function's call from Python, for which each plan has a checklist that must pass first. A
// plan may be only a stage, which a real call and further stages follow.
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

// The arguments of a vectorcall.
struct Given {
  PyObject* const* arguments;
  size_t positional;
  PyObject* keywords;
};

// The calls of one function. The GIL guards these.
struct Counts {
  uint64_t calls = 0;
  uint64_t plain_calls = 0;  // Those that ran the wrapper itself, without asking Python.
  uint64_t real_calls = 0;
};

class JitCaller {
 public:
  // `checklists` is a list to which `on_miss` adds. `spelling` is that of the wrapper as it is now.
  JitCaller(std::string name, const Spelling& spelling, PyObject* wrapper, PyObject* checklists,
            PyObject* on_miss, bool uses_graphs, bool is_strict);

  // Returns null, having done nothing, if all of the call's tensors are JAX arrays. An error that
  // leaves `has_begun` false is about the arguments, and came before anything had happened.
  Ref Call(const Given& given, bool& has_begun);

  // Takes over such an error. Calls the wrapper itself if CallPlainAfterErrors has said so.
  PyObject* Recover(const Given& given);
  void CallPlainAfterErrors(PyObject* on_error) { on_error_ = Ref::Borrow(on_error); }

  // Runs one stage for a trace, and makes no real call. `given` is null for any but the first.
  // Returns a pair: the stage's result, and the values that it hands on.
  Ref RunForTrace(PyObject* answer, PyObject* anchor, const Given* given);

  // From now on, a call that no plan serves runs the wrapper itself.
  void StayPlain() { stays_plain_ = true; }

  const Counts& counts() const { return counts_; }
  const Spelling& spelling() const;
  int Traverse(visitproc visit, void* arg) const;

 private:
  Ref Run(Checklist& checklist, Findings& found, ArgumentReader& reader, Frame& frame,
          Passage& passage, PyObject* anchor);
  Ref RunAnswer(PyObject* answer, ArgumentReader& reader, Frame& frame, Passage& passage,
                PyObject* anchor);
  Ref GoOn(Ref result, Passage& passage, const Given& given);
  Ref RunNextStage(Frame& frame, Passage& passage, PyObject* tried);
  uint32_t& Remembered(Frame& frame) const;
  Ref Miss(Frame& frame, const Given& given, Passage& passage, PyObject* tried);

  std::string name_;
  Spelling spelling_;
  Spelling bare_spelling_;  // It binds no keyword and no default.
  Ref wrapper_, checklists_, on_miss_, on_error_;
  Ref code_, defaults_;  // Those of the function that `spelling_` was made from, if there is one.
  PyFunctionObject* function_ = nullptr;
  bool uses_graphs_;
  bool stays_plain_ = false;
  Counts counts_;
  uint64_t list_id_ = NewListId();
  uint32_t latest_ = 0;  // The checklist that served the last call. The GIL guards it.
};

}  // namespace cubin_launcher::python

#endif  // CUBIN_LAUNCHER_PYTHON_JIT_CALL_H_

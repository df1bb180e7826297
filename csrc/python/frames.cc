#include "frames.h"

#include <frameobject.h>

#include <cstring>

#if PY_VERSION_HEX >= 0x030B0000
#define Py_BUILD_CORE
#include <internal/pycore_frame.h>
#if PY_VERSION_HEX >= 0x030E0000
#include <internal/pycore_interpframe_structs.h>
#endif
#undef Py_BUILD_CORE
#endif

namespace cubin_launcher::python {
namespace {

// From Python 3.14 on, an item's lowest bit says that it owns no reference, and two set bits that
// it is a plain integer.
constexpr uintptr_t kNotOwned = 1, kInteger = 3;

void* AddressOfItem(PyObject* object, int index) {
  if (!PyFrame_Check(object)) Throw("TypeError", "expected a frame");
  auto* frame = reinterpret_cast<PyFrameObject*>(object);
  const Ref owned(reinterpret_cast<PyObject*>(PyFrame_GetCode(frame)));
  const auto* code = reinterpret_cast<PyCodeObject*>(owned.get());
#if PY_VERSION_HEX >= 0x030B0000
  auto* items = frame->f_frame->localsplus;
  const int variables = code->co_nlocalsplus;
#else
  auto* items = frame->f_localsplus;
  const int variables = static_cast<int>(frame->f_valuestack - items);
#endif
  static_assert(sizeof(*items) == sizeof(uintptr_t));
  if (index < 0 || index >= variables + code->co_stacksize) {
    Throw("IndexError", "the frame has no item ", index);
  }
  return items + index;
}

}  // namespace

PyObject* FrameItem(PyObject* frame, int index) {
  uintptr_t bits;
  std::memcpy(&bits, AddressOfItem(frame, index), sizeof(bits));
  return (bits & kInteger) == kInteger ? nullptr : reinterpret_cast<PyObject*>(bits & ~kNotOwned);
}

void SetFrameItem(PyObject* frame, int index, PyObject* value) {
  void* address = AddressOfItem(frame, index);
  uintptr_t old, bits = reinterpret_cast<uintptr_t>(Py_NewRef(value));
#if PY_VERSION_HEX >= 0x030E0000
  if (PyUnstable_IsImmortal(value)) bits |= kNotOwned;
#endif
  std::memcpy(&old, address, sizeof(old));
  std::memcpy(address, &bits, sizeof(bits));
  if (!(old & kNotOwned)) Py_XDECREF(reinterpret_cast<PyObject*>(old));
}

#if PY_VERSION_HEX < 0x030C0000
namespace {

struct FrameEvents {
  PyObject *on_start, *on_instruction, *skipped_folder;  // The caller keeps these alive.
  Py_tracefunc other_tool;
};

thread_local FrameEvents frame_events;

int OnFrameEvent(PyObject* tool, PyFrameObject* frame, int event, PyObject* argument);

// The other tool's object stays in place, so sys.gettrace() still returns it.
void ComeBeforeOtherTool() {
  PyThreadState* thread = PyThreadState_Get();
  if (thread->c_tracefunc == OnFrameEvent) return;
  frame_events.other_tool = thread->c_tracefunc;
  const Ref tool = Ref::Borrow(thread->c_traceobj ? thread->c_traceobj : Py_None);
  PyEval_SetTrace(OnFrameEvent, thread->c_traceobj ? tool.get() : nullptr);
}

int OnFrameEvent(PyObject* tool, PyFrameObject* frame, int event, PyObject* argument) {
  if (event != PyTrace_OPCODE && frame_events.other_tool != nullptr) {
    const int status = frame_events.other_tool(tool, frame, event, argument);
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    ComeBeforeOtherTool();  // A tool is removed when it raises, and a debugger when it continues.
    PyErr_Restore(type, value, traceback);
    if (status != 0) return status;
  }
  if (event == PyTrace_CALL) {
    PyCodeObject* code = PyFrame_GetCode(frame);
    const bool is_skipped =
        PyUnicode_Tailmatch(code->co_filename, frame_events.skipped_folder, 0, PY_SSIZE_T_MAX, -1);
    Py_DECREF(code);
    if (is_skipped) return 0;
  } else if (event != PyTrace_OPCODE) {
    return 0;
  }
  PyObject* result = PyObject_CallOneArg(
      event == PyTrace_CALL ? frame_events.on_start : frame_events.on_instruction,
      reinterpret_cast<PyObject*>(frame));
  Py_XDECREF(result);
  return result == nullptr ? -1 : 0;
}

}  // namespace

void StartFrameEvents(PyObject* on_start, PyObject* on_instruction, PyObject* skipped_folder) {
  frame_events = {on_start, on_instruction, skipped_folder, frame_events.other_tool};
  ComeBeforeOtherTool();
}

bool StopFrameEvents() {
  PyThreadState* thread = PyThreadState_Get();
  if (thread->c_tracefunc != OnFrameEvent) return false;
  const Ref tool = Ref::Borrow(thread->c_traceobj ? thread->c_traceobj : Py_None);
  PyEval_SetTrace(frame_events.other_tool, thread->c_traceobj ? tool.get() : nullptr);
  return true;
}
#else
void StartFrameEvents(PyObject*, PyObject*, PyObject*) {
  Throw("RuntimeError", "this Python has sys.monitoring");
}

bool StopFrameEvents() { return false; }
#endif

}  // namespace cubin_launcher::python

// Lets the tracer see each instruction of a wrapper, and look at or replace its operands. Python
// has no public way to reach a frame's stack, so frames.cc alone includes the interpreter's own
// headers.
#ifndef CUBIN_LAUNCHER_PYTHON_FRAMES_H_
#define CUBIN_LAUNCHER_PYTHON_FRAMES_H_

#include "callbacks.h"

namespace cubin_launcher::python {

// A running frame's items are its variables, followed by its stack. The caller must know from the
// bytecode that item `index` is in use. An empty item is null.
PyObject* FrameItem(PyObject* frame, int index);
void SetFrameItem(PyObject* frame, int index, PyObject* value);

// Stands in for sys.monitoring before Python 3.12, on this thread. Calls `on_start(frame)` for each
// frame whose file is not in `skipped_folder`, and `on_instruction(frame)` before each instruction
// of a frame that has f_trace_opcodes. A debugger or a coverage tool goes on getting its own
// events. Calling it again repairs what sys.settrace has undone.
void StartFrameEvents(PyObject* on_start, PyObject* on_instruction, PyObject* skipped_folder);

// Returns false if something has taken the events away since they were started.
bool StopFrameEvents();

}  // namespace cubin_launcher::python

#endif  // CUBIN_LAUNCHER_PYTHON_FRAMES_H_

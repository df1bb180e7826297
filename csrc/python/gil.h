// LentGil lets go of the GIL while a call launches, and takes it back whenever Python is needed.
#ifndef CUBIN_LAUNCHER_PYTHON_GIL_H_
#define CUBIN_LAUNCHER_PYTHON_GIL_H_

#include <unistd.h>

#include "object.h"

namespace cubin_launcher::python {

class LentGil {
 public:
  // A launch blocks while the stream's queue is full, and what would drain it may need the GIL.
  void Release() {
    if (released_ == nullptr) released_ = PyEval_SaveThread();
  }

  void Hold() {
    if (released_ == nullptr) return;
    try {
      PyEval_RestoreThread(std::exchange(released_, nullptr));
    } catch (...) {
      // At exit Python ends daemon threads here, by an unwinding that destructors cannot survive.
      while (true) pause();
    }
  }

 private:
  PyThreadState* released_ = nullptr;
};

}  // namespace cubin_launcher::python

#endif  // CUBIN_LAUNCHER_PYTHON_GIL_H_

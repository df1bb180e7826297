// A Passage is one call's way through the stages of a jit function: the values that its stages hand
// on, and the inputs that each had. If a later stage misses, that is the record of what has run.
#ifndef CUBIN_LAUNCHER_PYTHON_PASSAGE_H_
#define CUBIN_LAUNCHER_PYTHON_PASSAGE_H_

#include <vector>

#include "../call.h"
#include "callbacks.h"

namespace cubin_launcher::python {

// What follows from running one plan of a stage. It mirrors Sequel in callables/stage_tree.py.
struct Sequel {
  explicit Sequel(PyObject* tuple)
      : released(ItemsOf(tuple)[0]),
        keywords(ItemsOf(tuple)[1]),
        checklists(ItemsOf(tuple)[2]),
        stage(ItemsOf(tuple)[3]),
        is_idle(ItemsOf(tuple)[4] == Py_True),
        spent(ItemsOf(tuple)[5]) {}

  PyObject* released;    // The registers whose values eager has freed by the end of the stage.
  PyObject* keywords;    // The names of the real call's last arguments.
  PyObject* checklists;  // A list with those of the next stage, or None after the last.
  PyObject* stage;       // Python's own record of the stage.
  bool is_idle;          // The plan has no input, guard or step, and so need not be run.
  // For each input that eager frees before a later step allocates: its last step and its finding.
  PyObject* spent;
};

class Passage {
 public:
  explicit Passage(bool& has_begun) : has_begun(has_begun) {}
  Passage(const Passage&) = delete;
  ~Passage() {
    if (record_ != nullptr) GiveBackRecord();
  }

  // Returns a register's value, or null if it has been released.
  PyObject* At(size_t index) const {
    const bool exists = record_ != nullptr && index < record_->values.size();
    return exists ? record_->values[index].get() : nullptr;
  }
  void Append(Ref value) { record_->values.push_back(std::move(value)); }
  void Release(PyObject* registers);

  // Notes that a stage has run. `sequel` lives as long as the jit function.
  void Took(PyObject* sequel, std::span<const Argument> inputs);
  Sequel last() const { return Sequel(record_->taken.back().sequel); }

  // Returns a number from the inputs of an earlier stage: a size, a stride, or for the part -1 the
  // input itself. The parts of a tensor are its sizes and then its strides.
  Ref Number(size_t stage, size_t input, int64_t part) const;

  // Takes the tuple of a function and its arguments. Appends the result and the exception, of which
  // one is None.
  void MakeRealCall(Ref call);

  // Gives up the registers. Returns a list of them, and one of each stage with its inputs.
  Ref Describe();
  void TakeBack(PyObject* registers);

  // One of the call's tensors. A stage that has none of its own takes its device and stream.
  Ref anchor;
  bool& has_begun;            // It is set before anything of the call's happens.
  bool is_for_trace = false;  // Python then has the registers, and releases them itself.

 private:
  struct Taken {
    PyObject* sequel;
    size_t first_input;
  };
  struct Input {
    Argument argument;
    size_t first_extent;
  };

  // Allocating these would cost a short call more than its stages, so calls hand them on.
  struct Record {
    std::vector<Ref> values;
    std::vector<Taken> taken;
    std::vector<Input> inputs;
    std::vector<int64_t> extents;
    Record* next_idle = nullptr;
  };

  void TakeRecord();
  void GiveBackRecord();

  static inline Record* idle_records_ = nullptr;  // The GIL guards them.
  Record* record_ = nullptr;
};

}  // namespace cubin_launcher::python

#endif  // CUBIN_LAUNCHER_PYTHON_PASSAGE_H_

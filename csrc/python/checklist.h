// A Checklist repeats what one trace did with the Python state outside its arguments: it reads that
// state, checks it, finds the inputs in it, and stores into it. outside/checklist.py writes one.
#ifndef CUBIN_LAUNCHER_PYTHON_CHECKLIST_H_
#define CUBIN_LAUNCHER_PYTHON_CHECKLIST_H_

#include <algorithm>
#include <memory>
#include <vector>

#include "../function.h"
#include "callbacks.h"
#include "passage.h"
#include "witnesses.h"

namespace cubin_launcher::python {

// What one call's accesses have found so far, of the values that later ones need. It owns them.
class Findings {
 public:
  explicit Findings(size_t size, const Passage* passage = nullptr)
      : passage(passage),
        many_(size > std::size(few_) ? new PyObject*[size] : nullptr),
        values_(many_ ? many_.get() : few_, size) {
    std::ranges::fill(values_, nullptr);
  }
  Findings(const Findings&) = delete;
  ~Findings() {
    for (PyObject* value : values_) Py_XDECREF(value);
  }

  void Put(size_t slot, PyObject* owned) { Py_XSETREF(values_[slot], owned); }
  PyObject* operator[](size_t slot) const { return values_[slot]; }

  const Passage* passage;  // What the earlier stages have left, if there are any.
  size_t next_access = 0;
  Ref unexpected;  // The value of the access that failed its test, which is then `next_access`.

 private:
  PyObject* few_[256];
  std::unique_ptr<PyObject*[]> many_;
  std::span<PyObject*> values_;
};

class Checklist {
 public:
  // Takes the arguments of the Python type's constructor.
  explicit Checklist(PyObject* fields);

  // The gate is a plan of guards alone. It says for which arguments the checks are worth making,
  // since one of them may fill a cache.
  void SetGate(std::string_view plan);
  bool Admits(Frame& frame) const;

  // Makes the checks, which change nothing. The wrapper is the same in every call.
  bool Check(PyObject* wrapper, std::span<const Argument> arguments, Findings& found);

  // The same, but it takes no shortcut, and so finds every value and the first check that fails.
  bool CheckInFull(PyObject* wrapper, std::span<const Argument> arguments, Findings& found);

  // These take the values that the plan has computed for the stores. Early stores come before the
  // launches. Late ones come after them, and end with the wrapper's result. Neither repeats an
  // access that is already in `found`, as the early ones are after a trace.
  // StoreEarly returns false, having done nothing, if the call needs another trace.
  bool StoreEarly(PyObject* computed, Findings& found);
  Ref StoreLate(PyObject* computed, Findings& found);

  size_t size() const { return value_count_; }
  bool is_retired() const { return is_retired_; }
  bool stores() const { return checks_end_ < accesses_.size(); }
  std::span<const int32_t> inputs() const { return inputs_; }
  void Retire() { is_retired_ = true; }

  // For a stage: a list with the Sequel of each plan, and the findings that go into registers.
  PyObject* sequels() const { return sequels_; }
  std::span<const int32_t> handed_on() const { return handed_on_; }

  PlanTable& plans() { return plans_; }
  PyObject* fields() const { return fields_; }

 private:
  // These mirror Read and Test in outside/checklist.py.
  enum class Read : uint8_t {
    kWrapper,
    kArgument,
    kComputed,
    kValue,
    kWeak,
    kItem,
    kMember,
    kLength,
    kTruth,
    kClassAttribute,
    kAttributes,
    kDescriptor,
    kGlobals,
    kCell,
    kContents,
    kTuple,
    kCall,
    kDistinct,
    kCarried,
    kEarlierNumber
  };
  enum class Test : uint8_t { kNone, kIs, kEqual, kIsWeakly, kType, kCode };

  // One of the findings, or a constant that `fields_` keeps alive.
  struct Operand {
    int32_t value = -1;
    PyObject* constant = nullptr;

    PyObject* In(const Findings& found) const { return value < 0 ? constant : found[value]; }
  };

  struct Access {
    Read read;
    Test test;
    int32_t slot;  // Where the value is put among the findings, or -1.
    Operand first, second, expected;
    uint32_t operands_begin, operands_end;
    PyObject* keywords;
    // A class attribute is looked up again only when the class's version tag has changed.
    unsigned class_version = 0;
    PyObject* class_attribute = nullptr;
    size_t root = 0;  // The index of an argument or a register.
    Ref key;  // The dict's own object for a key that is text, which is likely at `position`.
    Py_ssize_t position = 0;
    int searches_left = 8;
    bool is_restless = false;  // It has passed with another object than its witnesses had seen.
  };

  // Most checks find the same objects in every call. Witnesses stand in for those.
  struct Shortcut {
    // Where the witnesses start from: a check that reads an argument or a register, and its object.
    std::vector<std::pair<uint32_t, PyObject*>> roots;
    Witnesses witnesses;
    std::vector<Ref> plain_values;  // A new number could otherwise take an old one's address.
    std::vector<std::pair<int32_t, PyObject*>> findings;  // Those that other accesses need.
    std::vector<uint32_t> remaining;                      // The checks that have no witnesses.
  };

  std::shared_ptr<const Shortcut> MakeShortcut(PyObject* wrapper,
                                               std::span<const Argument> arguments,
                                               const Passage* passage);
  std::optional<uint32_t> FirstChanged(const Shortcut& shortcut,
                                       std::span<const Argument> arguments,
                                       const Passage* passage) const;
  PyObject* RootOf(const Access& access, std::span<const Argument> arguments,
                   const Passage* passage) const;
  bool AddWitnesses(const Access& access, const Findings& found, PyObject* value,
                    Witnesses& witnesses) const;
  bool Perform(size_t end, PyObject* given, std::span<const Argument> arguments, Findings& found);
  Ref PerformOne(size_t index, PyObject* given, std::span<const Argument> arguments,
                 Findings& found);
  bool PerformAndKeep(size_t index, PyObject* given, std::span<const Argument> arguments,
                      Findings& found);
  PyObject* ValueOf(size_t index, PyObject* given, std::span<const Argument> arguments,
                    const Findings& found);
  PyObject* ValueOfMany(const Access& access, const Findings& found);
  static PyObject* LookUpItem(Access& access, PyObject* container, PyObject* key);
  bool Store(size_t end, PyObject* computed, Findings& found);

  Ref fields_;
  PyObject *absent_, *refuse_, *sequels_;
  std::vector<Access> accesses_;
  std::shared_ptr<const Shortcut> shortcut_;
  std::vector<Operand> operands_;
  std::vector<int32_t> inputs_;  // The values that follow the call's own arguments.
  std::vector<int32_t> handed_on_;
  size_t checks_end_, early_end_, value_count_ = 0;
  bool is_retired_ = false;
  PlanTable plans_;
  std::shared_ptr<const Plan> gate_;
};

// Returns whether the checks held, how many did, and the findings or else the value that failed.
Ref DescribeCheck(const Checklist& checklist, bool holds, const Findings& found);

Ref MakeChecklistType();

// Takes an instance of that type.
Checklist& ChecklistOf(PyObject* object);

}  // namespace cubin_launcher::python

#endif  // CUBIN_LAUNCHER_PYTHON_CHECKLIST_H_

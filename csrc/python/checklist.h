// A Checklist repeats what one trace did with the Python state outside its arguments: it reads that
// state, checks it, finds the inputs in it, and stores into it. outside/checklist.py writes one.
#ifndef CUBIN_LAUNCHER_PYTHON_CHECKLIST_H_
#define CUBIN_LAUNCHER_PYTHON_CHECKLIST_H_

#include <memory>
#include <vector>

#include "../function.h"
#include "callbacks.h"

namespace cubin_launcher::python {

// The value of each access that one call has made so far. It owns a reference to each.
class Findings {
 public:
  explicit Findings(size_t capacity)
      : many_(capacity > std::size(few_) ? new PyObject*[capacity] : nullptr),
        values_(many_ ? many_.get() : few_) {}
  Findings(const Findings&) = delete;
  ~Findings() {
    while (size_ > 0) Py_DECREF(values_[--size_]);
  }

  void Add(PyObject* owned) { values_[size_++] = owned; }
  PyObject* operator[](size_t index) const { return values_[index]; }
  size_t size() const { return size_; }

 private:
  PyObject* few_[256];
  std::unique_ptr<PyObject*[]> many_;
  PyObject** values_;
  size_t size_ = 0;
};

class Checklist {
 public:
  // Takes the arguments of the Python type's constructor.
  explicit Checklist(PyObject* fields);

  // The gate is a plan of guards alone. It says for which arguments the checks are worth making,
  // since one of them may fill a cache.
  void SetGate(std::string_view plan);
  bool Admits(Frame& frame) const;

  // Makes the checks, which change nothing. If one fails, its value is the last that was found.
  bool Check(PyObject* wrapper, std::span<const Argument> arguments, Findings& found);

  // These take the values that the plan has computed for the stores. Early stores come before the
  // launches. Late ones come after them, and end with the wrapper's result. Neither repeats an
  // access that is already in `found`, as the early ones are after a trace.
  void StoreEarly(PyObject* computed, Findings& found);
  Ref StoreLate(PyObject* computed, Findings& found);

  size_t size() const { return accesses_.size(); }
  bool stores() const { return checks_end_ < accesses_.size(); }
  std::span<const int32_t> inputs() const { return inputs_; }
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
    kDistinct
  };
  enum class Test : uint8_t { kNone, kIs, kEqual, kIsWeakly, kType, kCode };

  // An earlier access's value, or a constant that `fields_` keeps alive.
  struct Operand {
    int32_t access = -1;
    PyObject* constant = nullptr;

    PyObject* In(const Findings& found) const { return access < 0 ? constant : found[access]; }
  };

  struct Access {
    Read read;
    Test test;
    // A class attribute is looked up again only when the class's version tag has changed.
    unsigned class_version = 0;
    PyObject* class_attribute = nullptr;
    Operand first, second, expected;
    uint32_t operands_begin, operands_end;
    PyObject* keywords;
  };

  bool Perform(size_t end, PyObject* given, std::span<const Argument> arguments, Findings& found);
  PyObject* ValueOf(Access& access, PyObject* given, std::span<const Argument> arguments,
                    const Findings& found);
  PyObject* ValueOfMany(const Access& access, const Findings& found);
  void Store(size_t end, PyObject* computed, Findings& found);

  Ref fields_;
  PyObject *absent_, *refuse_;
  std::vector<Access> accesses_;
  std::vector<Operand> operands_;
  std::vector<int32_t> inputs_;  // The accesses whose values follow the call's own arguments.
  size_t checks_end_, early_end_;
  PlanTable plans_;
  std::shared_ptr<const Plan> gate_;
};

Ref MakeChecklistType();

// Takes an instance of that type.
Checklist& ChecklistOf(PyObject* object);

}  // namespace cubin_launcher::python

#endif  // CUBIN_LAUNCHER_PYTHON_CHECKLIST_H_

#include "checklist.h"

#include <algorithm>
#include <bit>

#include "fields.h"

namespace cubin_launcher::python {
namespace {

// Unlike ==, this tells 1 from True and from 1.0, and 0.0 from -0.0.
[[gnu::noinline]] bool AreEqual(PyObject* a, PyObject* b) {
  if (a == b) return true;
  if (Py_TYPE(a) != Py_TYPE(b)) return false;
  if (PyFloat_Check(a)) {
    return std::bit_cast<uint64_t>(PyFloat_AS_DOUBLE(a)) ==
           std::bit_cast<uint64_t>(PyFloat_AS_DOUBLE(b));
  }
  if (PyTuple_Check(a)) return std::ranges::equal(ItemsOf(a), ItemsOf(b), AreEqual);
  const int answer = PyObject_RichCompareBool(a, b, Py_EQ);
  if (answer < 0) throw PythonError();
  if (answer == 0 || PyLong_Check(a) || PyUnicode_Check(a) || PyBytes_Check(a)) return answer;
  // Decimal("1.0") and Decimal("1.00") are equal, as are a NumPy number's two zeros.
  if (!PyNumber_Check(a) && !PyFrozenSet_Check(a)) return true;
  return PyUnicode_Compare(Ref(PyObject_Repr(a)), Ref(PyObject_Repr(b))) == 0;
}

bool AreDistinct(std::span<PyObject*> objects) {
  constexpr size_t kQuickerInPairs = 8;
  if (objects.size() <= kQuickerInPairs) {
    for (size_t i = 1; i < objects.size(); ++i) {
      if (std::ranges::count(objects.first(i), objects[i]) != 0) return false;
    }
    return true;
  }
  static auto& table = *new std::vector<PyObject*>;  // The GIL guards it.
  table.assign(std::bit_ceil(2 * objects.size()), nullptr);
  for (PyObject* object : objects) {
    size_t place = reinterpret_cast<uintptr_t>(object) * 0x9E3779B97F4A7C15 >> 32;
    while (PyObject* other = table[place &= table.size() - 1]) {
      if (other == object) return false;
      ++place;
    }
    table[place] = object;
  }
  return true;
}

// These ask the built-in container itself, whatever methods a subclass has.
PyObject* ItemOf(PyObject* container, PyObject* key) {
  if (PyDict_Check(container)) return PyDict_GetItemWithError(container, key);
  if (!PyLong_CheckExact(key) || !(PyList_Check(container) || PyTuple_Check(container))) {
    return nullptr;
  }
  Py_ssize_t index = PyLong_AsSsize_t(key);
  if (index == -1 && PyErr_Occurred()) return nullptr;
  if (index < 0) index += Py_SIZE(container);
  return index >= 0 && index < Py_SIZE(container) ? PySequence_Fast_ITEMS(container)[index]
                                                  : nullptr;
}

struct ChecklistObject {
  PyObject ob_base;
  Checklist* checklist;
};

PyObject* NewChecklist(PyTypeObject* type, PyObject* fields, PyObject*) {
  return Guarded([&] {
    auto checklist = std::make_unique<Checklist>(fields);
    Ref object(type->tp_alloc(type, 0));
    reinterpret_cast<ChecklistObject*>(object.get())->checklist = checklist.release();
    return object;
  });
}

// Py_VISIT fixes the names `visit` and `arg`.
int TraverseChecklist(PyObject* object, visitproc visit, void* arg) {
  Py_VISIT(Py_TYPE(object));
  Py_VISIT(ChecklistOf(object).fields());
  return 0;
}

void DeleteChecklist(PyObject* object) {
  PyTypeObject* type = Py_TYPE(object);
  PyObject_GC_UnTrack(object);
  delete &ChecklistOf(object);
  type->tp_free(object);
  Py_DECREF(type);
}

PyObject* CheckForPython(PyObject* object, PyObject* given) {
  PyObject *wrapper, *owners;
  if (!PyArg_ParseTuple(given, "OO!", &wrapper, &PyTuple_Type, &owners)) return nullptr;
  return Guarded([&] {
    std::vector<Argument> arguments;
    for (PyObject* owner : ItemsOf(owners)) arguments.emplace_back().owner = owner;
    Checklist& checklist = ChecklistOf(object);
    Findings found(checklist.size());
    return DescribeCheck(checklist, checklist.CheckInFull(wrapper, arguments, found), found);
  });
}

PyObject* SetGateForPython(PyObject* object, PyObject* plan) {
  return Guarded([&] { return ChecklistOf(object).SetGate(AsText(plan)), Ref::Borrow(Py_None); });
}

}  // namespace

Checklist::Checklist(PyObject* fields) : fields_(Ref::Borrow(fields)) {
  PyObject *accesses, *inputs, *handed_on;
  Py_ssize_t checks_end, early_end;
  if (!PyArg_ParseTuple(fields, "O!O!nnOOO!O", &PyTuple_Type, &accesses, &PyTuple_Type, &inputs,
                        &checks_end, &early_end, &absent_, &refuse_, &PyTuple_Type, &handed_on,
                        &sequels_)) {
    throw PythonError();
  }
  if (sequels_ == Py_None) sequels_ = nullptr;
  for (PyObject* slot : ItemsOf(handed_on)) handed_on_.push_back(static_cast<int32_t>(AsInt(slot)));
  checks_end_ = checks_end, early_end_ = early_end;
  auto operand = [](PyObject* pair) {
    return Operand{static_cast<int32_t>(AsInt(ItemsOf(pair)[0])), ItemsOf(pair)[1]};
  };
  for (PyObject* described : ItemsOf(accesses)) {
    const auto parts = ItemsOf(described);
    Access& access = accesses_.emplace_back();
    access.read = static_cast<Read>(AsInt(parts[0]));
    access.operands_begin = static_cast<uint32_t>(operands_.size());
    const auto operands = ItemsOf(parts[1]);
    for (PyObject* pair : operands) operands_.push_back(operand(pair));
    access.operands_end = static_cast<uint32_t>(operands_.size());
    if (operands.size() > 0) access.first = operand(operands[0]);
    if (operands.size() > 1) access.second = operand(operands[1]);
    if (access.read == Read::kArgument || access.read == Read::kCarried)
      access.root = AsInt(access.first.constant);
    access.keywords = PyTuple_GET_SIZE(parts[2]) > 0 ? parts[2] : nullptr;
    access.test = static_cast<Test>(AsInt(parts[3]));
    access.expected = operand(parts[4]);
    access.slot = parts[5] == Py_True ? static_cast<int32_t>(value_count_++) : -1;
  }
  for (PyObject* index : ItemsOf(inputs)) inputs_.push_back(static_cast<int32_t>(AsInt(index)));
}

PyObject* Checklist::RootOf(const Access& access, std::span<const Argument> arguments,
                            const Passage* passage) const {
  if (access.read == Read::kCarried) return passage->At(access.root);
  return access.root < arguments.size() ? static_cast<PyObject*>(arguments[access.root].owner)
                                        : nullptr;
}

// Tries the position at which the key was before, which saves hashing.
PyObject* Checklist::LookUpItem(Access& access, PyObject* container, PyObject* key) {
  const bool is_text_in_dict = access.second.value < 0 && PyDict_Check(container);
  if (is_text_in_dict && access.key != nullptr) {
    if (PyObject* item = ItemAt(container, access.position, access.key)) return item;
  }
  PyObject* item = ItemOf(container, key);
  // The search is slow, so it is given up for dicts whose order keeps changing.
  if (item != nullptr && is_text_in_dict && access.searches_left > 0 && PyUnicode_CheckExact(key)) {
    --access.searches_left;
    const auto [own_key, position] = FindKey(container, key);
    if (own_key != nullptr) access.key = Ref::Borrow(own_key), access.position = position;
  }
  return item;
}

// Returns a new reference. Null means that there is no such value, and an error may then be set.
[[gnu::always_inline]] inline PyObject* Checklist::ValueOf(size_t index, PyObject* given,
                                                           std::span<const Argument> arguments,
                                                           const Findings& found) {
  Access& access = accesses_[index];
  PyObject *first = access.first.In(found), *second = access.second.In(found);
  // This comes first, because a jump through a table is mispredicted after the driver has run.
  if (access.read == Read::kItem) return Py_XNewRef(LookUpItem(access, first, second));
  switch (access.read) {
    case Read::kWrapper:
    case Read::kComputed:
      return Py_NewRef(given);
    case Read::kArgument:
    case Read::kCarried:
      return Py_XNewRef(RootOf(access, arguments, found.passage));
    case Read::kEarlierNumber: {
      const int64_t part = AsInt(operands_[access.operands_begin + 2].constant);
      return found.passage->Number(AsInt(first), AsInt(second), part).release();
    }
    case Read::kValue:
      return Py_NewRef(first);
    case Read::kWeak:
      return Py_XNewRef(Referent(first));
    case Read::kMember: {
      const int answer = PySet_Contains(first, second);
      return answer < 0 ? nullptr : PyBool_FromLong(answer);
    }
    case Read::kLength:
      return PyLong_FromSsize_t(LengthOf(first));
    case Read::kTruth:
      return Py_NewRef(LengthOf(first) != 0 ? Py_True : Py_False);
    case Read::kClassAttribute: {
      PyObject* object = Referent(first);
      if (object == nullptr) return nullptr;
      auto* type = reinterpret_cast<PyTypeObject*>(object);
      if (type->tp_version_tag != access.class_version || access.class_version == 0) {
        access.class_attribute = _PyType_Lookup(type, second);
        access.class_version = type->tp_version_tag;
      }
      return Py_XNewRef(access.class_attribute);
    }
    case Read::kAttributes:
      return PyObject_GenericGetDict(first, nullptr);
    case Read::kDescriptor:
      return Py_TYPE(second)->tp_descr_get(second, first,
                                           reinterpret_cast<PyObject*>(Py_TYPE(first)));
    case Read::kGlobals:
      return AsFunction(first) ? Py_NewRef(AsFunction(first)->func_globals) : nullptr;
    case Read::kCell: {
      PyObject* cells = AsFunction(first) ? AsFunction(first)->func_closure : nullptr;
      return cells ? Py_XNewRef(ItemOf(cells, second)) : nullptr;
    }
    case Read::kContents:
      return PyCell_Check(first) ? Py_XNewRef(PyCell_GET(first)) : nullptr;
    default:
      return ValueOfMany(access, found);
  }
}

[[gnu::noinline]] PyObject* Checklist::ValueOfMany(const Access& access, const Findings& found) {
  const size_t count = access.operands_end - access.operands_begin;
  PyObject* few[16];
  std::vector<PyObject*> many(count > std::size(few) ? count : 0);
  const std::span values(many.empty() ? few : many.data(), count);
  for (size_t i = 0; i < count; ++i) values[i] = operands_[access.operands_begin + i].In(found);
  if (access.read == Read::kDistinct) return PyBool_FromLong(AreDistinct(values));
  if (access.read == Read::kTuple) {
    return MakeTuple(count, [&](size_t i) { return Ref::Borrow(values[i]); }).release();
  }
  const size_t named = access.keywords ? PyTuple_GET_SIZE(access.keywords) : 0;
  return PyObject_Vectorcall(values[0], values.data() + 1, count - 1 - named, access.keywords);
}

// Returns the access's value, or null if it fails its test.
Ref Checklist::PerformOne(size_t index, PyObject* given, std::span<const Argument> arguments,
                          Findings& found) {
  const Access& access = accesses_[index];
  PyObject* value = ValueOf(index, given, arguments, found);
  if (value == nullptr) {
    // A read that raises has found nothing, which the wrapper may well have expected.
    if (PyErr_Occurred()) [[unlikely]] {
      if (index >= early_end_ || !PyErr_ExceptionMatches(PyExc_Exception)) throw PythonError();
      PyErr_Clear();
      if (index >= checks_end_ && access.expected.constant != absent_) {
        found.next_access = index;
        found.unexpected = Ref::Borrow(absent_);
        return {};
      }
    }
    value = Py_NewRef(absent_);
  }
  Ref owned(value);
  PyObject* expected = access.expected.In(found);
  bool passes = true;
  if (access.test == Test::kIs || access.test == Test::kEqual) {
    passes = value == expected || (access.test == Test::kEqual && AreEqual(value, expected));
  } else if (access.test == Test::kIsWeakly) {
    passes = value == Referent(expected);
  } else if (access.test == Test::kType) {
    passes = reinterpret_cast<PyObject*>(Py_TYPE(value)) == Referent(expected);
  } else if (access.test == Test::kCode) {
    passes = AsFunction(value) && AsFunction(value)->func_code == Referent(expected);
  }
  if (passes) return owned;
  found.next_access = index;
  found.unexpected = std::move(owned);
  return {};
}

[[gnu::flatten]] bool Checklist::PerformAndKeep(size_t index, PyObject* given,
                                                std::span<const Argument> arguments,
                                                Findings& found) {
  Ref value = PerformOne(index, given, arguments, found);
  if (value == nullptr) return false;
  if (const int32_t slot = accesses_[index].slot; slot >= 0) found.Put(slot, value.release());
  return true;
}

bool Checklist::Perform(size_t end, PyObject* given, std::span<const Argument> arguments,
                        Findings& found) {
  for (size_t index = found.next_access; index < end; ++index) {
    if (!PerformAndKeep(index, given, arguments, found)) return false;
  }
  found.next_access = std::max(found.next_access, end);
  return true;
}

void Checklist::SetGate(std::string_view plan) {
  gate_ = ReadPlan(plan, [](const std::string&) { return std::string_view(); });
}

bool Checklist::Admits(Frame& frame) const {
  if (gate_ == nullptr) return true;
  auto has_outline = [](const Input& input, const Argument& argument) {
    return input.kind == argument.kind && input.rank == argument.tensor.ndim;
  };
  if (std::ssize(frame.slots) < gate_->slot_count) frame.slots.resize(gate_->slot_count);
  return std::ranges::equal(gate_->inputs, frame.call.arguments, has_outline) &&
         Evaluate(gate_->program, frame.call, frame.slots.data());
}

bool Checklist::CheckInFull(PyObject* wrapper, std::span<const Argument> arguments,
                            Findings& found) {
  return !is_retired_ && Perform(checks_end_, wrapper, arguments, found);
}

// A call of native code has gone otherwise than in the trace, so the checklist is not used again.
// Another plan can take over only if nothing has happened yet.
bool Checklist::Store(size_t end, PyObject* computed, Findings& found) {
  if (Perform(end, computed, {}, found)) return true;
  is_retired_ = true;
  const auto done = std::span(accesses_).subspan(checks_end_, found.next_access - checks_end_);
  const bool is_first = std::ranges::count(done, Read::kCall, &Access::read) == 0;
  if (is_first && !sequels_ && end == early_end_ && found.unexpected == absent_) return false;
  const Ref error = Invoke(refuse_, FromInt(found.next_access), found.unexpected);
  PyErr_SetObject(reinterpret_cast<PyObject*>(Py_TYPE(error.get())), error);
  throw PythonError();
}

bool Checklist::StoreEarly(PyObject* computed, Findings& found) {
  return Store(early_end_, computed, found);
}

Ref Checklist::StoreLate(PyObject* computed, Findings& found) {
  Store(accesses_.size(), computed, found);
  return Ref::Borrow(found[value_count_ - 1]);
}

Ref DescribeCheck(const Checklist& checklist, bool holds, const Findings& found) {
  if (checklist.is_retired()) return Ref(Py_BuildValue("(OiO)", Py_False, -1, Py_None));
  size_t count = 0;
  while (count < checklist.size() && found[count] != nullptr) ++count;
  const Ref values = MakeTuple(count, [&](size_t i) { return Ref::Borrow(found[i]); });
  return Ref(Py_BuildValue("(OnO)", holds ? Py_True : Py_False,
                           static_cast<Py_ssize_t>(found.next_access),
                           holds ? values.get() : found.unexpected.get()));
}

Checklist& ChecklistOf(PyObject* object) {
  return *reinterpret_cast<ChecklistObject*>(object)->checklist;
}

Ref MakeChecklistType() {
  static PyMethodDef methods[] = {
      {"check", CheckForPython, METH_VARARGS,
       "Takes a wrapper and its flat arguments. Returns whether the checks pass, how many do, and "
       "the findings or else the value that failed. The count is -1 if it is retired."},
      {"retire",
       [](PyObject* object, PyObject*) { return ChecklistOf(object).Retire(), Py_NewRef(Py_None); },
       METH_NOARGS, "Makes every later check fail."},
      {"set_gate", SetGateForPython, METH_O, "Takes the JSON of the gate."},
      {}};
  static PyType_Slot slots[] = {{Py_tp_new, reinterpret_cast<void*>(NewChecklist)},
                                {Py_tp_dealloc, reinterpret_cast<void*>(DeleteChecklist)},
                                {Py_tp_traverse, reinterpret_cast<void*>(TraverseChecklist)},
                                {Py_tp_methods, methods},
                                {}};
  static PyType_Spec spec = {"cubin_launcher.Checklist", sizeof(ChecklistObject), 0,
                             Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC, slots};
  return Ref(PyType_FromSpec(&spec));
}

}  // namespace cubin_launcher::python

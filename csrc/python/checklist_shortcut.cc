// The part of a Checklist that lets witnesses stand in for its checks.
#include <set>

#include "checklist.h"
#include "fields.h"

namespace cubin_launcher::python {

bool Checklist::Check(PyObject* wrapper, std::span<const Argument> arguments, Findings& found) {
  if (is_retired_) return false;
  const auto shortcut = shortcut_;  // A check may run Python, and so let another call replace it.
  const auto changed = shortcut ? FirstChanged(*shortcut, arguments, found.passage) : std::nullopt;
  auto is_dying = [](const auto& finding) { return Py_REFCNT(finding.second) == 0; };
  if (shortcut && !changed && std::ranges::none_of(shortcut->findings, is_dying)) [[likely]] {
    for (const auto& [slot, value] : shortcut->findings) found.Put(slot, Py_NewRef(value));
    for (const uint32_t index : shortcut->remaining) {
      if (!PerformAndKeep(index, wrapper, arguments, found)) return false;
    }
    found.next_access = checks_end_;
    return true;
  }
  if (!CheckInFull(wrapper, arguments, found)) return false;
  if (changed) accesses_[*changed].is_restless = true;
  shortcut_ = MakeShortcut(wrapper, arguments, found.passage);
  return true;
}

std::optional<uint32_t> Checklist::FirstChanged(const Shortcut& shortcut,
                                                std::span<const Argument> arguments,
                                                const Passage* passage) const {
  for (const auto& [index, object] : shortcut.roots) {
    if (RootOf(accesses_[index], arguments, passage) != object) return index;
  }
  return shortcut.witnesses.FirstChanged();
}

// Makes each check that can have witnesses once more, so that they see just what it has passed.
std::shared_ptr<const Checklist::Shortcut> Checklist::MakeShortcut(
    PyObject* wrapper, std::span<const Argument> arguments, const Passage* passage) {
  auto made = std::make_shared<Shortcut>();
  Findings found(value_count_, passage);
  std::vector<uint32_t> depths(value_count_);
  std::set<int32_t> needed(inputs_.begin(), inputs_.end());
  needed.insert(handed_on_.begin(), handed_on_.end());
  for (uint32_t index = 0; index < accesses_.size(); ++index) {
    const Access& access = accesses_[index];
    std::vector<int32_t> sources = {access.expected.value};
    for (size_t i = access.operands_begin; i < access.operands_end; ++i) {
      sources.push_back(operands_[i].value);
    }
    std::erase(sources, -1);
    const bool may_rest = index < checks_end_ && !access.is_restless &&
                          access.read != Read::kCall &&
                          std::ranges::all_of(sources, [&](int32_t slot) { return found[slot]; });
    uint32_t depth = 0;
    for (const int32_t slot : sources) depth = std::max(depth, depths[slot] + 2);
    made->witnesses.Start(index, depth);
    Ref value = may_rest ? PerformOne(index, wrapper, arguments, found) : Ref();
    const bool is_root = access.read == Read::kArgument || access.read == Read::kCarried;
    if (value != nullptr && is_root) made->roots.emplace_back(index, value);
    if (value == nullptr || !(is_root || AddWitnesses(access, found, value, made->witnesses))) {
      if (index < checks_end_) made->remaining.push_back(index);
      needed.insert(sources.begin(), sources.end());
      continue;
    }
    // Another object may come to have this one's address, and must then pass the same test.
    made->witnesses.Start(index, depth + 1);
    if (access.test == Test::kEqual || PyLong_CheckExact(value.get())) {
      made->plain_values.push_back(Ref::Borrow(value));
    } else if (access.test != Test::kIs) {
      made->witnesses.AddWord(&value.get()->ob_type);
    }
    if (access.test == Test::kCode) made->witnesses.AddWord(&AsFunction(value)->func_code);
    if (access.test >= Test::kIsWeakly) made->witnesses.AddWord(TargetOf(access.expected.constant));
    if (access.slot >= 0) depths[access.slot] = depth, found.Put(access.slot, value.release());
  }
  for (const int32_t slot : needed) {
    if (found[slot] != nullptr) made->findings.emplace_back(slot, found[slot]);
  }
  made->witnesses.Finish();
  return made;
}

// Adds the places from which the access has just read `value`. Returns false if they are not known.
bool Checklist::AddWitnesses(const Access& access, const Findings& found, PyObject* value,
                             Witnesses& witnesses) const {
  PyObject *first = access.first.In(found), *second = access.second.In(found);
  value = value == absent_ ? nullptr : value;
  auto holds = [&](PyObject* const* place) {
    return place != nullptr && *place == value && (witnesses.AddWord(place), true);
  };
  auto watch_length = [&](PyObject* container) {
    witnesses.AddWord(PyDict_Check(container) ? &reinterpret_cast<PyDictObject*>(container)->ma_used
                      : PyAnySet_Check(container)
                          ? &reinterpret_cast<PySetObject*>(container)->used
                          : &reinterpret_cast<PyVarObject*>(container)->ob_size);
    return true;
  };
  auto holds_item = [&](PyObject* items) {
    if (value == nullptr || !(PyTuple_Check(items) || PyList_Check(items))) return false;
    watch_length(items);
    if (PyList_Check(items)) witnesses.AddWord(&reinterpret_cast<PyListObject*>(items)->ob_item);
    const Py_ssize_t index = AsInt(second);
    return holds(PySequence_Fast_ITEMS(items) + (index < 0 ? index + Py_SIZE(items) : index));
  };
  PyFunctionObject* function = first ? AsFunction(first) : nullptr;
  switch (access.read) {
    case Read::kWrapper:
    case Read::kValue:
    case Read::kDistinct:
      return true;
    case Read::kWeak:
      return holds(TargetOf(first));
    case Read::kItem:
      if (access.second.value >= 0) return false;
      if (!PyDict_Check(first)) return holds_item(first);
      return PyUnicode_CheckExact(second) && witnesses.AddItem(first, second, value);
    case Read::kMember:
      return access.second.value < 0 && LengthOf(first) == 0 && watch_length(first);
    case Read::kLength:
    case Read::kTruth:
      return watch_length(first);
    case Read::kClassAttribute:
      // Python gives a class a new version whenever it or a base changes. 0 stands for no version.
      if (access.class_version == 0 || Referent(first) == nullptr) return false;
      witnesses.AddWord(TargetOf(first));
      witnesses.AddWord(&reinterpret_cast<PyTypeObject*>(Referent(first))->tp_version_tag);
      return true;
    case Read::kAttributes:
      return value != nullptr && holds(_PyObject_GetDictPtr(first));
    case Read::kDescriptor:
      if (function != nullptr && Py_IS_TYPE(second, &PyGetSetDescr_Type)) {
        const std::string_view name = AsText(PyDescr_NAME(second));
        return name == "__defaults__" && holds(&function->func_defaults);
      }
      return value != nullptr && holds(SlotOf(first, second));
    case Read::kGlobals:
      return function != nullptr && holds(&function->func_globals);
    case Read::kCell:
      if (function == nullptr || function->func_closure == nullptr) return false;
      witnesses.AddWord(&function->func_closure);
      return holds_item(function->func_closure);
    case Read::kContents:
      return PyCell_Check(first) && holds(&reinterpret_cast<PyCellObject*>(first)->ob_ref);
    default:
      return false;
  }
}

}  // namespace cubin_launcher::python

#include "witnesses.h"

#include <algorithm>
#include <cstring>
#include <set>

namespace cubin_launcher::python {
namespace {

uintptr_t WordAt(const void* address) {
  uintptr_t word;
  std::memcpy(&word, address, sizeof word);
  return word;
}

}  // namespace

std::pair<PyObject*, Py_ssize_t> FindKey(PyObject* dict, PyObject* key) {
  PyObject *own_key, *value;
  for (Py_ssize_t next = 0; PyDict_Next(dict, &next, &own_key, &value);) {
    if (PyUnicode_CheckExact(own_key) && PyUnicode_Compare(own_key, key) == 0) {
      return {own_key, next - 1};
    }
  }
  return {};
}

void Witnesses::AddWord(const void* address) {
  Add({address, nullptr, WordAt(address), 0, check_});
}

bool Witnesses::AddItem(PyObject* dict, PyObject* key, PyObject* item) {
  const auto [own_key, position] = item ? FindKey(dict, key) : std::pair(key, Py_ssize_t{0});
  if (own_key == nullptr) return false;
  keys_.push_back(Ref::Borrow(own_key));
  Add({dict, own_key, reinterpret_cast<uintptr_t>(item), static_cast<uint32_t>(position), check_});
  return true;
}

void Witnesses::Finish() {
  // Those of one kind stand together, because the driver leaves the branch predictor cold.
  std::ranges::stable_sort(added_, {}, [](const auto& added) {
    const Witness& witness = added.second;
    return std::pair(added.first, witness.key == nullptr ? 0 : witness.found != 0 ? 1 : 2);
  });
  std::set<std::tuple<const void*, PyObject*, uintptr_t>> seen;
  for (const auto& [depth, witness] : std::exchange(added_, {})) {
    if (seen.emplace(witness.place, witness.key, witness.found).second)
      in_order_.push_back(witness);
  }
}

std::optional<uint32_t> Witnesses::FirstChanged() const {
  for (const Witness& witness : in_order_) {
    uintptr_t now;
    if (witness.key == nullptr) {
      now = WordAt(witness.place);
    } else {
      auto* dict = static_cast<PyObject*>(const_cast<void*>(witness.place));
      now = witness.found == 0
                ? static_cast<uintptr_t>(PyDict_Contains(dict, witness.key))
                : reinterpret_cast<uintptr_t>(ItemAt(dict, witness.position, witness.key));
    }
    if (now != witness.found) [[unlikely]] {
      PyErr_Clear();  // Another key's __eq__ may have raised.
      return witness.check;
    }
  }
  return std::nullopt;
}

}  // namespace cubin_launcher::python

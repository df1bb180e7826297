// Witnesses are the places in memory that some checks have read, with what was found there. While
// all hold the same, those checks would go the same way, and need not be made.
#ifndef CUBIN_LAUNCHER_PYTHON_WITNESSES_H_
#define CUBIN_LAUNCHER_PYTHON_WITNESSES_H_

#include <optional>
#include <vector>

#include "object.h"

namespace cubin_launcher::python {

// Returns the dict's item at a position of PyDict_Next if it has this very key, or else null.
inline PyObject* ItemAt(PyObject* dict, Py_ssize_t position, PyObject* key) {
  PyObject *own_key, *value;
  return PyDict_Next(dict, &position, &own_key, &value) && own_key == key ? value : nullptr;
}

// Returns the dict's own object for a key that is text, and its position. Null if it has none.
std::pair<PyObject*, Py_ssize_t> FindKey(PyObject* dict, PyObject* key);

// It keeps no object alive. A place may be read only because the witnesses of a smaller depth have
// shown that its object is still there, so they are compared in order of depth.
class Witnesses {
 public:
  // Those that are added from now on belong to this check.
  void Start(uint32_t check, uint32_t depth) { check_ = check, depth_ = depth; }

  // Watches the eight bytes at `address`.
  void AddWord(const void* address);

  // Watches a dict's item, or its absence. The key is text.
  bool AddItem(PyObject* dict, PyObject* key, PyObject* item);

  void Finish();

  // Returns the check of the first witness that has changed.
  std::optional<uint32_t> FirstChanged() const;

 private:
  struct Witness {
    const void* place;  // An address, or with a key a dict.
    PyObject* key;
    uintptr_t found;
    uint32_t position;
    uint32_t check;
  };

  void Add(const Witness& witness) { added_.emplace_back(depth_, witness); }

  std::vector<Witness> in_order_;
  std::vector<std::pair<uint32_t, Witness>> added_;
  std::vector<Ref> keys_;
  uint32_t check_ = 0, depth_ = 0;
};

}  // namespace cubin_launcher::python

#endif  // CUBIN_LAUNCHER_PYTHON_WITNESSES_H_

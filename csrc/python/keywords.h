// Puts a Python call's arguments in the order of the parameters.
#ifndef CUBIN_LAUNCHER_PYTHON_KEYWORDS_H_
#define CUBIN_LAUNCHER_PYTHON_KEYWORDS_H_

#include "../call.h"
#include "object.h"

namespace cubin_launcher::python {

using Objects = std::span<PyObject* const>;

inline Py_ssize_t FindName(Objects names, PyObject* name) {
  auto found = std::ranges::find(names, name);  // Names are nearly always interned.
  if (found == names.end() && name != Py_None) {
    found = std::ranges::find_if(names, [&](PyObject* other) {
      return other != Py_None && PyUnicode_Compare(other, name) == 0;
    });
  }
  return found == names.end() ? -1 : found - names.begin();
}

// Calls `add` for each argument. Keywords that fit no position follow as a group. `names` may have
// None for a parameter, and `defaults` are those of the last parameters.
template <typename Add>
void AddInOrder(Objects names, Objects defaults, PyObject* const* arguments, size_t positional,
                Objects keywords, Call& call, Add add) {
  for (size_t i = 0; i < positional; ++i) add(arguments[i]);

  size_t unbound = keywords.size();
  size_t bound = positional;
  for (; bound < names.size(); ++bound) {
    if (Py_ssize_t keyword = FindName(keywords, names[bound]); keyword >= 0) {
      add(arguments[positional + keyword]);
      --unbound;
    } else if (names.size() - bound <= defaults.size()) {
      add(defaults[defaults.size() - (names.size() - bound)]);
    } else {
      break;  // Calling the wrapper will raise Python's own error.
    }
  }
  if (unbound == 0) return;

  call.Add(Kind::kGroup, static_cast<int64_t>(2 * unbound)).tag = kKeywords;
  for (size_t i = 0; i < keywords.size(); ++i) {
    const bool was_bound =
        bound > positional &&
        FindName(names.subspan(positional, bound - positional), keywords[i]) >= 0;
    if (was_bound) continue;
    add(keywords[i]);
    add(arguments[positional + i]);
  }
}

}  // namespace cubin_launcher::python

#endif  // CUBIN_LAUNCHER_PYTHON_KEYWORDS_H_

// Builds a call's result as Python objects.
#ifndef CUBIN_LAUNCHER_PYTHON_RESULTS_H_
#define CUBIN_LAUNCHER_PYTHON_RESULTS_H_

#include "../plan.h"
#include "callbacks.h"

namespace cubin_launcher::python {

// Builds the value whose nodes start at `next`, and advances `next` past them. `make` gives the
// framework's object for the node of a tensor or of a dtype.
template <typename Make>
Ref BuildResult(const ResultNode*& next, const Slot* slots, const Make& make) {
  const ResultNode& node = *next++;
  switch (node.kind) {
    case Kind::kNone:
      return Ref::Borrow(Py_None);
    case Kind::kBool:
      return Ref(PyBool_FromLong(node.value));
    case Kind::kInt:
      return FromInt(slots[node.value]);
    case Kind::kUnsigned:
      return Ref(PyLong_FromUnsignedLongLong(slots[node.value]));
    case Kind::kFloat:
      return Ref(PyFloat_FromDouble(std::bit_cast<double>(slots[node.value])));
    case Kind::kText:
      return Ref(PyUnicode_FromStringAndSize(node.data.data(), node.data.size()));
    case Kind::kBytes:
      return Ref(PyBytes_FromStringAndSize(node.data.data(), node.data.size()));
    case Kind::kDType:
    case Kind::kTensor:
      return make(node);
    case Kind::kConstant:
      return Invoke(CUBIN_LAUNCHER_CALLBACK("constant"), FromInt(node.value));
    case Kind::kGroup: {
      Ref items = MakeTuple(node.value, [&](size_t) { return BuildResult(next, slots, make); });
      if (node.tag == kTuple) return items;
      return Invoke(CUBIN_LAUNCHER_CALLBACK("make_group"), FromInt(node.tag), items);
    }
  }
  __builtin_unreachable();
}

}  // namespace cubin_launcher::python

#endif  // CUBIN_LAUNCHER_PYTHON_RESULTS_H_

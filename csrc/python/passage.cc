#include "passage.h"

#include "arguments.h"

namespace cubin_launcher::python {

void Passage::Release(PyObject* registers) {
  if (is_for_trace) return;
  for (PyObject* number : ItemsOf(registers)) {
    if (const size_t index = AsInt(number); index < values_.size()) values_[index] = Ref();
  }
}

void Passage::Took(PyObject* sequel, std::span<const Argument> inputs) {
  if (taken_.empty()) {  // Growing from nothing would cost a short call more than its stages.
    values_.reserve(64), taken_.reserve(16), inputs_.reserve(32), extents_.reserve(128);
  }
  taken_.push_back({sequel, inputs_.size()});
  for (const Argument& input : inputs) {
    inputs_.push_back({input, extents_.size()});
    if (input.kind != Kind::kTensor) continue;
    const DLTensor& tensor = input.tensor;
    extents_.insert(extents_.end(), tensor.shape, tensor.shape + tensor.ndim);
    for (int dim = 0; dim < tensor.ndim; ++dim) extents_.push_back(StrideOf(tensor, dim));
  }
}

Ref Passage::Number(size_t stage, size_t input, int64_t part) const {
  const auto& [argument, first_extent] = inputs_[taken_[stage].first_input + input];
  if (part >= 0) return FromInt(extents_[first_extent + part]);
  if (argument.kind == Kind::kUnsigned) return Ref(PyLong_FromUnsignedLongLong(argument.value));
  if (argument.kind == Kind::kInt) return FromInt(argument.value);
  return Ref(PyFloat_FromDouble(std::bit_cast<double>(argument.value)));
}

void Passage::MakeRealCall(Ref call) {
  const auto items = ItemsOf(call);
  PyObject* keywords = last().keywords;
  const size_t named = PyTuple_GET_SIZE(keywords);
  if (PyObject* result = PyObject_Vectorcall(items[0], items.data() + 1, items.size() - 1 - named,
                                             named > 0 ? keywords : nullptr)) {
    Append(Ref(result));
    return Append(Ref::Borrow(Py_None));
  }
  Append(Ref::Borrow(Py_None));
  Append(TakeError());
}

Ref Passage::Describe() {
  const Ref values = MakeTuple(values_.size(), [&](size_t i) {
    return values_[i] != nullptr ? std::move(values_[i]) : CUBIN_LAUNCHER_CALLBACK("RELEASED");
  });
  const Ref taken = MakeTuple(taken_.size(), [&](size_t stage) {
    const size_t end = stage + 1 < taken_.size() ? taken_[stage + 1].first_input : inputs_.size();
    std::vector<Argument> arguments;
    for (size_t i = taken_[stage].first_input; i < end; ++i) {
      DLTensor& tensor = arguments.emplace_back(inputs_[i].argument).tensor;
      tensor.shape = extents_.data() + inputs_[i].first_extent;
      tensor.strides = tensor.shape + tensor.ndim;
    }
    PyObject* own = Sequel(taken_[stage].sequel).stage;
    return Ref(PyTuple_Pack(2, own, DescribeArguments(arguments).get()));
  });
  return Ref(Py_BuildValue("(NN)", PySequence_List(values), PySequence_List(taken)));
}

void Passage::TakeBack(PyObject* registers) {
  const Ref released = CUBIN_LAUNCHER_CALLBACK("RELEASED");
  for (size_t i = 0; i < values_.size(); ++i) {
    PyObject* value = PyList_GET_ITEM(registers, i);
    if (value != released) values_[i] = Ref::Borrow(value);
  }
  if (PyList_SetSlice(registers, 0, PY_SSIZE_T_MAX, nullptr) != 0) throw PythonError();
}

}  // namespace cubin_launcher::python

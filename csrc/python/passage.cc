#include "passage.h"

#include "arguments.h"

namespace cubin_launcher::python {

void Passage::TakeRecord() {
  record_ = idle_records_ ? std::exchange(idle_records_, idle_records_->next_idle) : new Record;
}

void Passage::GiveBackRecord() {
  record_->values.clear();  // This may run Python, and so comes first.
  record_->taken.clear(), record_->inputs.clear(), record_->extents.clear();
  record_->next_idle = std::exchange(idle_records_, record_);
}

void Passage::Release(PyObject* registers) {
  if (is_for_trace || record_ == nullptr) return;
  for (PyObject* number : ItemsOf(registers)) {
    if (const size_t index = AsInt(number); index < record_->values.size())
      record_->values[index] = Ref();
  }
}

void Passage::Took(PyObject* sequel, std::span<const Argument> inputs) {
  if (record_ == nullptr) TakeRecord();
  record_->taken.push_back({sequel, record_->inputs.size()});
  for (const Argument& input : inputs) {
    record_->inputs.push_back({input, record_->extents.size()});
    if (input.kind != Kind::kTensor) continue;
    const DLTensor& tensor = input.tensor;
    record_->extents.insert(record_->extents.end(), tensor.shape, tensor.shape + tensor.ndim);
    for (int dim = 0; dim < tensor.ndim; ++dim) record_->extents.push_back(StrideOf(tensor, dim));
  }
}

Ref Passage::Number(size_t stage, size_t input, int64_t part) const {
  const auto& [argument, first_extent] = record_->inputs[record_->taken[stage].first_input + input];
  if (part >= 0) return FromInt(record_->extents[first_extent + part]);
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
  if (record_ == nullptr) TakeRecord();
  const Ref values = MakeTuple(record_->values.size(), [&](size_t i) {
    return record_->values[i] != nullptr ? std::move(record_->values[i])
                                         : CUBIN_LAUNCHER_CALLBACK("RELEASED");
  });
  const Ref taken = MakeTuple(record_->taken.size(), [&](size_t stage) {
    const size_t end = stage + 1 < record_->taken.size() ? record_->taken[stage + 1].first_input
                                                         : record_->inputs.size();
    std::vector<Argument> arguments;
    for (size_t i = record_->taken[stage].first_input; i < end; ++i) {
      DLTensor& tensor = arguments.emplace_back(record_->inputs[i].argument).tensor;
      tensor.shape = record_->extents.data() + record_->inputs[i].first_extent;
      tensor.strides = tensor.shape + tensor.ndim;
    }
    PyObject* own = Sequel(record_->taken[stage].sequel).stage;
    return Ref(PyTuple_Pack(2, own, DescribeArguments(arguments).get()));
  });
  return Ref(Py_BuildValue("(NN)", PySequence_List(values), PySequence_List(taken)));
}

void Passage::TakeBack(PyObject* registers) {
  const Ref released = CUBIN_LAUNCHER_CALLBACK("RELEASED");
  for (size_t i = 0; i < record_->values.size(); ++i) {
    PyObject* value = PyList_GET_ITEM(registers, i);
    if (value != released) record_->values[i] = Ref::Borrow(value);
  }
  if (PyList_SetSlice(registers, 0, PY_SSIZE_T_MAX, nullptr) != 0) throw PythonError();
}

}  // namespace cubin_launcher::python

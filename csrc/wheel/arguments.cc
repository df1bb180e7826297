#include "arguments.h"

#include "../placement.h"
#include "../python/cupy.h"

namespace cubin_launcher::wheel {
namespace {

struct Class {
  int arrays = 0;  // Which kind of array it is, if any.
  const DLPackExchangeAPI* api = nullptr;
};

// The callback keeps each type alive, so no other can take its address.
Class Classify(PyTypeObject* type) {
  static PyTypeObject* last_type = nullptr;  // The GIL guards these two.
  static Class last;
  if (type == last_type) return last;
  const Ref answer = Invoke(CUBIN_LAUNCHER_CALLBACK("classify"), reinterpret_cast<PyObject*>(type));
  Class found{static_cast<int>(AsInt(ItemOf(answer, 0)))};
  if (found.arrays == kTorch) {
    found.api = static_cast<const DLPackExchangeAPI*>(
        PyCapsule_GetPointer(ItemOf(answer, 1), "dlpack_exchange_api"));
    if (found.api == nullptr) throw PythonError();
  }
  last_type = type;
  return last = found;
}

}  // namespace

void Reader::Add(PyObject* object) {
  if (AddPlain(object)) return;
  const auto [arrays, api] = Classify(Py_TYPE(object));
  arrays_ |= arrays;
  if (arrays == kTorch && AddTorchTensor(object, *api)) return;
  if (arrays == kCupy && AddCupyArray(object, call_, geometries_)) return;
  if (arrays == 0 &&
      AddPlain(kept_.emplace_back(Invoke(CUBIN_LAUNCHER_CALLBACK("plain"), object)))) {
    return;
  }
  call_.Add(Kind::kConstant);  // The export's error names it.
}

bool Reader::AddPlain(PyObject* object) {
  if (PyLong_CheckExact(object) || PyBool_Check(object)) {
    int overflow;
    const int64_t value = PyLong_AsLongLongAndOverflow(object, &overflow);
    call_.Add(overflow ? Kind::kConstant : PyBool_Check(object) ? Kind::kBool : Kind::kInt, value);
  } else if (PyFloat_CheckExact(object)) {
    call_.Add(Kind::kFloat, std::bit_cast<int64_t>(PyFloat_AsDouble(object)));
  } else if (PyUnicode_CheckExact(object)) {
    call_.Add(Kind::kText).data = AsText(object);
  } else if (object == Py_None) {
    call_.Add(Kind::kNone);
  } else {
    return false;
  }
  return true;
}

bool Reader::AddTorchTensor(PyObject* object, const DLPackExchangeAPI& api) {
  DLTensor tensor{};
  if (api.dltensor_from_py_object_no_sync(object, &tensor) != 0) return PyErr_Clear(), false;
  const Ref requires_grad(PyObject_GetAttr(object, CUBIN_LAUNCHER_NAME("requires_grad")));
  int32_t flags = (requires_grad == Py_True) * kRequiresGrad;
  if (CallMethod(object, CUBIN_LAUNCHER_NAME("is_neg")) == Py_True) flags |= kLazyNegative;
  if (tensor.dtype.code == kDLComplex &&
      CallMethod(object, CUBIN_LAUNCHER_NAME("is_conj")) == Py_True) {
    flags |= kLazyConjugate;
  }
  Argument& added = call_.AddTensor(object);
  added.tensor = tensor;
  added.tag = flags;
  torch_api_ = &api;
  if (torch_tensor_ == nullptr && IsOnGpu(tensor)) torch_tensor_ = object;
  return true;
}

void Reader::Place(std::string_view function, PyObject* framework) {
  call_.device = nullptr;
  int ordinal = CommonDevice(call_.arguments);
  if (ordinal == kUnusableTensors) return;
  if (ordinal == kNoTensors) ordinal = CurrentDeviceOrdinal(function);
  call_.device = &GetDevice(ordinal, function);
  if (torch_api_ != nullptr) {
    if (torch_api_->current_work_stream(kDLCUDA, ordinal, &call_.stream) != 0) throw PythonError();
  } else if (arrays_ == kCupy) {
    call_.stream =
        AsPointer(CallMethod(framework, CUBIN_LAUNCHER_NAME("stream_of"), FromInt(ordinal)));
  }
}

}  // namespace cubin_launcher::wheel

#include "arguments.h"

#include <tvm/ffi/extra/c_env_api.h>

#include <algorithm>
#include <unordered_map>

#include "../executor.h"
#include "cupy.h"
#include "keywords.h"
#include "torch.h"

namespace cubin_launcher::python {
namespace {

// Mirrors Category in shim/objects.py.
enum class Category {
  kOpaque,
  kConstant,
  kConverted,
  kGroup,
  kTorchTensor,
  kForeignTensor,
  kCupyArray,
  kJaxArray
};

constexpr int64_t kOpaqueConstant = -1;

struct TypeInfo {
  Category category;
  int32_t tag;
  PyObject* handler;
  const DLPackExchangeAPI* api;
  int32_t struct_tag;  // These two are from reader_for in shim/structs.py. The second may be null.
  PyObject* struct_reader;
};

struct KnownType {
  TypeInfo info;
  Ref handler, struct_reader;
  Ref watcher;  // A weak reference, so that a class can be freed with whatever it holds.
};

// The GIL guards these. The map is never destroyed: at exit there is no interpreter left.
auto& known_types = *new std::unordered_map<PyTypeObject*, KnownType>;
PyTypeObject* last_type = nullptr;
const TypeInfo* last_info = nullptr;

// Python calls this when a type dies, before another can take its address.
PyObject* ForgetType(PyObject* address, PyObject*) {
  last_type = nullptr;
  // The item is taken out first, because releasing its references can run Python.
  const auto entry = known_types.extract(static_cast<PyTypeObject*>(PyLong_AsVoidPtr(address)));
  Py_RETURN_NONE;
}

// Asks Python once per type.
[[gnu::noinline]] const TypeInfo& LookUp(PyTypeObject* type) {
  if (auto found = known_types.find(type); found != known_types.end()) return found->second.info;

  auto* object = reinterpret_cast<PyObject*>(type);
  const Ref answer = Invoke(CUBIN_LAUNCHER_CALLBACK("classify"), object);
  const auto fields = ItemsOf(answer);
  const Ref as_struct = Invoke(CUBIN_LAUNCHER_CALLBACK("reader_for"), object);
  PyObject* reader = ItemsOf(as_struct)[1];
  TypeInfo info{static_cast<Category>(AsInt(fields[0])),
                static_cast<int32_t>(AsInt(fields[1])),
                fields[2],
                nullptr,
                static_cast<int32_t>(AsInt(ItemsOf(as_struct)[0])),
                reader == Py_None ? nullptr : reader};
  if (info.category == Category::kTorchTensor) {
    info.api = static_cast<const DLPackExchangeAPI*>(
        PyCapsule_GetPointer(info.handler, "dlpack_exchange_api"));
    if (info.api == nullptr) throw PythonError();
  }
  static PyMethodDef forget = {"forget_type", ForgetType, METH_O, nullptr};
  const Ref callback(PyCFunction_New(&forget, Ref(PyLong_FromVoidPtr(type))));
  KnownType known{info, Ref::Borrow(info.handler), Ref::Borrow(reader),
                  Ref(PyWeakref_NewRef(object, callback))};
  return known_types.try_emplace(type, std::move(known)).first->second.info;
}

const TypeInfo& Classify(PyTypeObject* type) {
  if (type != last_type) {
    last_info = &LookUp(type);
    last_type = type;
  }
  return *last_info;
}

// Asks Python only until the answer is yes, because asking takes longer than a launch.
const DLPackExchangeAPI* TorchApiIfItHasGpu() {
  static const DLPackExchangeAPI* api = nullptr;
  if (api != nullptr) return api;
  const Ref type = Invoke(CUBIN_LAUNCHER_CALLBACK("start_torch_cuda"));
  return type == Py_None ? nullptr
                         : api = Classify(reinterpret_cast<PyTypeObject*>(type.get())).api;
}

cu::Stream CurrentStream(const DLPackExchangeAPI& api, int ordinal) {
  cu::Stream stream;
  if (api.current_work_stream(kDLCUDA, ordinal, &stream) != 0) throw PythonError();
  return stream;
}

// Returns a dict's keys and values in turn, as its handler does, but with no Python frame.
Ref KeysAndValues(PyObject* dict) {
  Ref items(PyTuple_New(2 * PyDict_GET_SIZE(dict)));
  // Making the tuple may run the collector, and so any Python code.
  if (PyTuple_GET_SIZE(items.get()) != 2 * PyDict_GET_SIZE(dict)) return KeysAndValues(dict);
  PyObject *key, *value;
  for (Py_ssize_t position = 0, i = 0; PyDict_Next(dict, &position, &key, &value);) {
    SetItem(items, i++, Ref::Borrow(key));
    SetItem(items, i++, Ref::Borrow(value));
  }
  return items;
}

// Some producers set the attribute on each array, so a look at the type would not find it.
// The object's __getattr__ is not asked: a module's takes a microsecond to say no.
bool HasArrayInterface(PyObject* object) {
  PyObject* found = _PyObject_GenericGetAttrWithDict(
      object, CUBIN_LAUNCHER_NAME("__cuda_array_interface__"), nullptr, /*suppress=*/1);
  if (found == nullptr) PyErr_Clear();
  Py_XDECREF(found);
  return found != nullptr;
}

[[gnu::noinline]] bool SuitsAPlan(const Argument& tensor) {
  std::vector<Argument> alone = {tensor};
  return !(tensor.tag & (kLazyNegative | kLazyConjugate)) &&
         CommonDevice(alone) != kUnusableTensors;
}

Ref DescribeTensor(const DLTensor& tensor) {
  Ref shape = FromInts(ShapeOf(tensor));
  Ref strides = MakeTuple(tensor.ndim, [&](size_t dim) { return FromInt(StrideOf(tensor, dim)); });
  return Ref(Py_BuildValue("(LOOKii)", static_cast<long long>(PackDType(tensor.dtype)), shape.get(),
                           strides.get(), static_cast<unsigned long long>(AddressOf(tensor)),
                           static_cast<int>(tensor.device.device_type), tensor.device.device_id));
}

// A number that stands for an object keeps it alive, for the plan that may be made with it.
Ref DescribeNumber(int64_t number, bool stands_for_object) {
  return stands_for_object ? Invoke(CUBIN_LAUNCHER_CALLBACK("held"), FromInt(number))
                           : FromInt(number);
}

Ref DescribePayload(const Argument& argument) {
  if (argument.kind == Kind::kTensor) return DescribeTensor(argument.tensor);
  if (argument.kind == Kind::kText || argument.kind == Kind::kBytes) {
    return Ref(PyBytes_FromStringAndSize(argument.data.data(), argument.data.size()));
  }
  const bool is_opaque = argument.kind == Kind::kConstant && argument.owner != nullptr;
  return Ref::Borrow(is_opaque ? static_cast<PyObject*>(argument.owner) : Py_None);
}

}  // namespace

const DLPackExchangeAPI* TorchApiOf(PyObject* object) { return Classify(Py_TYPE(object)).api; }

void ArgumentReader::Read(PyObject* const* arguments, size_t positional, PyObject* keyword_names) {
  const Objects keywords = keyword_names ? ItemsOf(keyword_names) : Objects();
  AddInOrder(ItemsOf(spelling_.names), ItemsOf(spelling_.defaults), arguments, positional, keywords,
             call_, [this](PyObject* object) { Add(object); });
}

void ArgumentReader::Add(PyObject* object) {
  if (PyLong_CheckExact(object)) {
    AddInteger(object);
  } else if (PyFloat_CheckExact(object)) {
    call_.Add(Kind::kFloat, std::bit_cast<int64_t>(PyFloat_AS_DOUBLE(object)));
  } else if (object == Py_None) {
    call_.Add(Kind::kNone);
  } else if (PyBool_Check(object)) {
    call_.Add(Kind::kBool, object == Py_True);
  } else if (PyUnicode_CheckExact(object)) {
    Argument& added = call_.Add(Kind::kText);
    added.data = AsText(object);
    added.owner = object;
  } else if (PyTuple_CheckExact(object)) {
    AddGroup(kTuple, object);
  } else if (PyBytes_CheckExact(object)) {
    call_.Add(Kind::kBytes).data = AsBytes(object);
  } else if (PyList_CheckExact(object) && !spelling_.takes_objects) {
    // The list is copied, because another thread may change it while the driver runs.
    AddGroup(kList, Keep(Ref(PyList_AsTuple(object))));
  } else {
    AddByCategory(object);
  }
}

// Adds an instance of a subclass of int or float as that number, and says whether it did.
bool ArgumentReader::AddAsNumber(PyObject* object) {
  if (!spelling_.has_plain_numbers) return false;
  if (PyLong_Check(object)) return AddInteger(object), true;
  if (!PyFloat_Check(object)) return false;
  call_.Add(Kind::kFloat, std::bit_cast<int64_t>(PyFloat_AS_DOUBLE(object)));
  return true;
}

void ArgumentReader::AddInteger(PyObject* object) {
  int overflow;
  const int64_t value = PyLong_AsLongLongAndOverflow(object, &overflow);
  if (overflow == 0) return void(call_.Add(Kind::kInt, value));
  const uint64_t bits = PyLong_AsUnsignedLongLong(object);
  if (PyErr_Occurred()) return PyErr_Clear(), AddOpaque(object);
  call_.Add(Kind::kUnsigned, static_cast<int64_t>(bits));
}

void ArgumentReader::AddGroup(int32_t tag, PyObject* tuple) {
  if (Py_EnterRecursiveCall(" while reading the arguments")) throw PythonError();
  struct Leave {
    ~Leave() { Py_LeaveRecursiveCall(); }
  } leave;
  Argument& added = call_.Add(Kind::kGroup, PyTuple_GET_SIZE(tuple));
  added.tag = tag;
  added.owner = tuple;
  for (PyObject* item : ItemsOf(tuple)) Add(item);
}

// Adds the object as a struct or a number if it is one, and says whether it did.
[[gnu::noinline]] bool ArgumentReader::AddAsStruct(PyObject* object, int32_t tag,
                                                   PyObject* reader) {
  auto field = [&](size_t i) { return Ref(PyObject_GetAttr(object, ItemsOf(reader)[i])); };
  Ref read = PyTuple_CheckExact(reader) ? MakeTuple(PyTuple_GET_SIZE(reader), field)
                                        : Invoke(reader, object);
  if (read == Py_None) return false;
  PyObject* kept = Keep(std::move(read));
  PyTuple_CheckExact(kept) ? AddGroup(tag, kept) : Add(kept);
  return true;
}

void ArgumentReader::AddByCategory(PyObject* object) {
  const TypeInfo& info = Classify(Py_TYPE(object));
  if (info.struct_reader != nullptr && spelling_.takes_structs &&
      AddAsStruct(object, info.struct_tag, info.struct_reader)) [[unlikely]] {
    return;
  }
  switch (info.category) {
    case Category::kTorchTensor:
      return AddTorchTensor(object, info.api, info.tag != 0);
    case Category::kCupyArray:
      if (!AddCupyArray(object, call_, geometries_)) return AddOpaque(object);
      return void(kinds_ |= kCupy);
    case Category::kJaxArray:
      return AddForeignTensor(object, kJax);
    case Category::kForeignTensor:
      return AddForeignTensor(object, kOther);
    case Category::kConstant: {
      if (spelling_.takes_objects) return AddOpaque(object);
      if (AddAsNumber(object)) return;
      if (spelling_.has_plain_numbers) {
        Ref text = Invoke(CUBIN_LAUNCHER_CALLBACK("spelled_as_text"), object);
        if (text != Py_None) return Add(Keep(std::move(text)));
      }
      Ref answer = Invoke(info.handler, object);
      const int64_t number = AsInt(answer);
      if (number == kOpaqueConstant) return AddOpaque(object);
      if (!PyLong_CheckExact(answer)) Keep(std::move(answer));  // It keeps its object alive.
      return void(call_.Add(Kind::kConstant, number));
    }
    case Category::kConverted: {
      const bool may_be_struct = spelling_.takes_objects && info.struct_reader != nullptr;
      if (may_be_struct && Invoke(info.struct_reader, object) != Py_None) return AddOpaque(object);
      PyObject* converted = Keep(Invoke(info.handler, object));
      // A NumPy array is left as it is, unless it stands for a struct.
      return converted == object ? AddForeignTensor(object, kOther) : Add(converted);
    }
    case Category::kGroup:
      if (spelling_.takes_objects) return AddOpaque(object);
      if (PyDict_CheckExact(object)) return AddGroup(kDict, Keep(KeysAndValues(object)));
      return AddGroup(info.tag, Keep(Invoke(info.handler, object)));
    case Category::kOpaque:
      if (AddAsNumber(object)) return;
      return HasArrayInterface(object) ? AddForeignTensor(object, kOther) : AddOpaque(object);
  }
}

// Adopt fills in the description later, once the call's stream is known.
void ArgumentReader::AddForeignTensor(PyObject* object, TensorKinds kind) {
  kinds_ |= kind;
  call_.AddTensor(object);
}

// Only a checklist can tell opaque objects apart. Without one, no plan accepts such an argument, so
// it reaches Python, which names it in an error.
void ArgumentReader::AddOpaque(PyObject* object) {
  call_.Add(Kind::kConstant, kOpaqueConstant).owner = object;
}

void ArgumentReader::AddTorchTensor(PyObject* object, const DLPackExchangeAPI* api,
                                    bool has_own_rules) {
  Argument& argument = call_.AddTensor(object);
  DLTensor& tensor = argument.tensor;
  if (!ReadTorchTensor(object, *api, tensor)) {
    call_.arguments.pop_back();
    return AddOpaque(object);
  }
  argument.tag = TorchFlags(object, spelling_.sees_requires_grad);
  const bool is_usual = tensor.device.device_type == kDLCUDA && tensor.data != nullptr &&
                        argument.tag <= kRequiresGrad;
  if (!is_usual && spelling_.takes_any_tensor && !SuitsAPlan(argument)) [[unlikely]] {
    call_.arguments.pop_back();
    return AddOpaque(object);
  }
  if (has_own_rules && spelling_.takes_objects) argument.tag |= kHasOwnRules;
  kinds_ |= kTorch;
  if (torch_api_ == nullptr && tensor.device.device_type == kDLCUDA) {
    torch_tensor_ = object;
    torch_api_ = api;
    torch_device_ = tensor.device.device_id;
  }
}

PyObject* ArgumentReader::Keep(Ref object) {
  if (first_kept_ == nullptr) return first_kept_ = std::move(object);
  if (kept_ == nullptr) kept_ = Ref(PyList_New(0));
  if (PyList_Append(kept_, object) != 0) throw PythonError();
  return object;
}

PyObject* ArgumentReader::Adopt(PyObject* stream) {
  if ((kinds_ & ~kTorch) == 0) return nullptr;
  std::vector<Argument*> foreign;
  for (Argument& argument : call_.arguments) {
    const bool is_tensor = argument.kind == Kind::kTensor;
    if (is_tensor && !TorchApiOf(static_cast<PyObject*>(argument.owner)))
      foreign.push_back(&argument);
  }
  const Ref owners = MakeTuple(foreign.size(), [&](size_t i) {
    return Ref::Borrow(static_cast<PyObject*>(foreign[i]->owner));
  });
  const auto answer = ItemsOf(Keep(Invoke(CUBIN_LAUNCHER_CALLBACK("adopt"), owners, stream)));
  call_.stream = AsPointer(answer[1]);
  for (size_t i = 0; i < foreign.size(); ++i) {
    const auto fields = ItemsOf(ItemsOf(answer[2])[i]);
    foreign[i]->tensor = *TVMFFITensorGetDLTensorPtr(AsPointer(fields[1]));
    foreign[i]->tag = fields[2] == Py_True ? kReadOnly : 0;
  }
  return answer[0];
}

PyObject* ArgumentReader::Place(std::string_view function) {
  std::optional<cu::Stream> stream = StreamOverride();
  if (!stream && torch_api_ != nullptr) stream = CurrentStream(*torch_api_, torch_device_);
  call_.stream = stream.value_or(nullptr);
  const bool is_cupy_alone = kinds_ == kCupy && !stream;
  PyObject* framework = nullptr;
  if (kinds_ & ~kTorch && !is_cupy_alone) {
    framework = Adopt(stream ? Ref(PyLong_FromVoidPtr(*stream)) : Ref::Borrow(Py_None));
  }

  int ordinal = CommonDevice(call_.arguments);
  if (is_cupy_alone && ordinal >= 0) {
    // No static initialiser: its lock could deadlock with the GIL, which the callback may release.
    static PyObject *cupy = nullptr, *current_stream = nullptr;
    if (current_stream == nullptr) {
      cupy = Invoke(CUBIN_LAUNCHER_CALLBACK("cupy_framework")).release();
      current_stream = Ref(PyObject_GetAttrString(cupy, "current_stream")).release();
    }
    framework = cupy;
    const Ref current = Invoke(current_stream, FromInt(ordinal));
    call_.stream = AsPointer(Ref(PyObject_GetAttr(current, CUBIN_LAUNCHER_NAME("ptr"))));
  }
  if (ordinal == kNoTensors) {
    const DLPackExchangeAPI* torch = TorchApiIfItHasGpu();
    framework = torch ? nullptr : Keep(CUBIN_LAUNCHER_CALLBACK("TVM_FFI"));
    ordinal = torch ? CurrentTorchDevice() : CurrentDeviceOrdinal(function);
    call_.stream = stream  ? *stream
                   : torch ? CurrentStream(*torch, ordinal)
                           : TVMFFIEnvGetStream(kDLCUDA, ordinal);
  }
  call_.device = ordinal == kUnusableTensors ? nullptr : &GetDevice(ordinal, function);
  return torch_api_ != nullptr ? nullptr : framework;
}

Ref OwnersOf(std::span<const Argument> arguments) {
  return MakeTuple(arguments.size(), [&](size_t i) {
    return Ref::Borrow(arguments[i].owner ? static_cast<PyObject*>(arguments[i].owner) : Py_None);
  });
}

Ref DescribeArguments(std::span<const Argument> arguments) {
  return MakeTuple(arguments.size(), [&](size_t i) {
    const Argument& argument = arguments[i];
    const bool is_numbered = argument.kind == Kind::kConstant && argument.value != kOpaqueConstant;
    const Ref tag = DescribeNumber(argument.tag, argument.kind == Kind::kGroup);
    const Ref value = DescribeNumber(argument.value, is_numbered);
    return Ref(Py_BuildValue("(sOOO)", kKindNames[static_cast<int>(argument.kind)].data(),
                             tag.get(), value.get(), DescribePayload(argument).get()));
  });
}

}  // namespace cubin_launcher::python

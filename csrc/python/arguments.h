// Converts Python arguments to a Call, and a Call back to plain Python data.
#ifndef CUBIN_LAUNCHER_PYTHON_ARGUMENTS_H_
#define CUBIN_LAUNCHER_PYTHON_ARGUMENTS_H_

#include "../call.h"
#include "callbacks.h"

namespace cubin_launcher::python {

// Lists the parameters that may be given by position, so that a call gets the same plan whether it
// passes them by position or by keyword.
struct Spelling {
  Ref names;     // A tuple; None stands for a parameter that cannot be given by name.
  Ref defaults;  // A tuple with the defaults of the last parameters.
  bool sees_requires_grad;
  // This is set for a library, which has no wrapper that could tell an IntEnum from its value, or
  // any other enum's member or a dtype from its name.
  bool has_plain_numbers = false;
  // This is set where a checklist will look at the objects, so that only tuples are opened here.
  bool takes_objects = false;
  // This is set where a real call can take a tensor that no plan can, such as one on the CPU.
  bool takes_any_tensor = false;
  // This is set for a CUDA kernel's launch, which takes structs from ctypes, NumPy and dataclasses.
  bool takes_structs = false;
};

// Appends to a Call's arguments, and keeps alive whatever it had to make for them.
class ArgumentReader {
 public:
  ArgumentReader(const Spelling& spelling, Call& call) : spelling_(spelling), call_(call) {}

  void Read(PyObject* const* arguments, size_t positional, PyObject* keyword_names);

  // Appends one more argument, which the caller keeps alive.
  void Add(PyObject* object);

  bool HasTensors() const { return kinds_ != 0; }

  // Returns whether all sizes are known already. Those of other tensors come with Place.
  bool HasDescribedAll() const { return (kinds_ & ~(kTorch | kCupy)) == 0; }

  bool HasOnlyTorchTensors() const { return (kinds_ & ~kTorch) == 0; }

  // Returns whether the call has tensors, and all of them are JAX arrays.
  bool HasOnlyJaxArrays() const { return kinds_ == kJax; }

  // Imports the tensors that are not torch's, and settles the call's device and stream.
  // Returns the framework that will make the results, or null for torch.
  PyObject* Place(std::string_view function);

  // Returns the first torch tensor that is on a GPU, or null.
  PyObject* torch_tensor() const { return torch_tensor_; }

  // Does only the importing part of Place, for a call that is described but not made.
  void ImportForeignTensors() { Adopt(Py_None); }

 private:
  enum TensorKinds : uint8_t { kTorch = 1, kCupy = 2, kJax = 4, kOther = 8 };

  void AddInteger(PyObject* object);
  bool AddAsNumber(PyObject* object);
  void AddGroup(int32_t tag, PyObject* tuple);
  bool AddAsStruct(PyObject* object, int32_t tag, PyObject* reader);
  void AddByCategory(PyObject* object);
  void AddTorchTensor(PyObject* object, const DLPackExchangeAPI* api, bool has_own_rules);
  void AddForeignTensor(PyObject* object, TensorKinds kind);
  void AddOpaque(PyObject* object);
  PyObject* Keep(Ref object);
  PyObject* Adopt(PyObject* stream);

  const Spelling& spelling_;
  Call& call_;
  Ref first_kept_;  // Most calls keep at most one object, and so need no list.
  Ref kept_;
  uint8_t kinds_ = 0;
  size_t geometries_ = 0;
  PyObject* torch_tensor_ = nullptr;
  const DLPackExchangeAPI* torch_api_ = nullptr;
  int torch_device_ = -1;
};

// Returns the DLPack exchange API of a torch tensor, or null for any other object.
const DLPackExchangeAPI* TorchApiOf(PyObject* object);

// Returns the tuples that shim/arguments.py reads.
Ref DescribeArguments(std::span<const Argument> arguments);

// Returns the object that each argument is, with None for a number and for the keywords' group.
Ref OwnersOf(std::span<const Argument> arguments);

}  // namespace cubin_launcher::python

#endif  // CUBIN_LAUNCHER_PYTHON_ARGUMENTS_H_

// Reads a call's arguments with CPython's stable ABI alone, and with none of torch's headers.
#ifndef CUBIN_LAUNCHER_WHEEL_ARGUMENTS_H_
#define CUBIN_LAUNCHER_WHEEL_ARGUMENTS_H_

#include "../python/callbacks.h"
#include "../python/keywords.h"

namespace cubin_launcher::wheel {

using namespace python;

// Mirrors the names in compat/standalone/frameworks.py.
enum Arrays { kTorch = 1, kCupy = 2, kOther = 4 };

class Reader {
 public:
  explicit Reader(Call& call) : call_(call) {}

  void Add(PyObject* object);

  int arrays() const { return arrays_; }

  // Settles the device and the stream of a call whose tensors are all torch's or all CuPy's.
  void Place(std::string_view function, PyObject* framework);

  // These two are null unless the call has a torch tensor; the first, unless that is on a GPU.
  PyObject* torch_tensor() const { return torch_tensor_; }
  const DLPackExchangeAPI* torch_api() const { return torch_api_; }

 private:
  bool AddPlain(PyObject* object);
  bool AddTorchTensor(PyObject* object, const DLPackExchangeAPI& api);

  Call& call_;
  std::vector<Ref> kept_;
  int arrays_ = 0;
  size_t geometries_ = 0;
  PyObject* torch_tensor_ = nullptr;
  const DLPackExchangeAPI* torch_api_ = nullptr;
};

}  // namespace cubin_launcher::wheel

#endif  // CUBIN_LAUNCHER_WHEEL_ARGUMENTS_H_

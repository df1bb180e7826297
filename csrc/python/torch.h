// Reads and makes tensors through torch's C++ objects. Through Python, a result would cost a third
// more, and a view twice as much. Only torch.cc includes torch's headers.
#ifndef CUBIN_LAUNCHER_PYTHON_TORCH_H_
#define CUBIN_LAUNCHER_PYTHON_TORCH_H_

#include <optional>

#include "../call.h"
#include "object.h"

namespace cubin_launcher::python {

// Returns false for a tensor that DLPack cannot describe, such as a sparse, meta or quantised one.
// A tensor whose storage does not hold it gets a null pointer.
bool ReadTorchTensor(PyObject* object, const DLPackExchangeAPI& api, DLTensor& tensor);

// Returns the TensorFlags, for which DLPack has no place.
int32_t TorchFlags(PyObject* tensor, bool with_requires_grad);

// Returns the fact's value, or nullopt if only Python can answer.
std::optional<int64_t> TorchFact(Fact fact);

// Returns whether a dispatch mode, a transform or the JIT's tracer is to see this thread's
// operators.
bool IsTorchObserved();

// Torch's own function for this takes ten times as long, and each call of several stages asks.
bool IsCpuAutocastOn();

// Torch must have started its CUDA.
int CurrentTorchDevice();

void BumpTorchVersion(PyObject* tensor);

// A function for Python. It takes a grad mode, a GPU's ordinal or None, a callable and arguments,
// and calls the callable with that mode and that current device.
PyObject* CallInModes(PyObject*, PyObject* const* arguments, Py_ssize_t count, PyObject* keywords);

// These two take memory from torch's allocator, for its current stream on the device of `beside`.
Ref NewTorchTensor(PyObject* beside, const Layout& layout, uint64_t& address);
void* NewTorchStorage(PyObject* beside, int64_t bytes, uint64_t& address);
void ReleaseTorchStorage(void* storage);

// Returns a view that shares the memory and version counter of `base`, from whose first element
// `byte_offset` counts. Returns null if the view leaves the storage or is misaligned in it.
Ref TorchView(PyObject* base, const Layout& layout, int64_t byte_offset, bool is_detached);

}  // namespace cubin_launcher::python

#endif  // CUBIN_LAUNCHER_PYTHON_TORCH_H_

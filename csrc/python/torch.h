// What the entry does with torch's own C++ objects. Through Python, a result would cost a third
// more, and a view twice as much. Only torch.cc includes torch's headers.
#ifndef CUBIN_LAUNCHER_PYTHON_TORCH_H_
#define CUBIN_LAUNCHER_PYTHON_TORCH_H_

#include <optional>

#include "../call.h"
#include "object.h"

namespace cubin_launcher::python {

// False for a tensor that DLPack cannot describe: sparse, meta, quantised and the like.
// A tensor whose storage does not hold it gets a null pointer.
bool ReadTorchTensor(PyObject* object, const DLPackExchangeAPI& api, DLTensor& tensor);

// The TensorFlags, for which DLPack has no place.
int32_t TorchFlags(PyObject* tensor, bool with_requires_grad);

// Unless it takes Python to answer.
std::optional<int64_t> TorchFact(Fact fact);

void BumpTorchVersion(PyObject* tensor);

// These two take memory from torch's allocator, for its current stream on the device of `beside`.
Ref NewTorchTensor(PyObject* beside, const Layout& layout, uint64_t& address);
void* NewTorchStorage(PyObject* beside, int64_t bytes, uint64_t& address);
void ReleaseTorchStorage(void* storage);

// It shares the memory and the version counter. `byte_offset` counts from the first element of
// `base`. Null if the view leaves the storage or is misaligned in it.
Ref TorchView(PyObject* base, const Layout& layout, int64_t byte_offset, bool is_detached);

}  // namespace cubin_launcher::python

#endif  // CUBIN_LAUNCHER_PYTHON_TORCH_H_

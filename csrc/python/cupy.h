// Reads a CuPy array's attributes, which costs a fraction of __dlpack__ and waits for no stream.
#ifndef CUBIN_LAUNCHER_PYTHON_CUPY_H_
#define CUBIN_LAUNCHER_PYTHON_CUPY_H_

#include "../call.h"
#include "callbacks.h"

namespace cubin_launcher::python {

// Adds the array to the call, unless DLPack cannot describe it. `geometries` counts those in use.
inline bool AddCupyArray(PyObject* array, Call& call, size_t& geometries) {
  static PyObject* packed_dtypes = CUBIN_LAUNCHER_CALLBACK("PACKED_NUMPY_DTYPES").release();
  const Ref memory(PyObject_GetAttr(array, CUBIN_LAUNCHER_NAME("data")));
  const Ref shape(PyObject_GetAttr(array, CUBIN_LAUNCHER_NAME("shape")));
  const Ref dtype(PyObject_GetAttr(array, CUBIN_LAUNCHER_NAME("dtype")));
  DLTensor tensor{};
  tensor.dtype = UnpackDType(AsInt(Ref(PyObject_GetItem(packed_dtypes, dtype))));
  const int64_t item_bytes = ItemBytes(tensor.dtype);
  if (item_bytes == 0) return false;
  tensor.data = AsPointer(Ref(PyObject_GetAttr(memory, CUBIN_LAUNCHER_NAME("ptr"))));
  const int64_t ordinal = AsInt(Ref(PyObject_GetAttr(memory, CUBIN_LAUNCHER_NAME("device_id"))));
  tensor.device = {kDLCUDA, static_cast<int32_t>(ordinal)};
  tensor.ndim = static_cast<int32_t>(Py_SIZE(shape.get()));

  if (call.geometries.size() == geometries) call.geometries.emplace_back();
  std::vector<int64_t>& geometry = call.geometries[geometries++];
  geometry.resize(2 * tensor.ndim);
  tensor.shape = geometry.data();
  for (int dim = 0; dim < tensor.ndim; ++dim) tensor.shape[dim] = AsInt(ItemOf(shape, dim));
  if (Ref(PyObject_GetAttr(array, CUBIN_LAUNCHER_NAME("_c_contiguous"))) != Py_True) {
    const Ref strides(PyObject_GetAttr(array, CUBIN_LAUNCHER_NAME("strides")));
    tensor.strides = geometry.data() + tensor.ndim;
    for (int dim = 0; dim < tensor.ndim; ++dim) {
      const int64_t bytes = AsInt(ItemOf(strides, dim));
      if (bytes % item_bytes != 0) return false;
      tensor.strides[dim] = bytes / item_bytes;
    }
  }
  call.AddTensor(array).tensor = tensor;
  return true;
}

}  // namespace cubin_launcher::python

#endif  // CUBIN_LAUNCHER_PYTHON_CUPY_H_

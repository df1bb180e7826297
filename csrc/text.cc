#include "text.h"

#include "error.h"

namespace cubin_launcher {

[[gnu::noinline]] std::string ToText(DLDataType dtype) {
  if (dtype.code == kDLComplex) return Join("complex", +dtype.bits);  // tvm-ffi has no name for it.
  return ffi::DLDataTypeToString(dtype);
}

[[gnu::noinline]] std::string ToText(DLDevice device) {
  const auto [type, ordinal] = device;
  if (type == kDLCUDA || type == kDLCUDAManaged) return Join("cuda:", ordinal);
  return type == kDLCPU ? "cpu" : Join("DLPack device type ", static_cast<int>(type));
}

[[gnu::noinline]] std::string ToText(std::span<const int64_t> sizes) {
  std::string text;
  for (int64_t size : sizes) text += Join(text.empty() ? "" : ", ", size);
  return "[" + text + "]";
}

[[gnu::noinline]] std::string ToText(const Argument& argument) {
  switch (argument.kind) {
    case Kind::kNone:
      return "None";
    case Kind::kBool:
      return argument.value ? "True" : "False";
    case Kind::kText:
      return Join("the text '", argument.data, "'");
    case Kind::kDType:
      return Join("the dtype ", ToText(UnpackDType(argument.value)));
    case Kind::kInt:
      return Join(argument.value);
    case Kind::kUnsigned:
      return Join(static_cast<uint64_t>(argument.value));
    case Kind::kFloat:
      return Join("the float ", std::bit_cast<double>(argument.value));
    case Kind::kTensor:
      return (argument.tensor.dtype.bits ? ToText(argument.tensor.dtype) : "shape ") +
             ToText(ShapeOf(argument.tensor));
    case Kind::kGroup:
      return argument.tag == kKeywords ? "an unknown keyword" : "a container";
    case Kind::kConstant:
      return "another kind of object";
    default:
      return Join("a value of type ", kKindNames[static_cast<int>(argument.kind)]);
  }
}

}  // namespace cubin_launcher

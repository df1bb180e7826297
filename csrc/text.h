// ToText writes arguments as they appear in messages.
#ifndef CUBIN_LAUNCHER_TEXT_H_
#define CUBIN_LAUNCHER_TEXT_H_

#include <span>
#include <string>

#include "call.h"

namespace cubin_launcher {

std::string ToText(DLDataType dtype);
std::string ToText(DLDevice device);
std::string ToText(std::span<const int64_t> sizes);

// Returns text such as "float32[4, 8]", "3" or "None".
std::string ToText(const Argument& argument);

}  // namespace cubin_launcher

#endif  // CUBIN_LAUNCHER_TEXT_H_

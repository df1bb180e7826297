// Declares Throw and Join. Every error is a tvm-ffi error, whose kind names the Python exception.
#ifndef CUBIN_LAUNCHER_ERROR_H_
#define CUBIN_LAUNCHER_ERROR_H_

#include <tvm/ffi/dtype.h>
#include <tvm/ffi/error.h>

#include <bit>
#include <concepts>
#include <initializer_list>
#include <string>

namespace cubin_launcher {

namespace ffi = tvm::ffi;

// One piece of a message. Erasing its type lets all messages share code, which compiles sooner.
struct Part {
  Part(const char* text) : text(text) {}
  Part(std::string_view text) : text(text) {}
  Part(const std::string& text) : text(text) {}
  Part(char letter) : kind(kLetter), bits(letter) {}
  Part(double number) : kind(kDouble), bits(std::bit_cast<uint64_t>(number)) {}
  template <std::integral T>
  Part(T number) : kind(std::is_signed_v<T> ? kSigned : kUnsigned), bits(number) {}

  enum { kText, kLetter, kDouble, kSigned, kUnsigned } kind = kText;
  std::string_view text;
  uint64_t bits = 0;
};

[[gnu::cold]] std::string JoinParts(std::initializer_list<Part> parts);
[[noreturn, gnu::cold]] void ThrowParts(const char* kind, std::initializer_list<Part> parts);

template <typename... Parts>
[[gnu::always_inline]] inline std::string Join(const Parts&... parts) {
  return JoinParts({parts...});
}

template <typename... Parts>
[[noreturn, gnu::always_inline]] inline void Throw(const char* kind, const Parts&... parts) {
  ThrowParts(kind, {parts...});
}

}  // namespace cubin_launcher

#endif  // CUBIN_LAUNCHER_ERROR_H_

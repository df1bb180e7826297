// Json reads text that may be damaged: every access checks, and throws ValueError.
#ifndef CUBIN_LAUNCHER_JSON_H_
#define CUBIN_LAUNCHER_JSON_H_

#include <tvm/ffi/any.h>

#include <algorithm>
#include <string>
#include <vector>

#include "error.h"

namespace cubin_launcher {

[[noreturn]] void ThrowDamaged(std::string_view what);

// No accessor is inline: tvm-ffi's casts, repeated at each use, would double the time to compile.
class Json {
 public:
  explicit Json(const ffi::Any& value);
  Json(const Json& other);
  ~Json();

  static Json Parse(std::string_view text);

  Json operator[](const char* key) const;
  bool Has(const char* key) const;
  Json At(size_t index) const;
  std::vector<Json> Items() const;
  std::vector<std::pair<std::string, Json>> Fields() const;

  bool IsText() const;
  bool IsList() const;
  bool IsNull() const;
  int64_t Int() const;
  int32_t Below(int64_t end) const;
  std::string Text() const;
  std::string Hex() const;

  // Returns the position of this text among the names of `rows`.
  template <typename Rows, typename Name = std::identity>
  size_t Among(const Rows& rows, Name name = {}) const {
    const std::string text = Text();
    auto found = std::ranges::find(rows, std::string_view(text), name);
    if (found == std::end(rows)) ThrowDamaged("unknown name " + text);
    return found - std::begin(rows);
  }

 private:
  ffi::Any value_;
};

}  // namespace cubin_launcher

#endif  // CUBIN_LAUNCHER_JSON_H_

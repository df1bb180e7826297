// Reading JSON that may be damaged: every access checks, and throws ValueError.
#ifndef CUBIN_LAUNCHER_JSON_H_
#define CUBIN_LAUNCHER_JSON_H_

#include <tvm/ffi/extra/json.h>

#include <algorithm>
#include <charconv>
#include <string>
#include <vector>

#include "error.h"

namespace cubin_launcher {

[[noreturn]] inline void ThrowDamaged(std::string_view what) {
  Throw("ValueError", "the plan or manifest is damaged: ", what);
}

class Json {
 public:
  explicit Json(ffi::Any value) : value_(std::move(value)) {}

  static Json Parse(std::string_view text) {
    return Json(ffi::json::Parse(ffi::String(text.data(), text.size())));
  }

  Json operator[](const char* key) const {
    auto field = As<ffi::json::Object>().Get(ffi::String(key));
    if (!field) ThrowDamaged(std::string("no field ") + key);
    return Json(*field);
  }

  Json At(size_t index) const {
    auto items = As<ffi::json::Array>();
    if (index >= items.size()) ThrowDamaged("a list is too short");
    return Json(items[index]);
  }

  std::vector<Json> Items() const {
    std::vector<Json> items;
    for (const ffi::Any& item : As<ffi::json::Array>()) items.emplace_back(item);
    return items;
  }

  std::vector<std::pair<std::string, Json>> Fields() const {
    std::vector<std::pair<std::string, Json>> fields;
    for (const auto& [key, value] : As<ffi::json::Object>()) {
      fields.emplace_back(Json(key).Text(), Json(value));
    }
    return fields;
  }

  bool IsText() const { return value_.try_cast<ffi::String>().has_value(); }
  bool IsNull() const { return value_.type_index() == kTVMFFINone; }
  int64_t Int() const { return As<int64_t>(); }
  std::string Text() const { return As<ffi::String>(); }

  int32_t Below(int64_t end) const {
    const int64_t index = Int();
    if (index < 0 || index >= end || index > INT32_MAX) ThrowDamaged("an index is out of range");
    return static_cast<int32_t>(index);
  }

  std::string Hex() const {
    const std::string digits = Text();
    std::string bytes;
    for (const char* pair = digits.data(); pair + 1 < digits.data() + digits.size(); pair += 2) {
      uint8_t byte = 0;
      if (std::from_chars(pair, pair + 2, byte, 16).ptr != pair + 2) ThrowDamaged("bad bytes");
      bytes.push_back(static_cast<char>(byte));
    }
    return bytes;
  }

  // The position of this text among the names of `rows`.
  template <typename Rows, typename Name = std::identity>
  size_t Among(const Rows& rows, Name name = {}) const {
    const std::string text = Text();
    auto found = std::ranges::find(rows, std::string_view(text), name);
    if (found == std::end(rows)) ThrowDamaged("unknown name " + text);
    return found - std::begin(rows);
  }

 private:
  template <typename T>
  T As() const {
    auto value = value_.try_cast<T>();
    if (!value) ThrowDamaged("a field has the wrong type");
    return *std::move(value);
  }

  ffi::Any value_;
};

}  // namespace cubin_launcher

#endif  // CUBIN_LAUNCHER_JSON_H_

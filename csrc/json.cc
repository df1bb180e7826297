#include "json.h"

#include <tvm/ffi/extra/json.h>

#include <charconv>

namespace cubin_launcher {
namespace {

template <typename T>
T As(const ffi::Any& any) {
  auto value = any.try_cast<T>();
  if (!value) ThrowDamaged("a field has the wrong type");
  return *std::move(value);
}

// tvm-ffi's parser recurses without a limit, and would let bytes that are no text reach a message.
void CheckBeforeParsing(std::string_view text) {
  constexpr int kMaxNesting = 1000;
  if (std::ranges::any_of(text, [](uint8_t c) { return c > 127; })) ThrowDamaged("it is not ASCII");
  int nesting = 0;
  bool is_quoted = false;
  for (size_t i = 0; i < text.size(); i += 1 + (text[i] == '\\')) {
    is_quoted ^= text[i] == '"';
    if (is_quoted) continue;
    nesting += (text[i] == '[' || text[i] == '{') - (text[i] == ']' || text[i] == '}');
    if (nesting > kMaxNesting) ThrowDamaged("it is nested too deeply");
  }
}

}  // namespace

void ThrowDamaged(std::string_view what) {
  Throw("ValueError", "the library or plan is damaged: ", what, "; build or copy it again");
}

Json::Json(const ffi::Any& value) : value_(value) {}
Json::Json(const Json&) = default;
Json::~Json() = default;

Json Json::Parse(std::string_view text) {
  CheckBeforeParsing(text);
  ffi::String problem;
  const ffi::Any value = ffi::json::Parse(ffi::String(text.data(), text.size()), &problem);
  if (!problem.empty()) ThrowDamaged({problem.data(), problem.size()});
  return Json(value);
}

Json Json::operator[](const char* key) const {
  auto field = As<ffi::json::Object>(value_).Get(ffi::String(key));
  if (!field) ThrowDamaged(Join("no field ", key));
  return Json(*field);
}

bool Json::Has(const char* key) const {
  return As<ffi::json::Object>(value_).count(ffi::String(key)) != 0;
}

Json Json::At(size_t index) const {
  auto items = As<ffi::json::Array>(value_);
  if (index >= items.size()) ThrowDamaged("a list is too short");
  return Json(items[index]);
}

std::vector<Json> Json::Items() const {
  std::vector<Json> items;
  for (const ffi::Any& item : As<ffi::json::Array>(value_)) items.emplace_back(item);
  return items;
}

std::vector<std::pair<std::string, Json>> Json::Fields() const {
  std::vector<std::pair<std::string, Json>> fields;
  for (const auto& [key, value] : As<ffi::json::Object>(value_)) {
    fields.emplace_back(Json(key).Text(), Json(value));
  }
  return fields;
}

bool Json::IsText() const { return value_.try_cast<ffi::String>().has_value(); }
bool Json::IsList() const { return value_.type_index() == kTVMFFIArray; }
bool Json::IsNull() const { return value_.type_index() == kTVMFFINone; }
int64_t Json::Int() const { return As<int64_t>(value_); }
std::string Json::Text() const { return As<ffi::String>(value_); }

int32_t Json::Below(int64_t end) const {
  const int64_t index = Int();
  if (index < 0 || index >= end || index > INT32_MAX) ThrowDamaged("an index is out of range");
  return static_cast<int32_t>(index);
}

std::string Json::Hex() const {
  const std::string digits = Text();
  std::string bytes;
  for (const char* pair = digits.data(); pair + 1 < digits.data() + digits.size(); pair += 2) {
    uint8_t byte = 0;
    if (std::from_chars(pair, pair + 2, byte, 16).ptr != pair + 2) ThrowDamaged("bad bytes");
    bytes.push_back(static_cast<char>(byte));
  }
  return bytes;
}

}  // namespace cubin_launcher

#include "library.h"

#include "../ffi_call.h"
#include "../outputs.h"
#include "shapes.h"

namespace cubin_launcher {

Library::Library(std::string_view archive) : archive_(archive) {
  for (const auto& [name, json] : Json::Parse(archive_.Part("manifest"))["exports"].Fields()) {
    exports_.emplace_back(name, json, archive_);
  }
}

// Callees are inlined: the driver leaves the CPU's caches cold, so each jump would miss them.
[[gnu::flatten]] static void CallInto(const Export& called, std::span<const ffi::AnyView> arguments,
                                      bool uses_graphs) {
  FrameLease lease;
  Frame& frame = *lease;
  frame.call.uses_graphs = uses_graphs;
  ReadFfiArguments(called.name(), arguments, frame.call);
  PlaceFfiCall(called.name(), frame.call);
  RunInto(called.SelectInto(frame), frame);
}

ffi::Any Library::Call(size_t index, Form form, std::span<const ffi::AnyView> arguments,
                       bool uses_graphs) {
  Export& called = function(index);
  if (form == Form::kAllocating) return CallFromFfi(called, {}, arguments, uses_graphs);
  if (form == Form::kResolve) return ResolveShapes(called, arguments);
  CallInto(called, arguments, uses_graphs);
  return nullptr;
}

void Library::Preload(std::span<const ffi::AnyView> arguments) const {
  constexpr std::string_view kName = "preload";
  const auto ordinal = arguments.empty() ? CurrentDeviceOrdinal(kName) : arguments[0].as<int64_t>();
  if (arguments.size() > 1 || !ordinal) {
    Throw("TypeError", "preload(): takes a device's ordinal or nothing, got ", arguments.size(),
          " arguments, starting with ", arguments[0].GetTypeKey(), "; pass an integer such as 0");
  }
  const Device& device = GetDevice(*ordinal, kName);
  ContextScope context(device, kName);
  for (const Export& each : exports_) {
    for (const Overload& overload : each.overloads()) overload.Preload(device);
  }
  context.Leave();
}

}  // namespace cubin_launcher

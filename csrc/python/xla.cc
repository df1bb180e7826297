// The target of every XLA custom call, for jax-tvm-ffi. XLA's threads run it without Python.
#include <tvm/ffi/container/array.h>
#include <tvm/ffi/container/map.h>
#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/function.h>

#include <shared_mutex>
#include <unordered_map>

#include "../ffi_call.h"
#include "../outputs.h"

namespace cubin_launcher::python {
namespace {

// One custom call in a JAX program. XLA knows it by a key, which is a digest of these fields.
struct XlaCall {
  std::shared_ptr<const Plan> plan;
  int multiprocessors;
  std::vector<Argument> arguments;  // The numbers, and a placeholder for each tensor.
  std::vector<bool> has_output;     // Whether XLA passes each result, then the workspace.
};

// The map is never emptied, because XLA does not say when a program is gone.
std::shared_mutex& sites_mutex = *new std::shared_mutex;
auto& xla_calls = *new std::unordered_map<int64_t, XlaCall>;

// Returns the size of the workspace.
int64_t AddXlaCall(int64_t key, ffi::String json, ffi::Map<ffi::String, ffi::Bytes> images,
                   int multiprocessors, ffi::Array<ffi::Any> example, ffi::Array<bool> wanted) {
  auto find_image = [&](const std::string& digest) {
    const ffi::Bytes image = images.at(digest);  // `images` keeps it: no CUBIN is a short string.
    return std::string_view(image.data(), image.size());
  };
  auto plan = ReadPlan({json.data(), json.size()}, find_image);
  FrameLease lease;
  Frame& frame = *lease;
  const std::vector<ffi::AnyView> views(example.begin(), example.end());
  ReadFfiArguments(plan->name, views, frame.call);
  const Device device = StandInDevice(plan->capability, multiprocessors);
  frame.call.device = &device;
  if (!HasDenseResults(*plan) || wanted.size() != plan->result_tensors.size() ||
      !Matches(*plan, frame.call) || !Resolve(*plan, frame)) {
    Throw("RuntimeError", plan->name, "(): the plan made for JAX does not accept its own example; ",
          "please report this as a bug");
  }
  const int64_t workspace_bytes = WorkspaceBytes(*plan, frame);
  XlaCall xla_call{plan, multiprocessors, frame.call.arguments, {wanted.begin(), wanted.end()}};
  xla_call.has_output.push_back(workspace_bytes > 0);
  std::lock_guard lock(sites_mutex);
  xla_calls.emplace(key, std::move(xla_call));
  return workspace_bytes;
}

const XlaCall& FindXlaCall(int64_t key) {
  std::shared_lock lock(sites_mutex);
  const auto found = xla_calls.find(key);
  if (found == xla_calls.end()) {
    Throw("ValueError", "this XLA program calls a cubin_launcher function that another process ",
          "traced; trace it in this one, with cl.to_jax");
  }
  return found->second;
}

// Takes the key, the stream, the operands, the results, the workspace, and last the results that
// are aliases of written operands, which need nothing.
void RunXlaCall(const ffi::AnyView* next, int32_t count, ffi::Any*) {
  const ffi::AnyView* const end = next + count;
  auto take = [&] {
    if (next == end) Throw("TypeError", "an XLA call has too few buffers");
    return *next++;
  };
  const XlaCall& xla_call = FindXlaCall(take().cast<int64_t>());
  const Plan& plan = *xla_call.plan;
  FrameLease lease;
  Frame& frame = *lease;
  Call& call = frame.call;
  call.stream = reinterpret_cast<cu::Stream>(take().cast<int64_t>());
  call.arguments = xla_call.arguments;
  int ordinal = 0;
  auto fill = [&](Argument& argument) {
    const DLTensor& given = *take().cast<DLTensor*>();
    if (argument.kind == Kind::kTensor && argument.tensor.ndim != given.ndim) {
      Throw("TypeError", plan.name, "(): an XLA buffer has another rank than it was traced with");
    }
    argument.kind = Kind::kTensor;
    argument.tensor = given;
    ordinal = argument.tensor.device.device_id;
  };
  for (Argument& argument : call.arguments) {
    if (argument.kind == Kind::kTensor) fill(argument);
  }
  for (bool is_given : xla_call.has_output) {
    Argument& output = call.arguments.emplace_back();
    if (is_given) fill(output);
  }

  // jax-tvm-ffi has made XLA's stream this thread's, and restores only one that was not null. Left
  // in place, it would take over the thread's next call on other tensors.
  TVMFFIEnvSetStream(kDLCUDA, ordinal, nullptr, nullptr);
  call.device = &GetDevice(ordinal, plan.name);
  if (call.device->multiprocessors != xla_call.multiprocessors ||
      call.device->capability != plan.capability || !Resolve(plan, frame)) {
    Throw("ValueError", plan.name, "(): the call must have aligned buffers and an sm_",
          plan.capability, " GPU with ", xla_call.multiprocessors,
          " multiprocessors, as when it was ", "traced, got ", call.device->name,
          "; use one model of GPU in a process");
  }
  RunInto(plan, frame);
}

ffi::Function XlaTarget() { return ffi::Function::FromPacked(RunXlaCall); }

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(add_xla_call, AddXlaCall)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(xla_target, XlaTarget)

}  // namespace cubin_launcher::python

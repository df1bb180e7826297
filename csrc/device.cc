#include "device.h"

#include <atomic>
#include <memory>
#include <mutex>
#include <utility>

#include "error.h"

namespace cubin_launcher {
namespace {

// The primary context is never released: frameworks share it, and teardown must avoid the driver.
struct DeviceState {
  std::mutex mutex;
  std::atomic<bool> known{false};
  std::atomic<cu::Context> primary{nullptr};
  std::atomic<uint64_t> last_context{UINT64_MAX};  // The id of a context on this device.
  Device device;
};

DeviceState device_states[kMaxDevices];

[[gnu::noinline]] Device QueryDevice(int ordinal, std::string_view subject) {
  Device device{};
  device.ordinal = ordinal;
  CUBIN_LAUNCHER_CALL(subject, cuDeviceGet, &device.handle, ordinal);
  auto attribute = [&](cu::DeviceAttribute which) {
    int value;
    CUBIN_LAUNCHER_CALL(subject, cuDeviceGetAttribute, &value, which, device.handle);
    return value;
  };
  device.capability = 10 * attribute(cu::DeviceAttribute::kComputeCapabilityMajor) +
                      attribute(cu::DeviceAttribute::kComputeCapabilityMinor);
  device.multiprocessors = attribute(cu::DeviceAttribute::kMultiprocessorCount);
  device.max_shared_bytes = attribute(cu::DeviceAttribute::kMaxSharedMemoryPerBlockOptin);
  CUBIN_LAUNCHER_CALL(subject, cuDeviceGetName, device.name, sizeof(device.name), device.handle);
  return device;
}

[[gnu::noinline]] cu::Context PrimaryContext(const Device& device, std::string_view subject) {
  DeviceState& state = device_states[device.ordinal];
  if (cu::Context context = state.primary.load(std::memory_order_acquire)) return context;
  std::lock_guard lock(state.mutex);
  if (state.primary == nullptr) {
    cu::Context context;
    CUBIN_LAUNCHER_CALL(subject, cuDevicePrimaryCtxRetain, &context, device.handle);
    state.primary = context;
  }
  return state.primary;
}

std::optional<int> CurrentDevice(std::string_view subject) {
  cu::Context context;
  CUBIN_LAUNCHER_CALL(subject, cuCtxGetCurrent, &context);
  if (context == nullptr) return std::nullopt;
  int handle;
  CUBIN_LAUNCHER_CALL(subject, cuCtxGetDevice, &handle);
  return handle;
}

}  // namespace

const Device& GetDevice(int64_t ordinal, std::string_view subject) {
  if (ordinal < 0 || ordinal >= kMaxDevices) {
    Throw("ValueError", subject, "(): the device must be cuda:0 to cuda:", kMaxDevices - 1,
          ", got cuda:", ordinal, "; select fewer GPUs with CUDA_VISIBLE_DEVICES");
  }
  DeviceState& state = device_states[ordinal];
  if (!state.known.load(std::memory_order_acquire)) {
    std::lock_guard lock(state.mutex);
    if (!state.known) {
      state.device = QueryDevice(static_cast<int>(ordinal), subject);
      state.known = true;
    }
  }
  return state.device;
}

int CurrentDeviceOrdinal(std::string_view subject) { return CurrentDevice(subject).value_or(0); }

ContextScope::ContextScope(const Device& device, std::string_view subject) : subject_(subject) {
  cu::Context context;
  CUBIN_LAUNCHER_CALL(subject, cuCtxGetCurrent, &context);
  if (context != nullptr) {
    std::atomic<uint64_t>& last = device_states[device.ordinal].last_context;
    CUBIN_LAUNCHER_CALL(subject, cuCtxGetId, context, &id_);
    if (id_ == last.load(std::memory_order_relaxed)) return;
    if (CurrentDevice(subject) == device.handle) {
      last.store(id_, std::memory_order_relaxed);
      return;
    }
  }
  context = PrimaryContext(device, subject);
  CUBIN_LAUNCHER_CALL(subject, cuCtxGetId, context, &id_);
  CUBIN_LAUNCHER_CALL(subject, cuCtxPushCurrent, context);
  pushed_ = true;
}

ContextScope::~ContextScope() {
  // The context is still pushed only if another error is in flight, and that one is reported.
  cu::Context popped;
  if (pushed_) GetDriver().cuCtxPopCurrent(&popped);
}

void ContextScope::Leave() {
  cu::Context popped;
  if (std::exchange(pushed_, false)) CUBIN_LAUNCHER_CALL(subject_, cuCtxPopCurrent, &popped);
}

[[gnu::noinline]] bool IsCapturing(const Device& device, cu::Stream stream) {
  ContextScope context(device, "the stream");
  int status;
  CUBIN_LAUNCHER_CALL("the stream", cuStreamIsCapturing, stream, &status);
  context.Leave();
  return status != 0;
}

[[gnu::noinline]] void WaitForStream(const Device& device, cu::Stream waiting, cu::Stream other) {
  constexpr std::string_view kSubject = "an array's stream";
  ContextScope context(device, kSubject);
  cu::Event event;
  CUBIN_LAUNCHER_CALL(kSubject, cuEventCreate, &event, cu::kEventWithoutTiming);
  const std::unique_ptr<cu::OpaqueEvent, cu::Result (*)(cu::Event)> owner(
      event, GetDriver().cuEventDestroy);
  CUBIN_LAUNCHER_CALL(kSubject, cuEventRecord, event, other);
  CUBIN_LAUNCHER_CALL(kSubject, cuStreamWaitEvent, waiting, event, 0);
  context.Leave();
}

std::optional<cu::Stream>& StreamOverride() {
  static thread_local std::optional<cu::Stream> stream;
  return stream;
}

}  // namespace cubin_launcher

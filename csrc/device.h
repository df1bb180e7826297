// Declares Device, the handling of CUDA contexts, and each thread's stream override.
#ifndef CUBIN_LAUNCHER_DEVICE_H_
#define CUBIN_LAUNCHER_DEVICE_H_

#include <optional>
#include <string_view>

#include "driver.h"

namespace cubin_launcher {

constexpr int kMaxDevices = 64;

struct Device {
  int ordinal;
  int handle;
  int capability;  // 90 for sm_90.
  int multiprocessors;
  int max_shared_bytes;
  char name[256];
};

// Returns a stand-in GPU, which is enough to resolve a call with no driver.
inline Device StandInDevice(int capability, int multiprocessors) {
  return {0, 0, capability, multiprocessors, 0, "a GPU"};
}

// Asks the driver once per device. Creates no context.
const Device& GetDevice(int64_t ordinal, std::string_view subject);

// Returns the device of the current context, or 0 if no context is current.
int CurrentDeviceOrdinal(std::string_view subject);

// Keeps the caller's context if it is on `device`; otherwise borrows the primary one.
class ContextScope {
 public:
  ContextScope(const Device& device, std::string_view subject);
  ContextScope(const ContextScope&) = delete;
  ~ContextScope();

  // Restores the caller's context and reports a failure, which the destructor cannot.
  void Leave();

  // Unlike a context's handle, this id is never reused, even after a reset.
  uint64_t id() const { return id_; }

 private:
  std::string_view subject_;
  unsigned long long id_ = 0;
  bool pushed_ = false;
};

bool IsCapturing(const Device& device, cu::Stream stream);

// Makes later work on `waiting` wait for the work already queued on `other`.
void WaitForStream(const Device& device, cu::Stream waiting, cu::Stream other);

// Returns the stream set by cl.stream, which outranks any framework's current stream.
std::optional<cu::Stream>& StreamOverride();

}  // namespace cubin_launcher

#endif  // CUBIN_LAUNCHER_DEVICE_H_

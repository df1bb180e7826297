// Declares Module, a CUBIN that is loaded at most once per process, and Kernel, one of its kernels.
#ifndef CUBIN_LAUNCHER_KERNEL_H_
#define CUBIN_LAUNCHER_KERNEL_H_

#include <atomic>
#include <mutex>
#include <string>
#include <string_view>

#include "device.h"

namespace cubin_launcher {

// All kernels of one CUBIN share its module, and so its variables.
class Module {
 public:
  // `digest` identifies `image`. Like a kernel, a module lives as long as the process.
  static Module* Intern(std::string_view digest, std::string_view image);

  cu::Library Load(std::string_view subject);

  // Returns the address of a variable in the current context.
  uint64_t AddressOf(const std::string& symbol);

 private:
  explicit Module(std::string_view image) : image_(image) {}

  std::string image_;  // This is a copy, since the driver's lazy loading may read it at any time.
  std::mutex mutex_;
  cu::Library library_ = nullptr;
};

class Kernel {
 public:
  struct Limits {
    int max_threads;
    int static_shared_bytes;
  };

  // `digest` identifies `image`. The kernel lives as long as the process, because a captured graph
  // may launch it after every plan that named it is gone.
  static Kernel* Intern(std::string_view digest, std::string_view name, std::string_view symbol,
                        std::string_view image);

  // Makes the kernel ready for a launch of this size, or throws. A context must be current.
  void Prepare(const Device& device, int64_t threads, int64_t shared_bytes, int cluster_size);

  const std::string& name() const { return name_; }

  // Returns the function to launch, once the kernel is prepared. Outside the context that loaded
  // it, this is the cu::Kernel, which the driver also takes and then looks the function up.
  cu::Function FunctionIn(const Device& device, uint64_t context) const {
    const OnDevice& here = devices_[device.ordinal];
    return context == here.context ? here.function : reinterpret_cast<cu::Function>(handle_);
  }

  cu::Function FunctionInCurrentContext() const;

 private:
  enum Readiness : uint8_t { kLoaded = 1, kLargeShared = 2, kLargeCluster = 4 };

  struct OnDevice {
    std::atomic<uint8_t> readiness{0};
    Limits limits;
    uint64_t context;  // The context that loaded the kernel, where `function` is valid.
    cu::Function function;
  };

  Kernel(std::string_view name, std::string_view symbol, Module* module)
      : name_(name), symbol_(symbol), module_(module) {}

  void Load(const Device& device, OnDevice& here);
  void GetReady(const Device& device, Readiness step);

  std::string name_;
  std::string symbol_;
  Module* module_;
  std::mutex mutex_;
  cu::Kernel handle_ = nullptr;
  OnDevice devices_[kMaxDevices];
};

}  // namespace cubin_launcher

#endif  // CUBIN_LAUNCHER_KERNEL_H_

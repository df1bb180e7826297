#include "kernel.h"

#include <pthread.h>

#include <unordered_map>

#include "error.h"

namespace cubin_launcher {
namespace {

constexpr int kDefaultSharedBytes = 48 * 1024;
constexpr int kPortableClusterSize = 8;

// Returns the one object under this key. `make` runs if there is none yet.
template <typename Object, typename Make>
Object* Interned(const std::string& key, Make make) {
  static std::mutex mutex;
  // A fork takes the lock first, since a child would wait forever for one that another thread held.
  [[maybe_unused]] static const int registered =
      pthread_atfork([] { mutex.lock(); }, [] { mutex.unlock(); }, [] { mutex.unlock(); });
  static auto& objects = *new std::unordered_map<std::string, Object*>;
  std::lock_guard lock(mutex);
  Object*& object = objects[key];
  return object != nullptr ? object : object = make();
}

}  // namespace

Module* Module::Intern(std::string_view digest, std::string_view image) {
  return Interned<Module>(std::string(digest), [&] { return new Module(image); });
}

cu::Library Module::Load(std::string_view subject) {
  std::lock_guard lock(mutex_);
  if (library_ == nullptr) {
    cu::Library library;
    CUBIN_LAUNCHER_CALL(subject, cuLibraryLoadData, &library, image_.data(), nullptr, nullptr, 0,
                        nullptr, nullptr, 0);
    library_ = library;
  }
  return library_;
}

uint64_t Module::AddressOf(const std::string& symbol) {
  uint64_t address;
  if (GetDriver().cuLibraryGetManaged(&address, nullptr, Load(symbol), symbol.c_str()) != 0) {
    CUBIN_LAUNCHER_CALL(symbol, cuLibraryGetGlobal, &address, nullptr, Load(symbol),
                        symbol.c_str());
  }
  return address;
}

Kernel* Kernel::Intern(std::string_view digest, std::string_view name, std::string_view symbol,
                       std::string_view image) {
  Module* module = Module::Intern(digest, image);
  return Interned<Kernel>(std::string(digest).append(symbol).append(":").append(name),
                          [&] { return new Kernel(name, symbol, module); });
}

void Kernel::Prepare(const Device& device, int64_t threads, int64_t shared_bytes,
                     int cluster_size) {
  OnDevice& here = devices_[device.ordinal];
  const uint8_t readiness = here.readiness.load(std::memory_order_acquire);
  if (!(readiness & kLoaded)) GetReady(device, kLoaded);

  const Limits& limits = here.limits;
  if (threads > limits.max_threads) {
    Throw("ValueError", name_, "(): a block may have at most ", limits.max_threads,
          " threads, given the kernel's registers and launch bounds, got ", threads,
          "; use a smaller block");
  }
  if (shared_bytes > device.max_shared_bytes - limits.static_shared_bytes) {
    Throw("ValueError", name_, "(): shared memory may be at most ", device.max_shared_bytes,
          " bytes on ", device.name, ", got ", shared_bytes, " dynamic and ",
          limits.static_shared_bytes, " static; use smaller tiles or fewer stages");
  }
  const bool large_shared = shared_bytes + limits.static_shared_bytes > kDefaultSharedBytes;
  if (large_shared && !(readiness & kLargeShared)) GetReady(device, kLargeShared);
  if (cluster_size > kPortableClusterSize && !(readiness & kLargeCluster)) {
    GetReady(device, kLargeCluster);
  }
}

cu::Function Kernel::FunctionInCurrentContext() const {
  cu::Function function;
  CUBIN_LAUNCHER_CALL(name_, cuKernelGetFunction, &function, handle_);
  return function;
}

void Kernel::Load(const Device& device, OnDevice& here) {
  if (handle_ == nullptr) {
    cu::Kernel handle;
    CUBIN_LAUNCHER_CALL(name_, cuLibraryGetKernel, &handle, module_->Load(name_), symbol_.c_str());
    handle_ = handle;
  }
  // Forces the lazy load, so that a bad image fails before the first launch of a plan.
  here.function = FunctionInCurrentContext();
  here.context = ContextScope(device, name_).id();
  Limits& limits = here.limits;
  CUBIN_LAUNCHER_CALL(name_, cuKernelGetAttribute, &limits.max_threads,
                      cu::KernelAttribute::kMaxThreadsPerBlock, handle_, device.handle);
  CUBIN_LAUNCHER_CALL(name_, cuKernelGetAttribute, &limits.static_shared_bytes,
                      cu::KernelAttribute::kSharedSizeBytes, handle_, device.handle);
}

[[gnu::noinline]] void Kernel::GetReady(const Device& device, Readiness step) {
  std::lock_guard lock(mutex_);
  OnDevice& here = devices_[device.ordinal];
  if (here.readiness & step) return;
  switch (step) {
    case kLoaded:
      Load(device, here);
      break;
    case kLargeShared:
      CUBIN_LAUNCHER_CALL(name_, cuKernelSetCacheConfig, handle_, cu::kCachePreferShared,
                          device.handle);
      CUBIN_LAUNCHER_CALL(
          name_, cuKernelSetAttribute, cu::KernelAttribute::kMaxDynamicSharedSizeBytes,
          device.max_shared_bytes - here.limits.static_shared_bytes, handle_, device.handle);
      break;
    case kLargeCluster:
      CUBIN_LAUNCHER_CALL(name_, cuKernelSetAttribute,
                          cu::KernelAttribute::kNonPortableClusterSizeAllowed, 1, handle_,
                          device.handle);
      break;
  }
  here.readiness |= step;
}

}  // namespace cubin_launcher

// Declares the part of the CUDA driver API that the runtime uses, so that building needs no
// toolkit. The driver is opened on first use, so that loading needs no driver.
#ifndef CUBIN_LAUNCHER_DRIVER_H_
#define CUBIN_LAUNCHER_DRIVER_H_

#include <cstddef>
#include <cstdint>
#include <string_view>

namespace cubin_launcher {
namespace cu {

using Result = int;
using Context = struct OpaqueContext*;
using Library = struct OpaqueLibrary*;
using Kernel = struct OpaqueKernel*;
using Function = struct OpaqueFunction*;
using Graph = struct OpaqueGraph*;
using GraphExec = struct OpaqueGraphExec*;
using GraphNode = struct OpaqueGraphNode*;
using Event = struct OpaqueEvent*;
using GreenContext = struct OpaqueGreenContext*;
using Stream = void*;

enum class DeviceAttribute {
  kMultiprocessorCount = 16,
  kComputeCapabilityMajor = 75,
  kComputeCapabilityMinor = 76,
  kMaxSharedMemoryPerBlockOptin = 97,
};

enum class KernelAttribute {
  kMaxThreadsPerBlock = 0,
  kSharedSizeBytes = 1,
  kMaxDynamicSharedSizeBytes = 8,
  kNonPortableClusterSizeAllowed = 14,
};

enum class PointerAttribute {
  kMemoryType = 2,
  kDevicePointer = 3,
  kDeviceOrdinal = 9,
};

enum class LaunchAttributeId {
  kCooperative = 2,
  kClusterDimension = 4,
  kClusterSchedulingPolicy = 5,
  kProgrammaticStreamSerialization = 6,
};

constexpr int kCachePreferShared = 1;
constexpr int kCaptureModeRelaxed = 2;
constexpr unsigned kClusterSchedulingSpread = 1;
constexpr unsigned kEventWithoutTiming = 2;
constexpr unsigned kMemoryTypeHost = 1;

struct LaunchAttribute {
  LaunchAttributeId id;
  alignas(8) unsigned value[16];
};

struct Geometry {
  unsigned grid[3];
  unsigned block[3];
  unsigned shared_bytes;

  bool operator==(const Geometry&) const = default;
};

struct LaunchConfig {
  Geometry geometry;
  Stream stream;
  const LaunchAttribute* attributes;
  unsigned attribute_count;
};

struct KernelNodeParameters {
  Function function;
  Geometry geometry;
  void** parameters;
  void* unused[3] = {};
};

struct alignas(128) TensorMap {
  uint64_t words[16];
};

}  // namespace cu

// clang-format off
#define CUBIN_LAUNCHER_DRIVER_CALLS(X)                                                             \
  X(cuInit, "", unsigned)                                                                          \
  X(cuDriverGetVersion, "", int*)                                                                  \
  X(cuGetErrorName, "", cu::Result, const char**)                                                  \
  X(cuDeviceGet, "", int*, int)                                                                    \
  X(cuDeviceGetAttribute, "", int*, cu::DeviceAttribute, int)                                      \
  X(cuDeviceGetName, "", char*, int, int)                                                          \
  X(cuDevicePrimaryCtxRetain, "", cu::Context*, int)                                               \
  X(cuCtxGetCurrent, "", cu::Context*)                                                             \
  X(cuCtxGetId, "", cu::Context, unsigned long long*)                                              \
  X(cuCtxGetDevice, "", int*)                                                                      \
  X(cuCtxPushCurrent, "_v2", cu::Context)                                                          \
  X(cuCtxPopCurrent, "_v2", cu::Context*)                                                          \
  X(cuLibraryLoadData, "", cu::Library*, const void*, void*, void**, unsigned, void*, void**,      \
    unsigned)                                                                                      \
  X(cuLibraryGetKernel, "", cu::Kernel*, cu::Library, const char*)                                 \
  X(cuLibraryGetGlobal, "", uint64_t*, size_t*, cu::Library, const char*) \
  X(cuLibraryGetManaged, "", uint64_t*, size_t*, cu::Library, const char*) \
  X(cuKernelGetFunction, "", cu::Function*, cu::Kernel)                                            \
  X(cuKernelGetAttribute, "", int*, cu::KernelAttribute, cu::Kernel, int)                          \
  X(cuKernelSetAttribute, "", cu::KernelAttribute, int, cu::Kernel, int)                           \
  X(cuKernelSetCacheConfig, "", cu::Kernel, int, int)                                              \
  X(cuLaunchKernelEx, "", const cu::LaunchConfig*, cu::Function, void**, void**)                   \
  X(cuMemAllocAsync, "", void**, size_t, cu::Stream)                                               \
  X(cuMemFreeAsync, "", void*, cu::Stream)                                                         \
  X(cuMemsetD8Async, "", uint64_t, unsigned char, size_t, cu::Stream)                              \
  X(cuMemcpyDtoDAsync, "_v2", uint64_t, uint64_t, size_t, cu::Stream)                              \
  X(cuMemGetAddressRange, "_v2", uint64_t*, uint64_t*, uint64_t)                                   \
  X(cuPointerGetAttribute, "", void*, cu::PointerAttribute, uint64_t)                              \
  X(cuEventCreate, "", cu::Event*, unsigned)                                                       \
  X(cuEventRecord, "", cu::Event, cu::Stream)                                                      \
  X(cuEventDestroy, "_v2", cu::Event)                                                              \
  X(cuStreamWaitEvent, "", cu::Stream, cu::Event, unsigned)                                        \
  X(cuStreamIsCapturing, "", cu::Stream, int*)                                                     \
  X(cuStreamGetId, "", cu::Stream, unsigned long long*)                                            \
  X(cuThreadExchangeStreamCaptureMode, "", int*)                                                   \
  X(cuGraphCreate, "", cu::Graph*, unsigned)                                                       \
  X(cuGraphAddKernelNode, "_v2", cu::GraphNode*, cu::Graph, const cu::GraphNode*, size_t,          \
    const cu::KernelNodeParameters*)                                                               \
  X(cuGraphKernelNodeSetAttribute, "", cu::GraphNode, cu::LaunchAttributeId, const unsigned*)      \
  X(cuGraphInstantiateWithFlags, "", cu::GraphExec*, cu::Graph, unsigned long long)                \
  X(cuGraphExecKernelNodeSetParams, "_v2", cu::GraphExec, cu::GraphNode,                           \
    const cu::KernelNodeParameters*)                                                               \
  X(cuGraphLaunch, "", cu::GraphExec, cu::Stream)                                                  \
  X(cuGraphExecDestroy, "", cu::GraphExec)                                                         \
  X(cuGraphDestroy, "", cu::Graph)                                                                 \
  X(cuTensorMapEncodeTiled, "", cu::TensorMap*, int, uint32_t, void*, const uint64_t*,             \
    const uint64_t*, const uint32_t*, const uint32_t*, int, int, int, int)
// clang-format on

struct Driver {
#define CUBIN_LAUNCHER_DECLARE(name, suffix, ...) cu::Result (*name)(__VA_ARGS__);
  CUBIN_LAUNCHER_DRIVER_CALLS(CUBIN_LAUNCHER_DECLARE)
#undef CUBIN_LAUNCHER_DECLARE
  // Null before CUDA 12.4, which brought green contexts.
  cu::Result (*cuStreamGetGreenCtx)(cu::Stream, cu::GreenContext*);
  int version;
};

// Opens and initialises the driver. A failure throws DriverError, and the next call tries again.
const Driver& GetDriver(std::string_view subject = "the driver");

[[noreturn]] void ThrowDriverError(const Driver& driver, const char* call, cu::Result result,
                                   std::string_view subject);

// Makes a driver call on behalf of `subject`, the kernel or function that an error should name.
#define CUBIN_LAUNCHER_CALL(subject, name, ...)                      \
  do {                                                               \
    const Driver& driver_ = GetDriver(subject);                      \
    if (cu::Result result_ = driver_.name(__VA_ARGS__)) [[unlikely]] \
      ThrowDriverError(driver_, #name, result_, subject);            \
  } while (false)

}  // namespace cubin_launcher

#endif  // CUBIN_LAUNCHER_DRIVER_H_

// A libcuda.so.1 that checks and records calls but runs nothing. It has two devices.
// Built against NVIDIA's own cuda.h, so it also checks the runtime's declarations of the driver.
#include <elf.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <sstream>

#include "state.h"

using namespace fake;

namespace {

constexpr int kDevices = 2;
constexpr int kMaxShared = 227 * 1024;

// A C++ host has no other way to show what it launched.
[[gnu::destructor]] void WriteLog() {
  if (const char* path = std::getenv("FAKE_CUDA_LOG")) std::ofstream(path) << state.launches;
}

CUctx_st primaries[kDevices] = {{0}, {1}};

int Capability() {
  static const char* named = std::getenv("FAKE_CUDA_CAPABILITY");
  return named ? std::atoi(named) : 90;
}

template <typename T>
T Read(const char* at) {
  T value;
  std::memcpy(&value, at, sizeof(T));
  return value;
}

std::string_view Section(const char* image, const std::string& name) {
  const auto header = Read<Elf64_Ehdr>(image);
  auto section = [&](int i) {
    return Read<Elf64_Shdr>(image + header.e_shoff + i * sizeof(Elf64_Shdr));
  };
  for (int i = 0; i < header.e_shnum; ++i) {
    if (name == image + section(header.e_shstrndx).sh_offset + section(i).sh_name) {
      return {image + section(i).sh_offset, section(i).sh_size};
    }
  }
  return {};
}

void ReadKernelInfo(std::string_view info, CUkern_st& kernel) {
  for (const char* at = info.begin(); at < info.end(); at += 4) {
    if (at[0] != 4) continue;
    const char* payload = at + 4;
    if (at[1] == 0x17 || at[1] == 0x45) {
      const auto word = Read<uint32_t>(payload + 8);
      kernel.parameter_sizes[Read<uint16_t>(payload + 4)] =
          at[1] == 0x17 ? word >> 18 : word & 0xffff;
    } else if (at[1] == 0x05) {
      kernel.max_threads = Read<int>(payload) * Read<int>(payload + 4) * Read<int>(payload + 8);
    }
    at += Read<uint16_t>(at + 2);
  }
}

void WriteHex(std::ostream& out, const void* data, size_t size) {
  out << '"';
  for (unsigned char byte : std::string_view(static_cast<const char*>(data), size)) {
    out << "0123456789abcdef"[byte >> 4] << "0123456789abcdef"[byte & 15];
  }
  out << '"';
}

void Record(const CUlaunchConfig& config, const CUkern_st& kernel, void** parameters, int graph) {
  std::ostringstream out;
  const std::string_view code = kernel.image ? Section(kernel.image, ".text." + kernel.symbol) : "";
  out << "{\"symbol\": \"" << kernel.symbol << "\", \"device\": " << contexts.back()->device
      << ", \"context\": " << reinterpret_cast<uintptr_t>(contexts.back())
      << ", \"stream\": " << reinterpret_cast<uintptr_t>(config.hStream) << ", \"grid\": ["
      << config.gridDimX << "," << config.gridDimY << "," << config.gridDimZ << "], \"block\": ["
      << config.blockDimX << "," << config.blockDimY << "," << config.blockDimZ
      << "], \"shared\": " << config.sharedMemBytes << ", \"code\": ";
  WriteHex(out, code.data(), code.size());
  out << ", \"attributes\": {";
  for (unsigned i = 0; i < config.numAttrs; ++i) {
    const CUlaunchAttributeValue& value = config.attrs[i].value;
    out << (i ? "," : "");
    switch (config.attrs[i].id) {
      case CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION:
        out << "\"cluster\": [" << value.clusterDim.x << "," << value.clusterDim.y << ","
            << value.clusterDim.z << "]";
        break;
      case CU_LAUNCH_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE:
        out << "\"spread\": "
            << (value.clusterSchedulingPolicyPreference == CU_CLUSTER_SCHEDULING_POLICY_SPREAD);
        break;
      case CU_LAUNCH_ATTRIBUTE_COOPERATIVE:
        out << "\"cooperative\": " << value.cooperative;
        break;
      case CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION:
        out << "\"dependent\": " << value.programmaticStreamSerializationAllowed;
        break;
      default:
        out << "\"unknown\": " << config.attrs[i].id;
    }
  }
  out << "}, \"params\": [";
  for (auto [position, size] : kernel.parameter_sizes) {
    WriteHex(out << (position ? "," : ""), parameters[position], size);
  }
  out << "], \"graph\": " << graph << "}\n";
  const auto capture = state.captures.find(config.hStream);
  (capture == state.captures.end() ? state.launches : capture->second) += out.str();
}

const std::pair<const CUdeviceptr, size_t>* Around(const std::map<CUdeviceptr, size_t>& ranges,
                                                   CUdeviceptr address) {
  auto next = ranges.upper_bound(address);
  if (next == ranges.begin()) return nullptr;
  --next;
  return address < next->first + next->second ? &*next : nullptr;
}

}  // namespace

CUresult fake::Enter(std::string_view call) {
  std::lock_guard lock(state.mutex);
  if (state.is_closed) {
    std::fprintf(stderr, "%s was called during teardown\n", std::string(call).c_str());
    std::_Exit(3);
  }
  auto count = state.counts.find(call);
  if (count == state.counts.end()) count = state.counts.emplace(call, 0).first;
  ++count->second;
  auto failure = state.failures.find(call);
  if (failure == state.failures.end()) return CUDA_SUCCESS;
  const CUresult result = failure->second;
  state.failures.erase(failure);
  return result;
}

const CUkern_st* fake::KernelOf(CUfunction function) {
  const auto [bound, context] = reinterpret_cast<CUkernel>(function)->bound;
  if (bound == nullptr) return reinterpret_cast<CUkernel>(function);
  return context == contexts.back() ? bound : nullptr;
}

CUresult fake::Launch(const CUlaunchConfig& config, CUfunction function, void** parameters,
                      int graph) {
  REQUIRE(!contexts.empty(), INVALID_CONTEXT);
  const int device = contexts.back()->device;
  REQUIRE(KernelOf(function) != nullptr, INVALID_HANDLE);
  const CUkern_st& kernel = *KernelOf(function);
  const int threads = config.blockDimX * config.blockDimY * config.blockDimZ;
  REQUIRE(threads > 0 && threads <= kernel.max_threads, INVALID_VALUE);
  REQUIRE(config.gridDimX - 1 < INT32_MAX, INVALID_VALUE);
  REQUIRE(config.gridDimY - 1 < 65535 && config.gridDimZ - 1 < 65535, INVALID_VALUE);
  REQUIRE(config.sharedMemBytes <= unsigned(kernel.max_dynamic_shared[device]), INVALID_VALUE);
  for (unsigned i = 0; i < config.numAttrs; ++i) {
    if (config.attrs[i].id != CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION) continue;
    const auto [x, y, z] = config.attrs[i].value.clusterDim;
    REQUIRE(x * y * z <= (kernel.large_clusters[device] ? 16u : 8u), INVALID_CLUSTER_SIZE);
    REQUIRE(config.gridDimX % x + config.gridDimY % y + config.gridDimZ % z == 0,
            INVALID_CLUSTER_SIZE);
  }
  if (state.recording) Record(config, kernel, parameters, graph);
  return CUDA_SUCCESS;
}

extern "C" {

// For the tests.

void fake_reset() {
  std::lock_guard lock(state.mutex);
  state.counts.clear();
  state.failures.clear();
  state.launches.clear();
  state.recording = true;
  state.capturing = state.green = reinterpret_cast<CUstream>(-1);
  state.pinned.clear();
}

const char* fake_launches() {
  std::lock_guard lock(state.mutex);
  return (state.report = state.launches).c_str();
}

// Of one call, or of all for "".
int fake_count(const char* call) {
  std::lock_guard lock(state.mutex);
  int total = 0;
  for (const auto& [name, count] : state.counts) total += *call == 0 || name == call ? count : 0;
  return total;
}

void fake_fail_once(const char* call, CUresult result) { state.failures[call] = result; }
// Any later call ends the process with status 3.
void fake_close() { state.is_closed = true; }
void fake_set_recording(bool on) { state.recording = on; }
void fake_set_capturing(CUstream stream) { state.capturing = stream; }
void fake_set_green_stream(CUstream stream) { state.green = stream; }
void fake_pin(CUdeviceptr start, size_t bytes) { state.pinned[start] = bytes; }
CUcontext fake_new_context(int device) { return new CUctx_st{device}; }

size_t fake_allocated_bytes() {
  std::lock_guard lock(state.mutex);
  size_t total = 0;
  for (auto [address, size] : state.allocations) total += size;
  return total;
}

// The driver API.

CUresult cuInit(unsigned) { return Enter("cuInit"); }

CUresult cuDriverGetVersion(int* version) {
  *version = 13000;
  return Enter("cuDriverGetVersion");
}

CUresult cuGetErrorName(CUresult error, const char** name) {
#define NAME(error)                          \
  {                                          \
    CUDA_ERROR_##error, "CUDA_ERROR_" #error \
  }
  static const std::map<CUresult, const char*> names = {NAME(INVALID_VALUE),
                                                        NAME(OUT_OF_MEMORY),
                                                        NAME(NO_DEVICE),
                                                        NAME(INVALID_DEVICE),
                                                        NAME(INVALID_IMAGE),
                                                        NAME(INVALID_CONTEXT),
                                                        NAME(NOT_FOUND),
                                                        NAME(NO_BINARY_FOR_GPU),
                                                        NAME(ILLEGAL_ADDRESS),
                                                        NAME(INVALID_CLUSTER_SIZE),
                                                        NAME(STREAM_CAPTURE_UNSUPPORTED)};
  REQUIRE(names.contains(error), INVALID_VALUE);
  *name = names.at(error);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  ENTER("cuDeviceGet");
  REQUIRE(ordinal < kDevices, INVALID_DEVICE);
  *device = ordinal;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  ENTER("cuDeviceGetAttribute");
  const std::map<CUdevice_attribute, int> known = {
      {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, Capability() / 10},
      {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, Capability() % 10},
      {CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 114},
      {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, kMaxShared}};
  REQUIRE(known.contains(attribute), INVALID_VALUE);
  *value = known.at(attribute);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char* name, int size, CUdevice) {
  std::snprintf(name, size, "Fake GPU");
  return Enter("cuDeviceGetName");
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  *context = &primaries[device];
  return Enter("cuDevicePrimaryCtxRetain");
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = contexts.empty() ? nullptr : contexts.back();
  return Enter("cuCtxGetCurrent");
}

CUresult cuCtxGetId(CUcontext context, unsigned long long* id) {
  *id = reinterpret_cast<uintptr_t>(context);  // Contexts are never freed here.
  return Enter("cuCtxGetId");
}

CUresult cuCtxGetDevice(CUdevice* device) {
  ENTER("cuCtxGetDevice");
  REQUIRE(!contexts.empty(), INVALID_CONTEXT);
  *device = contexts.back()->device;
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  ENTER("cuCtxPushCurrent");
  REQUIRE(context != nullptr, INVALID_CONTEXT);
  contexts.push_back(context);
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  REQUIRE(!contexts.empty(), INVALID_CONTEXT);
  *context = contexts.back();
  contexts.pop_back();
  return Enter("cuCtxPopCurrent");
}

CUresult cuLibraryLoadData(CUlibrary* library, const void* image, CUjit_option*, void**, unsigned,
                           CUlibraryOption*, void**, unsigned) {
  ENTER("cuLibraryLoadData");
  REQUIRE(std::memcmp(image, ELFMAG, SELFMAG) == 0, INVALID_IMAGE);
  *library = new CUlib_st{static_cast<const char*>(image)};
  return CUDA_SUCCESS;
}

CUresult cuLibraryGetKernel(CUkernel* kernel, CUlibrary library, const char* symbol) {
  ENTER("cuLibraryGetKernel");
  const std::string_view info = Section(library->image, std::string(".nv.info.") + symbol);
  REQUIRE(!info.empty(), NOT_FOUND);
  const auto header = Read<Elf64_Ehdr>(library->image);
  *kernel = new CUkern_st;
  (*kernel)->symbol = symbol;
  (*kernel)->image = library->image;
  (*kernel)->capability = (header.e_flags >> (header.e_ident[EI_ABIVERSION] < 8 ? 0 : 8)) & 0xff;
  ReadKernelInfo(info, **kernel);
  return CUDA_SUCCESS;
}

// A variable is host memory, and starts as zeros.
CUresult cuLibraryGetGlobal(CUdeviceptr* address, size_t*, CUlibrary library, const char* symbol) {
  ENTER("cuLibraryGetGlobal");
  REQUIRE(!contexts.empty(), INVALID_CONTEXT);
  const std::string_view table = Section(library->image, ".symtab");
  for (size_t at = 0; at < table.size(); at += sizeof(Elf64_Sym)) {
    const auto entry = Read<Elf64_Sym>(table.data() + at);
    if (std::strcmp(Section(library->image, ".strtab").data() + entry.st_name, symbol) != 0)
      continue;
    std::vector<char>& memory = library->variables[symbol];
    memory.resize(entry.st_size);
    *address = reinterpret_cast<CUdeviceptr>(memory.data());
    return CUDA_SUCCESS;
  }
  return CUDA_ERROR_NOT_FOUND;
}

CUresult cuLibraryGetManaged(CUdeviceptr*, size_t*, CUlibrary, const char*) {
  ENTER("cuLibraryGetManaged");
  return CUDA_ERROR_NOT_FOUND;
}

CUresult cuKernelGetFunction(CUfunction* function, CUkernel kernel) {
  ENTER("cuKernelGetFunction");
  REQUIRE(!contexts.empty(), INVALID_CONTEXT);
  REQUIRE(kernel->capability / 10 == Capability() / 10, NO_BINARY_FOR_GPU);
  *function = reinterpret_cast<CUfunction>(new CUkern_st{.bound = {kernel, contexts.back()}});
  return CUDA_SUCCESS;
}

CUresult cuKernelGetAttribute(int* value, CUfunction_attribute attribute, CUkernel kernel,
                              CUdevice) {
  ENTER("cuKernelGetAttribute");
  const bool is_threads = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK;
  REQUIRE(is_threads || attribute == CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, INVALID_VALUE);
  *value = is_threads ? kernel->max_threads : 0;
  return CUDA_SUCCESS;
}

CUresult cuKernelSetAttribute(CUfunction_attribute attribute, int value, CUkernel kernel,
                              CUdevice device) {
  ENTER("cuKernelSetAttribute");
  if (attribute == CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED) {
    kernel->large_clusters[device] = value;
    return CUDA_SUCCESS;
  }
  REQUIRE(attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, INVALID_VALUE);
  REQUIRE(value <= kMaxShared, INVALID_VALUE);
  kernel->max_dynamic_shared[device] = value;
  return CUDA_SUCCESS;
}

CUresult cuKernelSetCacheConfig(CUkernel, CUfunc_cache config, CUdevice) {
  REQUIRE(config == CU_FUNC_CACHE_PREFER_SHARED, INVALID_VALUE);
  return Enter("cuKernelSetCacheConfig");
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** parameters,
                          void** extra) {
  ENTER("cuLaunchKernelEx");
  REQUIRE(extra == nullptr, INVALID_VALUE);
  return Launch(*config, function, parameters, 0);
}

// Recorded as a launch of "memset" with the address and the count.
CUresult cuMemsetD8Async(CUdeviceptr address, unsigned char value, size_t count, CUstream stream) {
  ENTER("cuMemsetD8Async");
  REQUIRE(!contexts.empty(), INVALID_CONTEXT);
  REQUIRE(address != 0 && value == 0, INVALID_VALUE);
  void* parameters[] = {&address, &count};
  const CUkern_st kernel{.symbol = "memset", .parameter_sizes = {{0, 8}, {1, 8}}};
  if (state.recording) Record({1, 1, 1, 1, 1, 1, 0, stream, nullptr, 0}, kernel, parameters, 0);
  return CUDA_SUCCESS;
}

// Made, and recorded as a launch of "memcpy" with the target, the source and the count.
CUresult cuMemcpyDtoDAsync(CUdeviceptr target, CUdeviceptr source, size_t count, CUstream stream) {
  ENTER("cuMemcpyDtoDAsync");
  REQUIRE(!contexts.empty(), INVALID_CONTEXT);
  std::memcpy(reinterpret_cast<void*>(target), reinterpret_cast<void*>(source), count);
  void* parameters[] = {&target, &source, &count};
  const CUkern_st kernel{.symbol = "memcpy", .parameter_sizes = {{0, 8}, {1, 8}, {2, 8}}};
  if (state.recording) Record({1, 1, 1, 1, 1, 1, 0, stream, nullptr, 0}, kernel, parameters, 0);
  return CUDA_SUCCESS;
}

CUresult cuMemAllocAsync(CUdeviceptr* address, size_t bytes, CUstream) {
  ENTER("cuMemAllocAsync");
  REQUIRE(!contexts.empty(), INVALID_CONTEXT);
  REQUIRE(bytes > 0, INVALID_VALUE);
  *address = reinterpret_cast<CUdeviceptr>(std::aligned_alloc(256, (bytes + 255) / 256 * 256));
  REQUIRE(*address != 0, OUT_OF_MEMORY);
  state.allocations[*address] = bytes;
  return CUDA_SUCCESS;
}

CUresult cuMemFreeAsync(CUdeviceptr address, CUstream) {
  ENTER("cuMemFreeAsync");
  REQUIRE(!contexts.empty(), INVALID_CONTEXT);
  REQUIRE(state.allocations.erase(address) == 1, INVALID_VALUE);
  std::free(reinterpret_cast<void*>(address));
  return CUDA_SUCCESS;
}

// Tests' tensors are in host memory. It counts as pinned where a test has said so, and else as a
// GPU's only where it is this driver's own.
CUresult cuMemGetAddressRange(CUdeviceptr* start, size_t* bytes, CUdeviceptr address) {
  ENTER("cuMemGetAddressRange");
  REQUIRE(!contexts.empty(), INVALID_CONTEXT);
  const auto* found = Around(state.pinned, address);
  if (found == nullptr) found = Around(state.allocations, address);
  REQUIRE(found != nullptr, NOT_FOUND);
  std::tie(*start, *bytes) = *found;
  return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute attribute, CUdeviceptr address) {
  ENTER("cuPointerGetAttribute");
  REQUIRE(!contexts.empty(), INVALID_CONTEXT);
  const bool is_pinned = Around(state.pinned, address) != nullptr;
  // The heap of a Python that is not position-independent is so low that the runtime asks about it.
  void* page = reinterpret_cast<void*>(address & -4096ull);
  const bool is_in_heap = address < 1ull << 33 && msync(page, 1, MS_ASYNC) == 0;
  REQUIRE(is_pinned || is_in_heap || Around(state.allocations, address), INVALID_VALUE);
  if (attribute == CU_POINTER_ATTRIBUTE_DEVICE_POINTER) {
    *static_cast<CUdeviceptr*>(value) = address;
  } else if (attribute == CU_POINTER_ATTRIBUTE_MEMORY_TYPE) {
    *static_cast<unsigned*>(value) = is_pinned ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE;
  } else {
    REQUIRE(attribute == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, INVALID_VALUE);
    *static_cast<int*>(value) = 0;
  }
  return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent* event, unsigned flags) {
  ENTER("cuEventCreate");
  REQUIRE(!contexts.empty() && flags == CU_EVENT_DISABLE_TIMING, INVALID_VALUE);
  *event = new CUevent_st;
  return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  event->stream = stream;
  return Enter("cuEventRecord");
}

// Recorded as a launch of "wait" with the stream that is waited for.
CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned) {
  ENTER("cuStreamWaitEvent");
  void* parameters[] = {&event->stream};
  const CUkern_st kernel{.symbol = "wait", .parameter_sizes = {{0, 8}}};
  if (state.recording) Record({1, 1, 1, 1, 1, 1, 0, stream, nullptr, 0}, kernel, parameters, 0);
  return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent event) {
  delete event;
  return Enter("cuEventDestroy");
}

// The map is the call's arguments, for the tests to read back from the launch.
CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank,
                                void* base, const cuuint64_t* shape, const cuuint64_t* strides,
                                const cuuint32_t* box, const cuuint32_t* element_strides,
                                CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  ENTER("cuTensorMapEncodeTiled");
  REQUIRE(reinterpret_cast<uintptr_t>(map) % 64 == 0, INVALID_VALUE);
  REQUIRE(reinterpret_cast<uintptr_t>(base) % 16 == 0 && rank - 1 < 3, INVALID_VALUE);
  REQUIRE(interleave == CU_TENSOR_MAP_INTERLEAVE_NONE, INVALID_VALUE);
  REQUIRE(promotion == CU_TENSOR_MAP_L2_PROMOTION_L2_128B, INVALID_VALUE);
  uint64_t words[16] = {reinterpret_cast<uintptr_t>(base), rank, type, swizzle, fill};
  for (cuuint32_t i = 0; i < rank; ++i) {
    REQUIRE(shape[i] > 0 && box[i] <= 256 && element_strides[i] == 1, INVALID_VALUE);
    words[5 + i] = shape[i];
    words[8 + i] = i + 1 < rank ? strides[i] : 0;
    words[11 + i] = box[i];
  }
  std::memcpy(map, words, sizeof(words));
  return CUDA_SUCCESS;
}

// Only the C++ hosts use what follows.

CUresult cuCtxSetCurrent(CUcontext context) {
  contexts = {context};
  return Enter("cuCtxSetCurrent");
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) {
  return cuMemAllocAsync(address, bytes, nullptr);
}

CUresult cuMemFree(CUdeviceptr address) { return cuMemFreeAsync(address, nullptr); }

CUresult cuMemcpyHtoDAsync(CUdeviceptr target, const void* source, size_t bytes, CUstream) {
  std::memcpy(reinterpret_cast<void*>(target), source, bytes);
  return Enter("cuMemcpyHtoDAsync");
}

CUresult cuMemcpyDtoHAsync(void* target, CUdeviceptr source, size_t bytes, CUstream) {
  std::memcpy(target, reinterpret_cast<void*>(source), bytes);
  return Enter("cuMemcpyDtoHAsync");
}

CUresult cuStreamCreate(CUstream* stream, unsigned) {
  *stream = new CUstream_st;
  return Enter("cuStreamCreate");
}

CUresult cuStreamSynchronize(CUstream) { return Enter("cuStreamSynchronize"); }
CUresult cuStreamDestroy(CUstream) { return Enter("cuStreamDestroy"); }

}  // extern "C"

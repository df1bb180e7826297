// What the parts of the fake driver share.
#ifndef FAKE_DRIVER_STATE_H_
#define FAKE_DRIVER_STATE_H_

#include <cuda.h>

#include <map>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

struct CUctx_st {
  int device;
};

struct CUlib_st {
  const char* image;
  std::map<std::string, std::vector<char>> variables = {};
};

struct CUstream_st {};

struct CUevent_st {
  CUstream stream = nullptr;
};

struct CUkern_st {
  std::string symbol = {};
  int capability = 0;
  int max_threads = 1024;
  std::map<int, int> parameter_sizes = {};
  int max_dynamic_shared[2] = {48 * 1024, 48 * 1024};
  bool large_clusters[2] = {};
  const char* image = nullptr;
  std::pair<CUkernel, CUcontext> bound = {};  // Set in a CUfunction, which has just one context.
};

namespace fake {

struct State {
  std::recursive_mutex mutex;
  std::map<std::string, int, std::less<>> counts;
  std::map<std::string, CUresult, std::less<>> failures;
  std::map<CUdeviceptr, size_t> allocations;
  std::map<CUdeviceptr, size_t> pinned;
  std::map<CUstream, std::string> captures;  // What each has recorded so far.
  std::string launches;
  std::string report;
  bool recording = true;
  bool is_closed = false;
  CUstream capturing = reinterpret_cast<CUstream>(-1);
  CUstream green = reinterpret_cast<CUstream>(-1);  // The one that is in a green context.
};

inline State& state = *new State;
inline thread_local std::vector<CUcontext> contexts;

// Counts the call, and says whether a test wants it to fail.
CUresult Enter(std::string_view call);

// The kernel behind a function or a kernel handle, or null if it is another context's.
const CUkern_st* KernelOf(CUfunction function);

// Checks a launch and records it, as a part of the graph with this number unless that is 0.
CUresult Launch(const CUlaunchConfig& config, CUfunction function, void** parameters, int graph);

}  // namespace fake

#define ENTER(name)                                       \
  if (CUresult result = fake::Enter(name)) return result; \
  std::lock_guard lock(fake::state.mutex)

#define REQUIRE(condition, error) \
  if (!(condition)) return CUDA_ERROR_##error

#endif  // FAKE_DRIVER_STATE_H_

// Preloaded, to count the calls of malloc, which operator new goes through.
#include <cstddef>

extern "C" {

void* __libc_malloc(size_t size);

thread_local long mallocs __attribute__((tls_model("initial-exec")));

void* malloc(size_t size) noexcept {
  ++mallocs;
  return __libc_malloc(size);
}

long malloc_count() { return mallocs; }
}

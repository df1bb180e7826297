// NVRTC declares size_t and ptrdiff_t itself.
#pragma once

#ifndef NULL
#define NULL 0L
#endif
#undef offsetof  // CCCL's is no constant expression.
#define offsetof(type, member) ((size_t)__INTADDR__(&((type*)0)->member))

// NVRTC declares malloc, free and abs itself.
#pragma once

#include <stddef.h>

#define RAND_MAX 2147483647

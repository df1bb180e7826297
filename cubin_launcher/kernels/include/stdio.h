// NVRTC declares printf itself.
#pragma once

#include <stddef.h>

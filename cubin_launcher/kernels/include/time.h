// NVRTC declares clock itself.
#pragma once

#include <stddef.h>

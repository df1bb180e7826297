// C++ has bool already.
#pragma once

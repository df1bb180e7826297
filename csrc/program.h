// MakeProgram sorts a plan's instructions into the parts of a Program.
#ifndef CUBIN_LAUNCHER_PROGRAM_H_
#define CUBIN_LAUNCHER_PROGRAM_H_

#include "expr.h"

namespace cubin_launcher {

// Both lists write consecutive slots: `own` from `first_slot`, and `outer`, which has run before,
// from 0. Every operand must be an earlier slot of one of them.
Program MakeProgram(int32_t first_slot, std::span<const Instruction> own,
                    std::span<const Instruction> outer);

}  // namespace cubin_launcher

#endif  // CUBIN_LAUNCHER_PROGRAM_H_

// Defines Program, which evaluates expressions over a call's sizes, strides, addresses and scalars.
// It computes what Python computes, or stops; symbolic/expr.py is the reference.
#ifndef CUBIN_LAUNCHER_EXPR_H_
#define CUBIN_LAUNCHER_EXPR_H_

#include <cstdint>
#include <string_view>
#include <vector>

#include "call.h"

namespace cubin_launcher {

// Each row: the operation, its name in a plan, and how many of its operands are slots.
// clang-format off
#define CUBIN_LAUNCHER_OPS(X)                                                                      \
  X(kConst, "const", 0) X(kScalar, "scalar", 0) X(kSize, "size", 0) X(kStride, "stride", 0)        \
  X(kAddress, "address", 0) X(kFact, "fact", 0)                                                    \
  X(kAdd, "add", 2) X(kSub, "sub", 2) X(kMul, "mul", 2) X(kFloorDiv, "floordiv", 2)                \
  X(kMod, "mod", 2) X(kMin, "min", 2) X(kMax, "max", 2) X(kAnd, "and", 2) X(kOr, "or", 2)          \
  X(kXor, "xor", 2) X(kShiftLeft, "lshift", 2) X(kShiftRight, "rshift", 2) X(kPow, "pow", 2)       \
  X(kBitLength, "bit_length", 1) X(kNextPowerOf2, "next_power_of_2", 1)                            \
  X(kFloat, "float", 1) X(kTrunc, "trunc", 1) X(kFloor, "floor", 1) X(kCeil, "ceil", 1)            \
  X(kRound, "round", 1)                                                                            \
  X(kFAdd, "fadd", 2) X(kFSub, "fsub", 2) X(kFMul, "fmul", 2) X(kFDiv, "fdiv", 2)                  \
  X(kFPow, "fpow", 2) X(kFNeg, "fneg", 1) X(kFAbs, "fabs", 1) X(kMath, "math", 1)                  \
  X(kBits, "bits", 1) X(kFloat32, "float32_bits", 1) X(kFloat16, "float16_bits", 1)                \
  X(kBFloat16, "bfloat16_bits", 1)                                                                 \
  X(kEq, "eq", 2) X(kLt, "lt", 2) X(kFEq, "feq", 2) X(kFLt, "flt", 2) X(kFLe, "fle", 2)
// clang-format on

enum class Op : uint8_t {
#define CUBIN_LAUNCHER_ENUMERATE(op, name, arity) op,
  CUBIN_LAUNCHER_OPS(CUBIN_LAUNCHER_ENUMERATE)
#undef CUBIN_LAUNCHER_ENUMERATE
};

struct MathFunction {
  std::string_view name;
  double (*apply)(double);
};

std::span<const MathFunction> MathFunctions();

// Eight bytes that hold an integer, or the bits of a double.
using Slot = int64_t;

struct Instruction {
  Op op;
  int32_t out = 0;
  int32_t a = 0;  // A slot, or the argument's index for an operation that reads the call.
  int32_t b = 0;  // A slot, or a dimension.
  // A constant, a Fact, an index into MathFunctions(), or the outcome that a comparison requires.
  int64_t immediate = 0;
};

// The range, and the bits that must be zero, of a value that a program reads but does not compute.
struct Bounds {
  int32_t slot;
  int64_t low = INT64_MIN;
  int64_t high = INT64_MAX;
  int64_t zero_bits = 0;
};

// The members run in this order. Most of a program is constants, reading the call, and comparing
// the two, which plain loops do several times faster than an instruction each.
struct Program {
  int32_t first_slot = 0;
  std::vector<Slot> initial;
  std::vector<Instruction> reads;
  std::vector<Bounds> bounds;
  std::vector<Instruction> instructions;

  int32_t end_slot() const { return first_slot + static_cast<int32_t>(initial.size()); }
};

// Returns false at the first comparison with the wrong outcome, or at a fault: wherever Python
// would raise or need more than 64 bits.
bool Evaluate(const Program& program, const Call& call, Slot* slots);

}  // namespace cubin_launcher

#endif  // CUBIN_LAUNCHER_EXPR_H_

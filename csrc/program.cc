#include "program.h"

#include <map>
#include <optional>

namespace cubin_launcher {
namespace {

bool IsRead(Op op) { return op >= Op::kScalar && op <= Op::kAddress; }

class ProgramMaker {
 public:
  ProgramMaker(int32_t first_slot, std::span<const Instruction> own,
               std::span<const Instruction> outer)
      : first_slot_(first_slot), own_(own), outer_(outer), is_absorbed_(own.size()) {}

  Program Make() {
    Program program;
    program.first_slot = first_slot_;
    for (const Instruction& instruction : own_) {
      program.initial.push_back(instruction.op == Op::kConst ? instruction.immediate : 0);
      is_absorbed_[instruction.out - first_slot_] = Absorb(instruction);
    }
    for (const Instruction& instruction : own_) {
      if (instruction.op == Op::kConst || is_absorbed_[instruction.out - first_slot_]) continue;
      (IsRead(instruction.op) ? program.reads : program.instructions).push_back(instruction);
    }
    for (const auto& [slot, bounds] : bounds_) program.bounds.push_back(bounds);
    return program;
  }

 private:
  const Instruction& Writer(int32_t slot) const {
    return slot >= first_slot_ ? own_[slot - first_slot_] : outer_[slot];
  }

  std::optional<int64_t> Constant(int32_t slot) const {
    if (Writer(slot).op != Op::kConst) return std::nullopt;
    return Writer(slot).immediate;
  }

  // Returns null for a slot that is not yet written when the bounds are checked.
  Bounds* BoundsOf(int32_t slot) {
    if (slot >= first_slot_ && !IsRead(Writer(slot).op)) return nullptr;
    return &bounds_.try_emplace(slot, Bounds{slot}).first->second;
  }

  bool Narrow(int32_t slot, int64_t low, int64_t high) {
    Bounds* bounds = BoundsOf(slot);
    if (bounds != nullptr) {
      bounds->low = std::max(bounds->low, low);
      bounds->high = std::min(bounds->high, high);
    }
    return bounds != nullptr;
  }

  // Turns `x % 2^k == 0` into a bound. The remainder's slot starts as 0, so the modulo need not run
  // either.
  bool RequireNoRemainder(int32_t slot) {
    const Instruction& mod = Writer(slot);
    if (slot < first_slot_ || mod.op != Op::kMod) return false;
    const int64_t divisor = Constant(mod.b).value_or(0);
    if (divisor <= 0 || !std::has_single_bit<uint64_t>(divisor) || !BoundsOf(mod.a)) return false;
    BoundsOf(mod.a)->zero_bits |= divisor - 1;
    return is_absorbed_[slot - first_slot_] = true;
  }

  bool Absorb(const Instruction& test) {
    if (test.op != Op::kEq && test.op != Op::kLt) return false;
    const std::optional<int64_t> left = Constant(test.a), right = Constant(test.b);
    if (!left && !right) return false;
    const int32_t slot = right ? test.a : test.b;
    const int64_t value = right ? *right : *left;
    const bool outcome = test.immediate != 0;
    if (test.op == Op::kEq) {
      return outcome && ((value == 0 && RequireNoRemainder(slot)) || Narrow(slot, value, value));
    }
    if (!outcome) return right ? Narrow(slot, value, INT64_MAX) : Narrow(slot, INT64_MIN, value);
    if (right) return value > INT64_MIN && Narrow(slot, INT64_MIN, value - 1);
    return value < INT64_MAX && Narrow(slot, value + 1, INT64_MAX);
  }

  int32_t first_slot_;
  std::span<const Instruction> own_;
  std::span<const Instruction> outer_;
  std::vector<bool> is_absorbed_;
  std::map<int32_t, Bounds> bounds_;
};

}  // namespace

Program MakeProgram(int32_t first_slot, std::span<const Instruction> own,
                    std::span<const Instruction> outer) {
  return ProgramMaker(first_slot, own, outer).Make();
}

}  // namespace cubin_launcher

// An Export is a function of a library. It picks a call's overload, or says why none fits.
#ifndef CUBIN_LAUNCHER_LIBRARY_EXPORT_H_
#define CUBIN_LAUNCHER_LIBRARY_EXPORT_H_

#include "../function.h"
#include "overload.h"

namespace cubin_launcher {

class Export final : public Function {
 public:
  Export(std::string name, const Json& json, const Archive& archive);

  const Plan& Select(Frame& frame) override;
  const Plan& SelectDense(Frame& frame) override;

  // Selects the plan for a call whose last arguments are its results and workspace.
  const Plan& SelectInto(Frame& frame) const;

  // Returns the first overload that accepts the arguments, wherever their memory is.
  const Overload& Match(std::span<const Argument> arguments, Results results) const;

  // Adds None for each optional tensor that a call has left out at its end.
  void AddOmitted(Call& call) const {
    while (call.arguments.size() >= required_ && call.arguments.size() < most_) {
      call.Add(Kind::kNone);
    }
  }

  const std::deque<Overload>& overloads() const { return overloads_; }

  [[noreturn]] void ThrowMismatch(std::span<const Argument> arguments, Results results) const;

  // Returns the signatures for a message, each on a new line.
  std::string Signatures() const;

  // What tvm-ffi shows for a form: "type_schema" as JSON, and a description.
  struct About {
    std::string metadata;
    std::string doc;
  };
  const About& about(size_t form) const { return about_.at(form); }

 private:
  const Plan& SelectFor(Results results, Frame& frame) const;
  void CheckFlags(const Overload& overload, const Plan& plan, const Call& call) const;
  [[noreturn]] void ThrowUnusable(const Overload& overload, const Call& call) const;

  std::deque<Overload> overloads_;
  std::vector<About> about_;
  size_t required_ = 0, most_ = 0;  // Both are 0 unless all overloads have as many parameters.
};

}  // namespace cubin_launcher

#endif  // CUBIN_LAUNCHER_LIBRARY_EXPORT_H_

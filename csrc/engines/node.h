// Runs an export as a node of an engine's graph: tensors in, tensors out, numbers fixed. The node's
// outputs are the export's result tensors, then a copy of each input that a plan may write.
#ifndef CUBIN_LAUNCHER_ENGINES_NODE_H_
#define CUBIN_LAUNCHER_ENGINES_NODE_H_

#include "../library/library.h"

namespace cubin_launcher::engines {

inline constexpr char kDigestField[] = "library_digest";

// An export's overloads that share their dtypes, as library/format/engines.py describes them.
struct NodeType {
  struct Tensor {
    DLDataType dtype;
    int engine_dtype;
    bool is_optional;
  };

  // A choice is a kInt or a kText, whichever suits its values, but a node may give either.
  struct Parameter {
    std::string name;
    Kind kind;
    bool is_choice;
  };

  std::string name;
  Export* function;
  std::vector<Parameter> parameters;
  std::vector<Tensor> inputs;
  std::vector<Tensor> outputs;
  std::vector<int32_t> written;  // The positions of parameters that a plan may write.
  std::vector<Json> shapes;      // Each "overload" by index, with its "inputs" and "outputs".
};

struct Catalog {
  std::string name;
  std::string domain;
  std::string digest;           // A hash of the library, by which a model can insist on this build.
  std::vector<NodeType> types;  // The types of one export are adjacent.
};

// Returns the catalog of the archive that this shared library embeds.
const Catalog& TheCatalog();

// Throws for another build's digest, since its node of that name may compute something else.
void CheckDigest(const NodeType& type, std::string_view expected);

[[noreturn]] void ThrowMissingNumber(const NodeType& type, std::string_view name, Kind kind);

// What the engine gives to one run of a node. Memory must be usable on the stream.
class NodeMemory {
 public:
  // Returns the output's memory, or nullopt if the graph has no use for it. In that case, an output
  // that `is_written` goes to Scratch.
  virtual std::optional<void*> Output(size_t index, std::span<const int64_t> shape,
                                      bool is_written) = 0;
  // The engine may reuse this memory on the same stream once RunNode has returned.
  virtual void* Scratch(int64_t bytes) = 0;

 protected:
  ~NodeMemory() = default;
};

// `arguments` has the node's numbers and its inputs, in the order of the parameters.
void RunNode(const NodeType& type, std::span<const Argument> arguments, int ordinal,
             cu::Stream stream, NodeMemory& memory);

}  // namespace cubin_launcher::engines

#endif  // CUBIN_LAUNCHER_ENGINES_NODE_H_

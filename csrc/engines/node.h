// An export as a node of an inference engine's graph: tensors in, tensors out, numbers fixed.
// Its outputs are the export's result tensors, then a copy of each input that a plan may write.
#ifndef CUBIN_LAUNCHER_ENGINES_NODE_H_
#define CUBIN_LAUNCHER_ENGINES_NODE_H_

#include "../library/library.h"

namespace cubin_launcher::engines {

inline constexpr char kDigestField[] = "library_digest";

// The overloads of one export that have the same dtypes, as library/format/engines.py describes them.
struct NodeType {
  struct Tensor {
    DLDataType dtype;
    int engine_dtype;
  };

  std::string name;
  Export* function;
  std::vector<std::pair<std::string, Kind>> parameters;
  std::vector<Tensor> inputs;
  std::vector<Tensor> outputs;
  std::vector<int32_t> written;  // Positions of parameters.
  std::vector<Json> shapes;      // For each overload, those of its "inputs" and "outputs".
};

struct Catalog {
  std::string name;
  std::string domain;
  std::string digest;  // Of the library's contents, by which a model can insist on this build.
  std::vector<NodeType> types;  // Those of one export are together.
};

// Of the archive that this shared library embeds.
const Catalog& TheCatalog();

// Another build's node of the same name may compute something else.
void CheckDigest(const NodeType& type, std::string_view expected);

[[noreturn]] void ThrowMissingNumber(const NodeType& type, std::string_view name, Kind kind);

// What the engine gives to one run of a node. Memory must be usable on the stream.
class NodeMemory {
 public:
  // None if the graph has no use for that output. With `is_written`, Scratch is then asked.
  virtual std::optional<void*> Output(size_t index, std::span<const int64_t> shape,
                                      bool is_written) = 0;
  // It may be given out again, on the same stream, once Run has returned.
  virtual void* Scratch(int64_t bytes) = 0;

 protected:
  ~NodeMemory() = default;
};

// `arguments` has the node's numbers and its inputs, in the order of the parameters.
void RunNode(const NodeType& type, std::span<const Argument> arguments, int ordinal,
             cu::Stream stream, NodeMemory& memory);

}  // namespace cubin_launcher::engines

#endif  // CUBIN_LAUNCHER_ENGINES_NODE_H_

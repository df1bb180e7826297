#include "executor.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "error.h"

namespace cubin_launcher {
namespace {

constexpr int64_t kMaxGrid[] = {INT32_MAX, 65535, 65535};
constexpr int64_t kMaxWorkspaceBytes = int64_t{1} << 62;
// The driver clears up to this many bytes from its own queue, in a quarter of a launch's time.
constexpr uint64_t kMaxBytesToClearDirectly = 1024;
// A graph needs all its memory at once. A call that needs more than this keeps the GPU too busy to
// gain from one.
constexpr int64_t kWorkspaceAllowedForGraphs = 16 << 20;

// This is a plain pointer, so that reading it needs no check that it was constructed.
thread_local Frame* idle_frames = nullptr;

[[gnu::noinline]] Frame* NewFrame() {
  struct Owner {
    ~Owner() { idle_frames = nullptr; }
    std::vector<std::unique_ptr<Frame>> frames;
  };
  static thread_local Owner owner;
  return owner.frames.emplace_back(std::make_unique<Frame>()).get();
}

template <typename T>
void GrowTo(std::vector<T>& items, size_t size) {
  if (items.size() < size) items.resize(size);
}

bool MatchesOne(const Input& input, const Argument& argument) {
  if (input.kind != argument.kind || input.tag != argument.tag) return false;
  switch (input.kind) {
    case Kind::kInt:
    case Kind::kUnsigned:
    case Kind::kFloat:
      return true;
    case Kind::kTensor:
      return input.value == argument.value && input.rank == argument.tensor.ndim &&
             input.dtype == PackDType(argument.tensor.dtype);
    case Kind::kText:
    case Kind::kBytes:
      return input.value == static_cast<int64_t>(argument.data.size()) &&
             (!input.data || *input.data == argument.data);
    default:
      return input.value == argument.value;
  }
}

// The product fits in 63 bits once CheckGrid has passed.
int64_t BlockCount(const Launch& launch, const Slot* slots) {
  return slots[launch.grid[0]] * slots[launch.grid[1]] * slots[launch.grid[2]];
}

void CheckGrid(const Launch& launch, const Slot* slots) {
  for (int axis = 0; axis < 3; ++axis) {
    const int64_t size = slots[launch.grid[axis]];
    if (size < 0 || size > kMaxGrid[axis]) {
      Throw("ValueError", launch.kernel->name(), "(): grid axis ", "xyz"[axis],
            " must be from 0 to ", kMaxGrid[axis], ", got ", size,
            size < 0 ? "; check how the grid is computed" : "; give each block more work",
            size > 0 && axis > 0 ? " or move this size to axis x" : "");
    }
  }
}

int64_t ScratchBytes(const Launch& launch, const Slot* slots) {
  int64_t bytes;
  if (__builtin_mul_overflow(BlockCount(launch, slots), launch.scratch_bytes_per_block, &bytes)) {
    Throw("ValueError", launch.kernel->name(),
          "(): the grid's scratch memory exceeds 2^63 bytes; use a smaller grid");
  }
  return bytes;
}

class Runner {
 public:
  Runner(const Plan& plan, Frame& frame)
      : plan_(plan), frame_(frame), call_(frame.call), slots_(frame.slots.data()) {}

  void Run() {
    frame_.addresses.assign(plan_.inputs.size() + plan_.buffers.size(), kUnallocated);
    InContext([&] {
      const int64_t allowed = call_.uses_graphs ? kWorkspaceAllowedForGraphs : INT64_MIN;
      if (slots_[plan_.workspace_bytes] > std::max(slots_[plan_.workspace_budget], allowed) ||
          call_.frees_inputs) {
        return SendPiecewise();
      }
      // Allocate before any launch: once for all the temporaries, and once for each result.
      const uint64_t workspace = AllocateWorkspace(slots_[plan_.workspace_bytes]);
      for (size_t i = 0; i < plan_.buffers.size(); ++i) {
        if (!plan_.buffers[i].workspace_offset) AllocateBuffer(i);
      }
      SendPacked(workspace);
    });
  }

  void RunOn(uint64_t workspace) {
    scratch_ = workspace + slots_[plan_.workspace_bytes];
    InContext([&] { SendPacked(workspace); });
  }

 private:
  static constexpr uint64_t kUnallocated = ~uint64_t{0};

  template <typename SendSteps>
  void InContext(SendSteps send_steps) {
    ContextScope context(*call_.device, plan_.name);
    context_ = context.id();
    PrepareKernels();
    if (frame_.words.size() < plan_.max_parameters) {
      frame_.words.resize(plan_.max_parameters);
      frame_.parameters.resize(plan_.max_parameters);
    }
    GrowTo(frame_.tensor_maps, plan_.max_tensor_maps);
    for (size_t i = 0; i < plan_.inputs.size(); ++i) {
      frame_.addresses[i] = AddressOf(call_.arguments[i].tensor);
    }
    send_steps();
    context.Leave();
  }

  void SendPacked(uint64_t workspace) {
    for (size_t i = 0; i < plan_.buffers.size(); ++i) {
      if (auto offset = plan_.buffers[i].workspace_offset)
        BufferAddress(i) = workspace + slots_[*offset];
    }
    if (call_.uses_graphs && SendAsGraph()) return;
    for (const Variant* variant : frame_.variants) SendAll(*variant);
  }

  [[gnu::noinline]] bool SendAsGraph() {
    frame_.nodes.clear();
    // A dependent launch overlaps the kernel before it, which may be outside the call.
    bool is_dependent = false;
    ForEachLaunch([&](const Launch& launch) {
      frame_.nodes.push_back({launch.kernel, GeometryOf(launch), launch.attribute_bits});
      is_dependent |= launch.is_dependent;
    });
    if (frame_.nodes.empty() || is_dependent) return false;
    if (call_.host != nullptr) call_.host->Launching();
    GraphLease graph(context_, call_.stream, frame_.nodes, plan_.name);
    if (!graph) return false;
    ForEachLaunch([&](const Launch& launch) {
      const size_t words = launch.has_long_parameters ? 0 : launch.parameters.size();
      graph.Write(launch, Pack(launch), {frame_.words.data(), words});
    });
    graph.Send();
    return true;
  }

  template <typename Action>
  void ForEachLaunch(Action action) const {
    for (const Variant* variant : frame_.variants) {
      for (const Launch& launch : variant->launches) {
        if (BlockCount(launch, slots_) != 0) action(launch);
      }
    }
  }

  // Holds each buffer only while steps use it, because holding all would exceed eager's peak.
  void SendPiecewise() {
    AllocateWorkspace(0);
    for (size_t i = 0; i < plan_.steps.size(); ++i) {
      for (int32_t buffer : plan_.steps[i].first_used) AllocateBuffer(buffer);
      SendAll(*frame_.variants[i]);
      for (int32_t buffer : plan_.steps[i].last_used) call_.host->Release(buffer);
      if (call_.frees_inputs) call_.host->FreeInputsAfter(i);
    }
    for (size_t i = 0; i < plan_.buffers.size(); ++i) {
      if (BufferAddress(i) == kUnallocated) AllocateBuffer(i);
    }
  }

  void PrepareKernels() {
    for (const Variant* variant : frame_.variants) {
      for (const Launch& launch : variant->launches) {
        const auto& [x, y, z] = launch.block;
        launch.kernel->Prepare(*call_.device, slots_[x] * slots_[y] * slots_[z],
                               slots_[launch.shared_bytes], launch.cluster_size);
      }
    }
  }

  uint64_t& BufferAddress(size_t index) { return frame_.addresses[plan_.inputs.size() + index]; }

  uint64_t Allocate(size_t index, const Layout& layout) {
    const uint64_t address = call_.host->Allocate(static_cast<int>(index), layout);
    if (address & (plan_.buffer_alignment - 1)) {
      Throw("ValueError", plan_.name, "(): the allocator must return memory aligned to ",
            plan_.buffer_alignment, " bytes, got address ", address, "; use another allocator");
    }
    return address;
  }

  void AllocateBuffer(size_t index) {
    BufferAddress(index) = Allocate(index, frame_.Concretize(plan_.buffers[index].layout));
  }

  // The kernels' scratch memory follows the temporaries.
  uint64_t AllocateWorkspace(int64_t temporary_bytes) {
    const int64_t bytes =
        temporary_bytes + frame_.scratch_bytes + (frame_.scratch_bytes ? kMaxAlignment : 0);
    if (bytes == 0) return 0;
    const int64_t stride = 1;
    const uint64_t workspace = Allocate(plan_.buffers.size(), {kByte, {&bytes, 1}, {&stride, 1}});
    scratch_ = Aligned(workspace + temporary_bytes);
    return workspace;
  }

  uint64_t Address(const Pointer& pointer) const {
    return frame_.addresses[pointer.storage] + slots_[pointer.byte_offset];
  }

  void SendAll(const Variant& variant) {
    for (const Launch& launch : variant.launches) {
      if (BlockCount(launch, slots_) != 0) Send(launch);
    }
  }

  void Send(const Launch& launch) {
    if (call_.host != nullptr) call_.host->Launching();
    if (const auto& clearing = launch.clearing;
        clearing && static_cast<uint64_t>(slots_[clearing->bytes]) <= kMaxBytesToClearDirectly) {
      CUBIN_LAUNCHER_CALL(plan_.name, cuMemsetD8Async, Address(clearing->start), 0,
                          slots_[clearing->bytes], call_.stream);
      return;
    }
    const cu::LaunchConfig config{GeometryOf(launch), call_.stream, launch.attributes.data(),
                                  static_cast<unsigned>(launch.attributes.size())};
    CUBIN_LAUNCHER_CALL(launch.kernel->name(), cuLaunchKernelEx, &config,
                        launch.kernel->FunctionIn(*call_.device, context_), Pack(launch), nullptr);
  }

  cu::Geometry GeometryOf(const Launch& launch) const {
    cu::Geometry geometry;
    for (int axis = 0; axis < 3; ++axis) {
      geometry.grid[axis] = static_cast<unsigned>(slots_[launch.grid[axis]]);
      geometry.block[axis] = static_cast<unsigned>(slots_[launch.block[axis]]);
    }
    geometry.shared_bytes = static_cast<unsigned>(slots_[launch.shared_bytes]);
    return geometry;
  }

  void** Pack(const Launch& launch) {
    void** parameter = frame_.parameters.data();
    uint64_t* word = frame_.words.data();
    for (const Parameter& source : launch.parameters) {
      *parameter++ = const_cast<void*>(Locate(launch, source, *word++));
    }
    return frame_.parameters.data();
  }

  // The driver copies each parameter to the offset in the CUBIN's own table. A narrow scalar needs
  // no packing: it is the low end of its word.
  const void* Locate(const Launch& launch, const Parameter& parameter, uint64_t& word) {
    static_assert(std::endian::native == std::endian::little);
    // These come first, because a jump through a table is mispredicted after the driver has run.
    if (parameter.source == Parameter::Source::kPointer)
      return &(word = Address(parameter.pointer));
    if (parameter.source == Parameter::Source::kSlot) return &(word = slots_[parameter.index]);
    switch (parameter.source) {
      case Parameter::Source::kScratch:
        return &(word = scratch_);
      case Parameter::Source::kScratchPart:
        return &(word = scratch_ + parameter.index);
      case Parameter::Source::kStruct:
        return Build(launch, launch.structs[parameter.index]);
      case Parameter::Source::kTensorMap:
        Encode(launch, launch.tensor_maps[parameter.index], frame_.tensor_maps[parameter.index]);
        return &frame_.tensor_maps[parameter.index];
      case Parameter::Source::kArgument:
        return call_.arguments[parameter.index].data.data();
      default:
        return launch.literals[parameter.index].data();
    }
  }

  [[gnu::noinline]] const void* Build(const Launch& launch, const Struct& layout) {
    GrowTo(frame_.struct_bytes, plan_.max_struct_bytes);
    char* bytes = frame_.struct_bytes.data() + layout.start;
    std::memset(bytes, 0, layout.size);
    for (const Struct::Piece& piece : layout.pieces) {
      uint64_t word;
      std::memcpy(bytes + piece.offset, Locate(launch, piece.value, word), piece.size);
    }
    return bytes;
  }

  [[gnu::noinline]] void Encode(const Launch& launch, const TensorMap& map,
                                cu::TensorMap& encoded) const {
    constexpr uint32_t kElementStrides[kMaxTensorMapRank] = {1, 1, 1, 1, 1};
    constexpr int kNoInterleave = 0;
    constexpr int kPromoteL2By128Bytes = 2;
    uint64_t shape[kMaxTensorMapRank];
    uint64_t strides[kMaxTensorMapRank] = {};
    uint64_t last_byte = 0;
    for (size_t i = 0; i < map.shape.size(); ++i) {
      shape[i] = slots_[map.shape[i]];
      if (i > 0) strides[i - 1] = slots_[map.byte_strides[i - 1]];
      last_byte += (shape[i] - 1) * (i > 0 ? strides[i - 1] : map.element_bytes);
    }
    CUBIN_LAUNCHER_CALL(launch.kernel->name(), cuTensorMapEncodeTiled, &encoded, map.element_type,
                        static_cast<uint32_t>(map.shape.size()),
                        reinterpret_cast<void*>(Address(map.base)), shape, strides, map.box.data(),
                        kElementStrides, kNoInterleave, map.swizzle, kPromoteL2By128Bytes,
                        map.fill_nan);
    // Drivers up to CUDA 13.1 set a bit that is unsafe for tensors under 128 KiB; Triton clears it.
    if (GetDriver().version <= 13010 && last_byte + 1 < 128 * 1024) {
      encoded.words[1] &= ~(uint64_t{1} << 21);
    }
  }

  const Plan& plan_;
  Frame& frame_;
  const Call& call_;
  const Slot* slots_;
  uint64_t context_ = 0;
  uint64_t scratch_ = 0;
};

}  // namespace

Layout Frame::Concretize(const SymbolicLayout& layout) {
  const size_t rank = layout.shape.size();
  GrowTo(extents, 2 * rank);
  for (size_t i = 0; i < rank; ++i) {
    extents[i] = slots[layout.shape[i]];
    extents[rank + i] = slots[layout.strides[i]];
  }
  return {layout.dtype, {extents.data(), rank}, {extents.data() + rank, rank}};
}

FrameLease::FrameLease() : idle_(idle_frames), frame_(idle_ ? idle_ : NewFrame()) {
  idle_ = frame_->next_idle;
}

FrameLease::~FrameLease() {
  frame_->ForgetArguments();
  frame_->call.host = nullptr;
  frame_->call.uses_graphs = frame_->call.frees_inputs = false;
  frame_->plan_owner.reset();
  frame_->next_idle = std::exchange(idle_, frame_);
}

bool Matches(const Plan& plan, const Call& call) {
  return plan.capability == call.device->capability &&
         std::ranges::equal(plan.inputs, call.arguments, MatchesOne);
}

bool Resolve(const Plan& plan, Frame& frame) {
  const Call& call = frame.call;
  GrowTo(frame.slots, plan.slot_count);
  Slot* slots = frame.slots.data();
  if (!Evaluate(plan.program, call, slots)) return false;

  frame.variants.clear();
  for (const Step& step : plan.steps) {
    const size_t count = step.variants.size();
    const size_t chosen = frame.choices.First(step.list_id, count, call, [&](size_t i) {
      return Evaluate(step.variants[i].program, call, slots);
    });
    if (chosen == count) return false;
    frame.variants.push_back(&step.variants[chosen]);
  }

  frame.scratch_bytes = 0;
  for (const Variant* variant : frame.variants) {
    for (const Launch& launch : variant->launches) {
      CheckGrid(launch, slots);
      if (launch.scratch_bytes_per_block == 0) continue;
      frame.scratch_bytes = std::max(frame.scratch_bytes, ScratchBytes(launch, slots));
    }
  }
  if (slots[plan.workspace_bytes] > kMaxWorkspaceBytes - frame.scratch_bytes) {
    Throw("ValueError", plan.name, "(): the workspace exceeds 2^62 bytes; use smaller inputs");
  }
  return true;
}

void Run(const Plan& plan, Frame& frame) { Runner(plan, frame).Run(); }

void RunOn(const Plan& plan, Frame& frame, uint64_t workspace) {
  Runner(plan, frame).RunOn(workspace);
}

}  // namespace cubin_launcher

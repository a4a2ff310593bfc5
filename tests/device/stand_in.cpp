// An accelerator for tests, made of host memory. It is no GPU: it shows order and placement, never speed.
//
// - Its pointers fault when the host follows them.
// - A stream runs its work as late as CUDA's rules allow, so whoever does not wait sees old values.
// - Pinned memory stays locked, in a cache, until that cache is emptied.
// - Operators run on the CPU, and collectives through gloo.

#include <ATen/EmptyTensor.h>
#include <ATen/core/CachingHostAllocator.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/set_cpu_dispatch.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/library.h>

#include <atomic>
#include <cstring>
#include <map>
#include <mutex>
#include <queue>

namespace stand_in {

using at::Tensor;
using c10::DeviceIndex;

constexpr auto kType = c10::DeviceType::PrivateUse1;
constexpr DeviceIndex kDevices = 2;

thread_local DeviceIndex current_device = 0;
thread_local c10::StreamId current_streams[kDevices] = {};
std::recursive_mutex lock;
std::atomic<int64_t> downloaded_bytes = 0;

DeviceIndex index_of(c10::Device device) { return device.has_index() ? device.index() : current_device; }

// Streams

class Queue {
 public:
  void add(std::function<void()> work) {
    std::scoped_lock held(lock);
    waiting_.push(std::move(work));
  }

  size_t end() const {
    std::scoped_lock held(lock);
    return started_ + waiting_.size();
  }

  void run_until(size_t mark) {
    std::scoped_lock held(lock);
    c10::InferenceMode unrecorded;
    while (started_ < mark) {
      auto work = std::move(waiting_.front());
      waiting_.pop();
      ++started_;
      work();
    }
  }

  void finish() { run_until(end()); }

 private:
  std::queue<std::function<void()>> waiting_;
  size_t started_ = 0;
};

// Never destroyed: work that nobody waited for holds tensors, which must not be freed after torch has gone.
auto* const queues = new std::map<c10::StreamId, Queue>[kDevices];

Queue& queue_of(DeviceIndex device, c10::StreamId stream) {
  std::scoped_lock held(lock);
  return queues[device][stream];
}

Queue& queue_of(const c10::Stream& stream) { return queue_of(stream.device_index(), stream.id()); }

Queue& current_queue(DeviceIndex device) { return queue_of(device, current_streams[device]); }

struct Event {
  Queue* queue;
  size_t mark;

  void wait() const { queue->run_until(mark); }
};

struct Runtime final : c10::impl::DeviceGuardImplInterface {
  static c10::Stream stream(c10::Device device, c10::StreamId id) {
    return c10::Stream(c10::Stream::UNSAFE, c10::Device(kType, index_of(device)), id);
  }

  c10::DeviceType type() const override { return kType; }
  DeviceIndex deviceCount() const noexcept override { return kDevices; }
  c10::Device getDevice() const override { return c10::Device(kType, current_device); }
  void setDevice(c10::Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(c10::Device device) const noexcept override { current_device = index_of(device); }

  c10::Device exchangeDevice(c10::Device device) const override {
    return c10::Device(kType, std::exchange(current_device, index_of(device)));
  }

  c10::Stream getDefaultStream(c10::Device device) const override { return stream(device, 0); }

  c10::Stream getStream(c10::Device device) const override {
    return stream(device, current_streams[index_of(device)]);
  }

  c10::Stream getNewStream(c10::Device device, int /*priority*/) const override {
    static std::atomic<c10::StreamId> made = 0;
    return stream(device, ++made);
  }

  c10::Stream getStreamFromGlobalPool(c10::Device device, bool /*urgent*/) const override {
    return getNewStream(device, 0);
  }

  c10::Stream exchangeStream(c10::Stream next) const override {
    return stream(next.device(), std::exchange(current_streams[next.device_index()], next.id()));
  }

  void synchronizeStream(const c10::Stream& stream) const override { queue_of(stream).finish(); }

  void synchronizeDevice(DeviceIndex device) const override {
    std::scoped_lock held(lock);
    for (auto& [id, queue] : queues[device]) queue.finish();
  }

  void record(void** event, const c10::Stream& stream, DeviceIndex, c10::EventFlag) const override {
    destroyEvent(*event, 0);
    *event = new Event{&queue_of(stream), queue_of(stream).end()};
  }

  void block(void* event, const c10::Stream& stream) const override {
    if (event) queue_of(stream).add([awaited = *static_cast<Event*>(event)] { awaited.wait(); });
  }

  void synchronizeEvent(void* event) const override {
    if (event) static_cast<Event*>(event)->wait();
  }

  void destroyEvent(void* event, DeviceIndex) const noexcept override { delete static_cast<Event*>(event); }

  // Work that ran only when it was waited for would keep whoever polls waiting for ever.
  bool queryEvent(void* event) const override { return synchronizeEvent(event), true; }
  bool queryStream(const c10::Stream& stream) const override { return synchronizeStream(stream), true; }
};

C10_REGISTER_GUARD_IMPL(PrivateUse1, Runtime);

// Memory

// Turns a host address into one that no process can map, and back. ARM would ignore a higher bit.
void* flip(const void* address) {
  return address ? reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(address) ^ (uintptr_t{1} << 54)) : nullptr;
}

struct DeviceMemory final : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    void* block = c10::alloc_cpu(size);
    return c10::DataPtr(flip(block), block, c10::free_cpu, c10::Device(kType, current_device));
  }

  void copy_data(void* to, const void* from, size_t size) const override {
    if (size) std::memcpy(flip(to), flip(from), size);
  }
} device_memory;

REGISTER_ALLOCATOR(kType, &device_memory);

void reallocate(const c10::Storage& storage, size_t size) {
  c10::DeviceGuard there(storage.device());
  auto block = device_memory.allocate(size);
  device_memory.copy_data(block.get(), storage.data(), std::min(size, storage.nbytes()));
  storage.set_data_ptr_noswap(std::move(block));
  storage.set_nbytes(size);
}

struct PinnedMemory final : at::HostAllocator {
  struct Block {
    size_t size;
    bool in_use;
  };

  static inline auto& blocks = *new std::map<char*, Block, std::greater<>>;

  c10::DataPtr allocate(size_t size) override {
    std::scoped_lock held(lock);
    auto* start = static_cast<char*>(c10::alloc_cpu(size + 1));
    blocks[start] = Block{size, true};
    auto keep = [](void* freed) {
      std::scoped_lock held(lock);
      blocks[static_cast<char*>(freed)].in_use = false;
    };
    return c10::DataPtr(start, start, keep, c10::Device(c10::kCPU));
  }

  void empty_cache() override {
    std::scoped_lock held(lock);
    std::erase_if(blocks, [](auto& entry) { return !entry.second.in_use && (c10::free_cpu(entry.first), true); });
  }

  static bool holds(const void* address) {
    std::scoped_lock held(lock);
    auto below = blocks.lower_bound(static_cast<const char*>(address));
    return below != blocks.end() && address < below->first + below->second.size;
  }

  static int64_t locked_bytes() {
    std::scoped_lock held(lock);
    int64_t total = 0;
    for (auto& [start, block] : blocks) total += block.size;
    return total;
  }

  void copy_data(void* to, const void* from, size_t size) const override { default_copy_data(to, from, size); }
  bool record_event(void*, void*, c10::Stream) override { return true; }
  at::HostStats get_stats() override { return {}; }
  void reset_accumulated_stats() override {}
  void reset_peak_stats() override {}
} pinned_memory;

struct Hooks final : at::PrivateUse1HooksInterface {
  Hooks() {
    at::RegisterPrivateUse1HooksInterface(this);
    at::setHostAllocator(kType, &pinned_memory);
  }

  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  bool isPinnedPtr(const void* address) const override { return PinnedMemory::holds(address); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_memory; }

  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t size) const override {
    reallocate(storage, size);
  }
} hooks;

// Operators

// The same memory as a CPU tensor, which keeps it alive.
Tensor on_host(const Tensor& tensor) {
  if (!tensor.defined() || tensor.device().type() != kType) return tensor;
  void* start = tensor.numel() ? flip(tensor.data_ptr()) : nullptr;
  auto alias = at::from_blob(
      start, tensor.sizes(), tensor.strides(), [kept = tensor.storage()](void*) {}, tensor.options().device(c10::kCPU));
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

template <typename T>
using Maybe = std::optional<T>;

const c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

Tensor empty(c10::IntArrayRef shape, Maybe<at::ScalarType> dtype, Maybe<at::Layout>, Maybe<at::Device> device,
             Maybe<bool> /*pinned*/, Maybe<at::MemoryFormat> format) {
  c10::OptionalDeviceGuard there(device);
  return at::detail::empty_generic(shape, &device_memory, kKeys, c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(c10::IntArrayRef shape, c10::IntArrayRef strides, Maybe<at::ScalarType> dtype,
                     Maybe<at::Layout>, Maybe<at::Device> device, Maybe<bool> /*pinned*/) {
  c10::OptionalDeviceGuard there(device);
  return at::detail::empty_strided_generic(shape, strides, &device_memory, kKeys, c10::dtype_or_default(dtype));
}

const Tensor& resize(const Tensor& tensor, c10::IntArrayRef shape, Maybe<at::MemoryFormat>) {
  if (tensor.sizes() != shape) {
    size_t needed = at::detail::computeStorageNbytesContiguous(shape, tensor.itemsize(), tensor.storage_offset());
    if (needed > tensor.storage().nbytes()) reallocate(tensor.storage(), needed);
    tensor.unsafeGetTensorImpl()->set_sizes_contiguous(shape);
  }
  return tensor;
}

// As with CUDA, a copy returns early only if it may, and the host's side of it is pinned.
Tensor copy(const Tensor& from, const Tensor& to, bool non_blocking) {
  const Tensor& host = to.is_cpu() ? to : from;
  Queue& queue = current_queue((to.is_cpu() ? from : to).device().index());
  if (to.is_cpu()) downloaded_bytes += to.nbytes();
  queue.add([source = on_host(from), target = on_host(to)] {
    at::AutoDispatchBelowADInplaceOrView unversioned;
    target.copy_(source);
  });
  if (!(non_blocking && host.is_cpu() && PinnedMemory::holds(host.data_ptr()))) queue.finish();
  return to;
}

Tensor resize_and_copy(const Tensor& from, const Tensor& to) { return copy(from, to.resize_(from.sizes()), false); }

// What an operator moves to compute on the CPU has not left the device, as far as tests can tell.
void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  int64_t before = downloaded_bytes;
  at::native::cpu_fallback(op, stack);
  downloaded_bytes = before;
}

c10::IValue with_host_tensors(const c10::IValue& argument) {
  if (argument.isTensor()) return on_host(argument.toTensor());
  if (!argument.isList()) return argument;
  c10::impl::GenericList changed(argument.toList().elementType());
  for (const auto& each : argument.toListRef()) changed.push_back(with_host_tensors(each));
  return changed;
}

void run_on_gloo(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  current_queue(current_device).finish();
  std::transform(stack->begin(), stack->end(), stack->begin(), with_host_tensors);
  op.callBoxed(stack);
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("resize_", resize);
  library.impl("_copy_from", copy);
  library.impl("_copy_from_and_resize", resize_and_copy);
  library.impl("record_stream", [](Tensor&, at::Stream) {});
  // Views and set_ touch no element, so the CPU's code serves.
  library.impl("view", at::native::view);
  library.impl("unfold", at::native::unfold);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("set_.source_Tensor", [](Tensor& t, const Tensor& from) -> Tensor& { return at::cpu::set_(t, from); });
  library.impl("set_.source_Storage", [](Tensor& t, at::Storage from) -> Tensor& { return at::cpu::set_(t, from); });
  library.impl("set_.source_Storage_storage_offset",
               [](Tensor& t, at::Storage from, int64_t offset, c10::IntArrayRef shape,
                  c10::IntArrayRef strides) -> Tensor& { return at::cpu::set_(t, from, offset, shape, strides); });
}

// The CPU's copy resolves these marks. torch would do it first, with a copy, and so recurse without end.
TORCH_LIBRARY_IMPL(aten, Conjugate, library) { library.impl("_copy_from", torch::CppFunction::makeFallthrough()); }
TORCH_LIBRARY_IMPL(aten, Negative, library) { library.impl("_copy_from", torch::CppFunction::makeFallthrough()); }

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<run_on_cpu>());
}

TORCH_LIBRARY_IMPL(c10d, PrivateUse1, library) {
  for (const char* name : {"barrier", "broadcast_", "scatter_", "allreduce_", "allgather_", "_allgather_base_",
                           "allgather_into_tensor_coalesced_", "_reduce_scatter_base_",
                           "reduce_scatter_tensor_coalesced_"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<run_on_gloo>());
  }
}

TORCH_LIBRARY(stand_in, library) {
  // A kernel that is still queued on the current stream. The tensor may be a pinned one.
  library.def("fill_late(Tensor target, float value) -> ()", [](const Tensor& target, double value) {
    DeviceIndex device = target.is_cpu() ? current_device : target.device().index();
    current_queue(device).add([memory = on_host(target), value] { memory.fill_(value); });
  });
  library.def("locked_bytes", PinnedMemory::locked_bytes);
  library.def("downloaded_bytes", [] { return downloaded_bytes.load(); });
}

}  // namespace stand_in

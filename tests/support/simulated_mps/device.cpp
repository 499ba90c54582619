// The mechanism of the simulated `mps` device: memory, hooks, and one kernel that runs any op on
// host aliases of its tensors. What the device refuses is decided in rules.py.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/detail/MPSHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <cstdlib>
#include <cstring>
#include <mutex>

// Shared with Python through ctypes: keep in step with `State` in state.py.
struct State {
  int64_t max_elements, max_inner, max_buffer_bytes, max_total_bytes;
  int64_t live_bytes, peak_bytes, allocations, synchronizations, allocations_until_failure;
};
extern "C" {
State state;
}

namespace {

using at::Tensor;
using c10::DispatchKey;
using c10::IValue;
using torch::jit::Stack;

const c10::Device kDevice(c10::kMPS, 0);
const c10::DispatchKeySet kDeviceKeys(DispatchKey::MPS), kHostKeys(DispatchKey::CPU);

void call_python(const char* name, Stack arguments) {
  c10::Dispatcher::singleton().findSchemaOrThrow(name, "").redispatchBoxed(kHostKeys, &arguments);
}

// ---- Memory

struct Buffer {
  void* data;
  int64_t bytes;
};

struct Allocator final : c10::Allocator {
  // Larger buffers stay untouched, so that real sizes cost only the pages that a test writes.
  static constexpr int64_t kLargestPoisoned = 64 << 20;
  static inline std::mutex mutex;

  static bool reserve(int64_t bytes) {
    std::lock_guard<std::mutex> lock(mutex);
    if (state.allocations_until_failure > 0 && --state.allocations_until_failure == 0) return false;
    if (bytes >= state.max_buffer_bytes) return false;
    if (state.live_bytes + bytes > state.max_total_bytes) return false;
    state.live_bytes += bytes;
    state.peak_bytes = std::max(state.peak_bytes, state.live_bytes);
    ++state.allocations;
    return true;
  }

  static void release(void* context) {
    std::unique_ptr<Buffer> buffer(static_cast<Buffer*>(context));
    std::free(buffer->data);
    std::lock_guard<std::mutex> lock(mutex);
    state.live_bytes -= buffer->bytes;
  }

  c10::DataPtr allocate(size_t size) override {
    const auto bytes = static_cast<int64_t>(size);
    if (bytes == 0) return {nullptr, kDevice};
    if (!reserve(bytes)) call_python("simulated_mps::refuse_allocation", {bytes});
    void* data = std::aligned_alloc(64, (size + 63) / 64 * 64);
    c10::DataPtr owner(data, new Buffer{data, bytes}, &release, kDevice);
    if (!data) throw std::bad_alloc();
    if (bytes <= kLargestPoisoned) std::memset(data, 0xFF, size);  // NaN in every float type
    return owner;
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
} allocator;

void check_dtype(c10::ScalarType dtype) {
  if (dtype == at::kDouble || dtype == at::kComplexDouble)
    call_python("simulated_mps::refuse_float64", {});
}

// ---- Random numbers, hooks and the device guard

struct Generator final : c10::GeneratorImpl {
  at::Generator host = at::detail::createCPUGenerator();

  Generator() : GeneratorImpl(kDevice, kDeviceKeys) {}
  void set_current_seed(uint64_t seed) override { host.set_current_seed(seed); }
  void set_offset(uint64_t) override {}
  uint64_t get_offset() const override { return 0; }
  uint64_t current_seed() const override { return host.current_seed(); }
  uint64_t seed() override { return host.seed(); }
  void set_state(const c10::TensorImpl& to) override {
    host.unsafeGetGeneratorImpl()->set_state(to);
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    return host.unsafeGetGeneratorImpl()->get_state();
  }
  Generator* clone_impl() const override {
    auto* copy = new Generator;
    copy->host = host.clone();
    return copy;
  }
};

const at::Generator& default_generator() {
  static const auto* generator = new at::Generator(at::make_generator<Generator>());
  return *generator;
}

// No `override` here: the set of hooks differs between torch versions.
struct Hooks final : at::MPSHooksInterface {
  template <typename... Unused>
  explicit Hooks(Unused...) {}
  void init() const {}
  bool isBuilt() const { return true; }
  bool isAvailable() const { return true; }
  bool hasMPS() const { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const { return true; }
  bool isOnMacOSorNewer(unsigned major, unsigned) const { return major <= 15; }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex) const { return default_generator(); }
  at::Generator getNewGenerator(c10::DeviceIndex) const { return at::make_generator<Generator>(); }
  c10::Allocator* getMPSDeviceAllocator() const { return &allocator; }
  c10::Allocator* getPinnedMemoryAllocator() const { return c10::GetCPUAllocator(); }
  void deviceSynchronize() const { ++state.synchronizations; }
  void emptyCache() const {}
  size_t getCurrentAllocatedMemory() const { return state.live_bytes; }
  size_t getDriverAllocatedMemory() const { return state.live_bytes; }
  size_t getRecommendedMaxMemory() const { return state.max_total_bytes / 1.7; }
  size_t getMaxBufferLength() const { return state.max_buffer_bytes; }
};

struct Guard final : c10::impl::NoOpDeviceGuardImpl<c10::kMPS> {
  c10::Device exchangeDevice(c10::Device) const { return kDevice; }
  c10::Device getDevice() const { return kDevice; }
  c10::Stream getStream(c10::Device) const noexcept { return stream(); }
  c10::Stream getDefaultStream(c10::Device) const { return stream(); }
  c10::Stream exchangeStream(c10::Stream) const noexcept { return stream(); }
  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const {}
  void block(void*, const c10::Stream&) const {}
  void synchronizeDevice(c10::DeviceIndex) const { ++state.synchronizations; }
  static c10::Stream stream() { return c10::Stream(c10::Stream::DEFAULT, kDevice); }
};

// ---- Moving between device tensors and their host aliases

void copy_layout(const Tensor& from, const Tensor& to) {
  to.unsafeGetTensorImpl()->set_sizes_and_strides(from.sizes(), from.strides(),
                                                  from.storage_offset());
}

Tensor laid_out_like(const Tensor& model, c10::Storage storage, c10::DispatchKeySet keys) {
  Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, model.dtype());
  copy_layout(model, tensor);
  tensor._set_conj(model.is_conj());
  tensor._set_neg(model.is_neg());
  return tensor;
}

c10::DataPtr upload(const c10::Storage& host) {
  c10::DataPtr data = allocator.allocate(host.nbytes());
  if (host.nbytes()) std::memcpy(data.get(), host.data(), host.nbytes());
  return data;
}

// The aliases of one call. Tensors that share a storage still do, so overlap checks work.
class Aliases {
 public:
  Tensor to_host(const Tensor& tensor) {
    if (!tensor.defined() || !tensor.is_mps()) return tensor;
    for (const auto& [device, host] : pairs_)
      if (device.is_same(tensor)) return host;
    pairs_.emplace_back(tensor, laid_out_like(tensor, host_storage(tensor.storage()), kHostKeys));
    return pairs_.back().second;
  }

  Tensor to_device(const Tensor& tensor) const {
    if (!tensor.defined()) return tensor;
    for (const auto& [device, host] : pairs_)
      if (host.is_same(tensor)) return device;
    check_dtype(tensor.scalar_type());
    const c10::Storage& host = tensor.storage();
    if (tensor._is_zerotensor())  // It has no memory to upload.
      return laid_out_like(tensor, {{}, host.nbytes(), {nullptr, kDevice}, &allocator, true},
                           kDeviceKeys.add(DispatchKey::ZeroTensor));
    return laid_out_like(tensor, {{}, host.nbytes(), upload(host), &allocator, true}, kDeviceKeys);
  }

  // An `out=` tensor that the kernel resized.
  void write_back_resized() const {
    for (const auto& [device, host] : pairs_) {
      if (host.storage().data() != device.storage().data()) {
        device.storage().set_data_ptr_noswap(upload(host.storage()));
        device.storage().set_nbytes(host.storage().nbytes());
      }
      if (host.sizes() != device.sizes() || host.strides() != device.strides())
        copy_layout(host, device);
    }
  }

 private:
  c10::Storage host_storage(const c10::Storage& storage) const {
    for (const auto& [device, host] : pairs_)
      if (device.storage().is_alias_of(storage)) return host.storage();
    c10::DataPtr data(
        storage.mutable_data(), new c10::Storage(storage),
        [](void* owner) { delete static_cast<c10::Storage*>(owner); }, c10::kCPU);
    return {{}, storage.nbytes(), std::move(data), c10::GetCPUAllocator(), true};
  }

  std::vector<std::pair<Tensor, Tensor>> pairs_;
};

template <typename Convert>
IValue map_tensors(const IValue& value, const Convert& convert) {
  if (value.isTensor()) return convert(value.toTensor());
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  c10::impl::GenericList mapped(value.toList().elementType());
  for (const IValue& item : value.toListRef()) mapped.push_back(map_tensors(item, convert));
  return mapped;
}

at::Generator host_generator(const IValue& given) {
  const at::Generator generator = given.isNone() ? default_generator() : given.toGenerator();
  TORCH_CHECK(generator.device().is_mps(), "Expected a 'mps' device type for generator but found '",
              generator.device().type(), "'");
  return generator.get<Generator>()->host;
}

// ---- Kernels

void run_on_host(const c10::OperatorHandle& op, Stack* stack) {
  c10::impl::ExcludeDispatchKeyGuard plain_kernels(
      c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset);
  const c10::FunctionSchema& schema = op.schema();
  const std::string name = schema.name().substr(std::strlen("aten::"));
  const size_t first = stack->size() - schema.arguments().size();

  c10::impl::GenericList arguments(c10::AnyType::get());
  for (size_t i = first; i < stack->size(); ++i) arguments.push_back((*stack)[i]);
  call_python("simulated_mps::check_call", {name, schema.overload_name(), arguments});

  Aliases aliases;
  for (size_t i = first; i < stack->size(); ++i) {
    IValue& value = (*stack)[i];
    if (schema.arguments()[i - first].name() == "generator")
      value = host_generator(value);
    else if (value.isDevice())
      value = c10::Device(c10::kCPU);
    else
      value = map_tensors(value, [&](const Tensor& tensor) { return aliases.to_host(tensor); });
  }

  const auto stand_in = c10::Dispatcher::singleton().findSchema({"simulated_mps::" + name, ""});
  stand_in.value_or(op).redispatchBoxed(kHostKeys, stack);

  aliases.write_back_resized();
  for (size_t i = first; i < stack->size(); ++i)
    (*stack)[i] = map_tensors((*stack)[i], [&](const Tensor& result) {
      if (name == "copy_") return arguments.get(0).toTensor();  // which may be on the host
      if (result.defined() && result.numel() > state.max_elements)
        call_python("simulated_mps::check_result", {name, result.numel()});
      return aliases.to_device(result);
    });
}

// Views and resizing touch no element, so the CPU's kernels serve as they are.
void run_in_place(const c10::OperatorHandle& op, Stack* stack) {
  op.redispatchBoxed(kHostKeys, stack);
}

// Under a dispatch mode torch finds a Python kernel by its op and key, and so would call the patch
// in place of a Python kernel beneath it. A Mac's are C++, as this one is.
void route(const c10::OperatorHandle& op, Stack* stack) {
  const std::string name = "simulated_mps::" + op.schema().name().substr(std::strlen("aten::"));
  c10::Dispatcher::singleton()
      .findSchemaOrThrow(name.c_str(), "")
      .redispatchBoxed(kHostKeys, stack);
}

// empty(size, dtype, ..., memory_format) and empty_strided(size, stride, dtype, ...)
void empty(const c10::OperatorHandle& op, Stack* stack) {
  const bool strided = op.schema().name() == "aten::empty_strided";
  const auto arguments = torch::jit::pop(*stack, op.schema().arguments().size());
  const auto size = arguments[0].toIntVector();
  const auto dtype = c10::dtype_or_default(arguments[1 + strided].toOptional<c10::ScalarType>());
  check_dtype(dtype);
  stack->emplace_back(Tensor(
      strided ? at::detail::empty_strided_generic(size, arguments[1].toIntVector(), &allocator,
                                                  kDeviceKeys, dtype)
              : at::detail::empty_generic(size, &allocator, kDeviceKeys, dtype,
                                          arguments.back().toOptional<c10::MemoryFormat>())));
}

void refuse_op(const c10::OperatorHandle& op, Stack*) {
  call_python("simulated_mps::refuse_op", {c10::toString(op.operator_name())});
}

void host_view(const c10::OperatorHandle&, Stack* stack) {
  stack->back() = Aliases().to_host(stack->back().toTensor());
}

template <c10::BoxedKernel::BoxedKernelFunction* kernel>
torch::CppFunction boxed() {
  return torch::CppFunction::makeFromBoxedFunction<kernel>();
}

torch::Library& library(const char* space, DispatchKey key = DispatchKey::MPS) {
  // Never destroyed: kernels must outlive the overrides that Python stacks on them.
  return *new torch::Library(torch::Library::IMPL, space, key, __FILE__, __LINE__);
}

torch::Library& aten = library("aten");

}  // namespace

namespace at {
C10_REGISTER_CLASS(MPSHooksRegistry, MPSHooks, Hooks)
}

extern "C" void install() {
  // Torch allows one accelerator, so a CUDA build gets the hooks of a build without CUDA.
  new (&const_cast<at::CUDAHooksInterface&>(at::detail::getCUDAHooks())) at::CUDAHooksInterface;
  c10::SetAllocator(c10::kMPS, &allocator);
  c10::impl::DeviceGuardImplRegistrar(c10::kMPS, new Guard);
  aten.impl("empty.memory_format", boxed<empty>());
  aten.impl("empty_strided", boxed<empty>());
  library("simulated_mps").impl("host_view", boxed<host_view>());
  library("_").fallback(boxed<refuse_op>());
}

extern "C" void add_kernel(const char* op) { aten.impl(op, boxed<run_on_host>()); }

extern "C" void add_view(const char* op) { aten.impl(op, boxed<run_in_place>()); }

extern "C" void add_composite(const char* op) {
  aten.impl(op, boxed<route>());
  library("aten", DispatchKey::AutogradMPS).impl(op, boxed<route>());
}

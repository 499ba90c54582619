// A CPU allocator for torch that keeps the peak of the bytes it has handed out.
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>

#include <algorithm>
#include <mutex>
#include <unordered_map>

namespace {

std::mutex mutex;
// Never destroyed: tensors may be freed while the process exits.
auto& sizes = *new std::unordered_map<void*, int64_t>;
int64_t live = 0, peak = 0;
c10::Allocator* replaced = nullptr;

void release(void* data) {
  {
    std::lock_guard<std::mutex> lock(mutex);
    if (auto entry = sizes.extract(data)) live -= entry.mapped();
  }
  c10::free_cpu(data);
}

struct CountingAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    void* data = c10::alloc_cpu(bytes);
    std::lock_guard<std::mutex> lock(mutex);
    live += sizes[data] = bytes;
    peak = std::max(peak, live);
    return {data, data, &release, c10::kCPU};
  }
  c10::DeleterFnPtr raw_deleter() const override { return &release; }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
} allocator;

}  // namespace

extern "C" bool start_counting() {
  std::lock_guard<std::mutex> lock(mutex);
  if (replaced) return false;
  sizes.clear();
  live = peak = 0;
  replaced = c10::GetCPUAllocator();
  c10::SetCPUAllocator(&allocator);
  return true;
}

extern "C" int64_t stop_counting() {
  std::lock_guard<std::mutex> lock(mutex);
  c10::SetCPUAllocator(replaced);
  replaced = nullptr;
  return peak;
}

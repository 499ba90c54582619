// The sanitized process that runs kernels. It reads launches from stdin and answers on stdout;
// worker.py is the other end. Any fault ends it, with the reason on stderr.
#include <dlfcn.h>
#include <sanitizer/asan_interface.h>
#include <sys/mman.h>
#include <xmmintrin.h>

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>
#include <vector>

#include "include/scheduler.h"

namespace {

using stand_in::fail;

constexpr unsigned kFlushDenormals = 0x8040;  // Apple's GPUs have no float32 denormals.

template <typename T>
std::vector<T> receive() {
  uint64_t bytes;
  if (std::fread(&bytes, sizeof bytes, 1, stdin) != 1) std::_Exit(0);
  std::vector<T> values(bytes / sizeof(T));
  if (std::fread(values.data(), 1, bytes, stdin) != bytes) std::_Exit(0);
  return values;
}

std::string receive_text() {
  const std::vector<char> text = receive<char>();
  return {text.begin(), text.end()};
}

void send(const void* data, uint64_t bytes) {
  std::fwrite(&bytes, sizeof bytes, 1, stdout);
  std::fwrite(data, 1, bytes, stdout);
}

// One argument, in memory of its own. Only the elements of a view travel, as runs of equal length,
// so that a small view may span many gigabytes. The gaps between runs are off limits to the kernel.
class Buffer {
 public:
  Buffer() : starts_(receive<uint64_t>()), contents_(receive<char>()) {
    run_bytes_ = starts_.empty() ? 0 : contents_.size() / starts_.size();
    bytes_ = starts_.empty() ? 0 : *std::max_element(starts_.begin(), starts_.end()) + run_bytes_;
    if (is_sparse()) {
      const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
      memory_ = static_cast<char*>(mmap(nullptr, bytes_, PROT_READ | PROT_WRITE, flags, -1, 0));
      if (memory_ == MAP_FAILED) fail("cannot map %lu bytes", bytes_);
    } else {
      memory_ = static_cast<char*>(std::malloc(bytes_));
      std::memset(memory_, 0xff, bytes_);
    }
    for (size_t run = 0; run < starts_.size(); ++run) {
      std::memcpy(memory_ + starts_[run], &contents_[run * run_bytes_], run_bytes_);
    }
  }
  Buffer(const Buffer&) = delete;
  ~Buffer() { is_sparse() ? void(munmap(memory_, bytes_)) : std::free(memory_); }

  // The first run starts at the view's own misalignment, which UBSan then sees.
  void* pointer() const { return memory_ + (starts_.empty() ? 0 : starts_[0]); }

  // Sends the elements back, or nothing if the kernel left them alone.
  void reply(size_t index) {
    std::vector<char> after(contents_.size());
    for (size_t run = 0; run < starts_.size(); ++run) {
      std::memcpy(&after[run * run_bytes_], memory_ + starts_[run], run_bytes_);
    }
    if (!is_sparse()) {
      for (uint64_t start : starts_) std::memset(memory_ + start, 0xff, run_bytes_);
      if (std::any_of(memory_, memory_ + bytes_, [](char byte) { return byte != '\xff'; })) {
        fail("a write to buffer %zu fell between the elements of the view", index);
      }
    }
    send(after.data(), after == contents_ ? 0 : after.size());
  }

 private:
  bool is_sparse() const { return bytes_ > (uint64_t{1} << 28); }

  std::vector<uint64_t> starts_;
  std::vector<char> contents_;
  uint64_t run_bytes_;
  uint64_t bytes_;
  char* memory_;
};

void* find(const std::string& path, const std::string& symbol) {
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* found = library ? dlsym(library, symbol.c_str()) : nullptr;
  if (!found) fail("%s", dlerror());
  return found;
}

void describe(const std::string& path, const std::string& kernel) {
  const auto element_of =
      reinterpret_cast<stand_in::Element (*)(int)>(find(path, "element_of_" + kernel));
  std::string names;
  for (int index = 0; element_of(index).name; ++index) {
    names += element_of(index).name + (":" + std::to_string(element_of(index).bytes)) + ",";
  }
  send(names.data(), names.size());
}

void launch(const std::string& path, const std::string& kernel) {
  // Threads, group size, buffer count, groups to drop.
  const std::vector<unsigned> header = receive<unsigned>();
  std::vector<Buffer> buffers(header[6]);
  std::vector<void*> pointers;
  for (const Buffer& buffer : buffers) pointers.push_back(buffer.pointer());
  const auto entry = reinterpret_cast<stand_in::Entry>(find(path, "run_" + kernel));
  const uint64_t atomics =
      stand_in::dispatch(entry, pointers.data(), &header[0], &header[3], header[7]);
  send(&atomics, sizeof atomics);
  for (size_t index = 0; index < buffers.size(); ++index) buffers[index].reply(index);
}

}  // namespace

// Fibers switch stacks behind ASan's back, which its fake stacks would not survive.
extern "C" const char* __asan_default_options() {
  return "detect_leaks=0:detect_stack_use_after_return=0:detect_odr_violation=0:"
         "quarantine_size_mb=16:print_legend=0";
}

int main() {
  _mm_setcsr(_mm_getcsr() | kFlushDenormals);
  for (;;) {
    const std::string request = receive_text();
    const std::string path = receive_text();
    const std::string kernel = receive_text();
    request == "describe" ? describe(path, kernel) : launch(path, kernel);
    std::fflush(stdout);
  }
}

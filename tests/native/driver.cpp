// The native core as a program of its own, free of Python and torch, so that it can be built with
// sanitizers or for another CPU. It serves requests on its standard streams; see remote.py.
#include <atomic>
#include <barrier>
#include <bit>
#include <cstdio>
#include <cstdlib>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

#include "cpu/core/blas.h"
#include "cpu/core/dispatch.h"
#include "plan/planner.h"

extern "C" void cblas_sgemm(int, int, int, int, int, int, float, const float*, int, const float*,
                            int, float, float*, int);

namespace torch_tiled {
namespace {

enum class Request { kKernel, kChooseTiling, kScratchBytes, kWalk };

void read_bytes(void* target, size_t count) {
  if (count > 0 && std::fread(target, 1, count, stdin) != count) std::exit(0);
}

int64_t read_number() {
  int64_t number;
  read_bytes(&number, sizeof number);
  return number;
}

template <typename Read>
auto read_list(const Read& read) {
  std::vector<decltype(read())> items;
  for (int64_t left = read_number(); left > 0; --left) items.push_back(read());
  return items;
}

// Each is an allocation of its exact size, so that ASan sees the first byte past it.
using Buffer = std::vector<char>;

Buffer read_buffer() {
  Buffer buffer(read_number());
  read_bytes(buffer.data(), buffer.size());
  return buffer;
}

std::string read_text() {
  const Buffer letters = read_buffer();
  return {letters.begin(), letters.end()};
}

void write_number(int64_t number) { std::fwrite(&number, sizeof number, 1, stdout); }

void write_buffer(const auto& buffer) {
  write_number(buffer.size());
  if (!buffer.empty()) std::fwrite(buffer.data(), 1, buffer.size(), stdout);
}

uint32_t threads = 1;
std::atomic<bool> used_threads = false;

int32_t get_thread_count(uint32_t* count) {
  *count = threads;
  return 0;
}

// A thread for each index. They start together, or the first might take every task.
int32_t parallel_for(int64_t begin, int64_t end, int64_t, cpu::RangeFunction body, void* context) {
  used_threads = true;
  std::barrier start(end - begin);
  std::vector<std::thread> team;
  for (int64_t index = begin; index < end; ++index) {
    team.emplace_back([=, &start] {
      start.arrive_and_wait();
      body(index, index + 1, context);
    });
  }
  for (std::thread& thread : team) thread.join();
  return 0;
}

cpu::Value read_value(std::vector<Buffer>& buffers) {
  cpu::Value value{};
  value.kind = static_cast<cpu::Value::Kind>(read_number());
  if (value.kind != cpu::Value::Kind::kTensor) {
    value.integer = read_number();
    value.real = std::bit_cast<double>(value.integer);
    return value;
  }
  TensorView& view = value.tensor;
  view.dims = read_number();
  if (!view.defined()) return value;
  view.dtype = static_cast<DType>(read_number());
  const int64_t buffer = read_number(), offset = read_number();
  view.pointer = buffer < 0 ? nullptr : buffers.at(buffer).data() + offset;
  read_bytes(view.sizes, view.dims * sizeof(int64_t));
  read_bytes(view.strides, view.dims * sizeof(int64_t));
  return value;
}

struct Reply {
  std::vector<int64_t> numbers;
  std::vector<Buffer> buffers = {};
};

Reply run_kernel() {
  const std::string name = read_text(), level = read_text();
  threads = read_number();
  cpu::use_blas(read_number() ? cblas_sgemm : nullptr);
  std::vector<Buffer> buffers = read_list(read_buffer);
  const auto arguments = read_list([&] { return read_value(buffers); });
  used_threads = false;
  const cpu::Value result = cpu::find_kernel(name, level).call(arguments.data(), arguments.size());
  const bool is_real = result.kind == cpu::Value::Kind::kReal;
  const int64_t bits = is_real ? std::bit_cast<int64_t>(result.real) : result.integer;
  return {{static_cast<int64_t>(result.kind), bits, used_threads}, std::move(buffers)};
}

// Braces read their elements in order.
plan::Axis read_axis() {
  return {read_number(), read_number(), read_number(), read_number(), read_number()};
}

plan::Footprint read_footprint() {
  const auto read_int = [] { return static_cast<int>(read_number()); };
  return {read_list(read_int), read_number(), read_number(), read_number()};
}

Reply choose_tiling() {
  const auto axes = read_list(read_axis);
  const auto footprints = read_list(read_footprint);
  auto tiling = plan::choose_tiling(axes, footprints, read_number());
  if (!tiling) return {};
  tiling->lengths.push_back(tiling->scratch_bytes);
  return {tiling->lengths};
}

Reply scratch_bytes() {
  const plan::Sizes lengths = read_list(read_number);
  return {{plan::scratch_bytes(lengths, read_list(read_footprint))}};
}

// The number of tiles, then their spans.
Reply walk() {
  const auto box = read_list([] { return plan::Span{read_number(), read_number()}; });
  plan::TileWalk tiles(box, read_list(read_number));
  std::vector<int64_t> numbers = {0};
  for (; const auto tile = tiles.next(); ++numbers[0]) {
    for (const plan::Span& span : *tile) numbers.insert(numbers.end(), {span.start, span.stop});
  }
  return {numbers};
}

Reply answer(Request request) {
  if (request == Request::kKernel) return run_kernel();
  if (request == Request::kChooseTiling) return choose_tiling();
  return request == Request::kScratchBytes ? scratch_bytes() : walk();
}

void serve(Request request) {
  Reply reply;
  std::string error;
  try {
    reply = answer(request);
  } catch (const std::invalid_argument& refusal) {
    error = refusal.what();
  }
  write_buffer(error);
  write_number(reply.numbers.size());
  for (const int64_t number : reply.numbers) write_number(number);
  write_number(reply.buffers.size());
  for (const Buffer& buffer : reply.buffers) write_buffer(buffer);
  std::fflush(stdout);
}

}  // namespace
}  // namespace torch_tiled

int main() {
  using namespace torch_tiled;
  cpu::use_threads(parallel_for, get_thread_count);
  for (;;) serve(static_cast<Request>(read_number()));
}

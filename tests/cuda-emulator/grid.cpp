// Runs a grid: block after block, each thread a fiber. Between two barriers a warp runs alone, and between two warp
// operations a lane does, so a missing barrier shows in one of the two orders.
#include <ucontext.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <vector>

#include "thread.h"

uint3 threadIdx, blockIdx;
dim3 blockDim, gridDim;

namespace emulator {
namespace {

constexpr unsigned kLanes = 32;
constexpr size_t kChunkBytes = 16;
constexpr size_t kStackBytes = 64 << 10;

struct Context {
  void* registers[5];
};

// swapcontext would make a system call for each switch, and a test makes billions.
[[gnu::noipa]] void resume(Context& context) { __builtin_longjmp(context.registers, 1); }
[[gnu::noipa]] void switch_context(Context& from, Context& to) {
  if (__builtin_setjmp(from.registers) == 0) resume(to);
}

enum class Stop { kAtWarpOperation, kAtBarrier, kExited };

struct Copy {
  void* target;
  const void* source;
  unsigned group;
};

struct Thread {
  Context context;
  unsigned index;
  Stop stop;
  WarpOperation operation;
  Thread* next_lane;  // In the order of running; null for the last.
  std::vector<Copy> copies;
  unsigned closed_groups;
};

const bool reversed = setting("REVERSED", 0);
const char* kernel_name;
const Task* kernel_body;
uint8_t* shared;
size_t shared_size;
Context scheduler;
Thread threads[kMaxThreads];
Thread* current;
Exchange exchange;

unsigned in_order(unsigned step, unsigned count) { return reversed ? count - 1 - step : step; }

void enter(Context& from, Thread& thread) {
  current = &thread;
  threadIdx = {thread.index, 0, 0};
  switch_context(from, thread.context);
}

void stop(Stop reason, WarpOperation operation = nullptr) {
  current->stop = reason;
  current->operation = operation;
  if (current->next_lane) {
    enter(current->context, *current->next_lane);
  } else {
    switch_context(current->context, scheduler);
  }
}

void fiber_main() {
  switch_context(current->context, scheduler);
  for (;;) {
    (*kernel_body)();
    finish_copies(0);
    stop(Stop::kExited);
  }
}

[[gnu::noipa]] void start_fiber(Thread& thread) {
  // The stagger keeps the stacks of a warp out of each other's cache sets.
  const size_t stack_bytes = kStackBytes + thread.index % kLanes * 384;
  ucontext_t start;
  getcontext(&start);
  start.uc_stack = {.ss_sp = malloc(stack_bytes), .ss_flags = 0, .ss_size = stack_bytes};
  makecontext(&start, fiber_main, 0);
  current = &thread;
  if (__builtin_setjmp(scheduler.registers) == 0) setcontext(&start);
}

void start_fibers(unsigned count) {
  static unsigned started = 0;
  for (; started < count; started++) {
    Thread& thread = threads[started];
    thread.index = started;
    const unsigned step = in_order(started % kLanes, kLanes);
    thread.next_lane = step + 1 == kLanes ? nullptr : reversed ? &thread - 1 : &thread + 1;
    start_fiber(thread);
  }
}

// Runs a warp to its next barrier or its end. This is stricter than CUDA, which lets some lanes exit early.
Stop run_warp(Thread* lanes) {
  for (;;) {
    enter(scheduler, lanes[in_order(0, kLanes)]);
    for (unsigned lane = 1; lane < kLanes; lane++) {
      if (lanes[lane].stop != lanes->stop || lanes[lane].operation != lanes->operation) die("a warp diverged");
    }
    if (lanes->stop != Stop::kAtWarpOperation) return lanes->stop;
    lanes->operation(exchange);
  }
}

void run_block() {
  const unsigned warps = blockDim.x / kLanes;
  memset(shared, kPoison, shared_size);
  for (unsigned exited = 0; exited == 0;) {
    for (unsigned step = 0; step < warps; step++) {
      exited += run_warp(&threads[in_order(step, warps) * kLanes]) == Stop::kExited;
    }
    if (exited != 0 && exited != warps) die("only some warps reached a barrier");
  }
}

}  // namespace

void die(const std::string& problem) {
  fprintf(stderr, "emulator: %s\n", problem.c_str());
  if (kernel_name) {
    fprintf(stderr, "  in %s, block (%u, %u), thread %u\n", kernel_name, blockIdx.x, blockIdx.y, threadIdx.x);
  }
  abort();
}

void run_grid(const char* kernel, dim3 grid, unsigned thread_count, size_t shared_bytes, const Task& thread) {
  static uint8_t* const shared_end = map_poisoned(kMaxSharedBytes) + kMaxSharedBytes;
  if (thread_count % kLanes != 0 || grid.z != 1) die("partial warps and three-dimensional grids are not modelled");
  start_fibers(thread_count);
  kernel_name = kernel;
  kernel_body = &thread;
  gridDim = grid;
  blockDim = thread_count;
  shared_size = (shared_bytes + kChunkBytes - 1) / kChunkBytes * kChunkBytes;
  shared = shared_end - shared_size;
  for (unsigned y = 0; y < grid.y; y++) {
    for (unsigned x = 0; x < grid.x; x++) {
      blockIdx = {in_order(x, grid.x), in_order(y, grid.y), 0};
      run_block();
    }
  }
  kernel_name = nullptr;
}

uint32_t* warp_input() { return exchange.in[current->index % kLanes]; }

const uint32_t* join_warp(WarpOperation operation) {
  stop(Stop::kAtWarpOperation, operation);
  return exchange.out[current->index % kLanes];
}

void join_block() { stop(Stop::kAtBarrier); }

uint8_t* shared_base() { return shared; }

void check_shared_chunk(const void* chunk) {
  const size_t offset = reinterpret_cast<uintptr_t>(chunk) - reinterpret_cast<uintptr_t>(shared);
  if (offset >= shared_size) die("an address lies outside shared memory");
  if (offset % kChunkBytes != 0) die("a shared address is misaligned");
}

void start_copy(void* target, const void* source) {
  check_shared_chunk(target);
  if (reinterpret_cast<uintptr_t>(source) % kChunkBytes != 0) die("a copy's source is misaligned");
  memset(target, kPoison, kChunkBytes);
  current->copies.push_back({target, source, current->closed_groups});
}

void close_copy_group() { current->closed_groups++; }

void finish_copies(unsigned pending_groups) {
  auto copy = current->copies.begin();
  for (; copy != current->copies.end() && current->closed_groups - copy->group > pending_groups; ++copy) {
    copy->source ? memcpy(copy->target, copy->source, kChunkBytes) : memset(copy->target, 0, kChunkBytes);
  }
  current->copies.erase(current->copies.begin(), copy);
}

}  // namespace emulator

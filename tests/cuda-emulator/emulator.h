// A stand-in for libcuda.so.1 that runs Rekindle's real kernels and real host code on the CPU, for tests only.
//
// Wherever CUDA leaves something open, it takes the choice likeliest to expose a bug: streams run only when waited
// for, copies to shared memory land as late as they may, a warp runs as far ahead as it can, and new memory is NaN and
// ends at a guard page. docs/gpu.md lists its settings, and what it cannot show.
#pragma once
#include <cuda.h>
#include <vector_types.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>

namespace emulator {

// The limits of an NVIDIA L4.
constexpr int kMultiprocessors = 58;
constexpr size_t kDeviceBytes = size_t{22563} << 20;
constexpr unsigned kMaxThreads = 1024;
constexpr unsigned kMaxGridHeight = 65535;
constexpr unsigned kDefaultSharedBytes = 48 << 10;
constexpr unsigned kMaxSharedBytes = 99 << 10;
constexpr unsigned kMultiprocessorSharedBytes = 100 << 10;
constexpr unsigned kReservedSharedBytes = 1 << 10;

// Every byte of memory that nobody wrote. It is a NaN in bf16 and in f32, and a wild index as an integer.
constexpr uint8_t kPoison = 0xff;

// The environment variable EMULATOR_<name>, as a number.
uint64_t setting(const char* name, uint64_t otherwise);

// Reports what would be undefined on a GPU, and aborts.
[[noreturn]] void die(const std::string& problem);

// Runs the body of a driver call: one at a time, and not at all once the device has failed.
CUresult call(const std::function<CUresult()>& body);
// As `call`, for those that need a context on the calling thread.
CUresult call_in_context(const std::function<CUresult()>& body);
// Makes every later call fail, as a fault in a kernel does.
void fail_device(CUresult error);

using Task = std::function<void()>;

// Queues a task, or records it if the stream is being captured.
void enqueue(CUstream stream, Task task);
bool is_capturing(CUstream stream);
// Whether this thread is capturing a graph, during which it must not allocate or wait.
bool thread_is_capturing();
// Runs what a stream has queued, and of other streams only what that waits for.
void drain(CUstream stream);

// Writable memory that ends at an inaccessible page, and takes pages only when touched.
uint8_t* map_poisoned(size_t bytes);

// Runs `thread` for every thread of a grid.
void run_grid(const char* kernel, dim3 grid, unsigned threads, size_t shared_bytes, const Task& thread);

// Makes a kernel known to cuModuleGetFunction. `bind` copies its argument at launch.
bool register_kernel(const char* name, unsigned max_threads, std::function<Task(const void*)> bind);

}  // namespace emulator

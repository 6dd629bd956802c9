// Modules and kernel launches, within the limits of an L4.
#include <algorithm>
#include <cstring>
#include <map>

#include "emulator.h"

using namespace emulator;

struct CUfunc_st {
  const char* name;
  unsigned max_threads;
  std::function<Task(const void*)> bind;
  unsigned max_shared_bytes = kDefaultSharedBytes;
};

// Each load has its own functions, so raising the shared memory of one leaves the others at the default.
struct CUmod_st {
  std::map<std::string, CUfunc_st> functions;
};

namespace {

constexpr uint32_t kFatbinMagic = 0xba55ed50;
constexpr unsigned kMultiprocessorThreads = 1536;

CUmod_st& host_module() {
  static CUmod_st& module = *new CUmod_st;
  return module;
}

}  // namespace

bool emulator::register_kernel(const char* name, unsigned max_threads, std::function<Task(const void*)> bind) {
  return host_module().functions.emplace(name, CUfunc_st{name, max_threads, bind}).second;
}

// The image is only recognised. What runs is its source, compiled for the host.
CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  return call_in_context([&] {
    if (memcmp(image, &kFatbinMagic, sizeof kFatbinMagic) != 0) die("one of Candle's kernels was launched");
    *module = new CUmod_st(host_module());
    return CUDA_SUCCESS;
  });
}

CUresult cuModuleUnload(CUmodule module) {
  delete module;
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  return call_in_context([&] {
    const auto entry = module->functions.find(name);
    if (entry == module->functions.end()) return CUDA_ERROR_NOT_FOUND;
    *function = &entry->second;
    return CUDA_SUCCESS;
  });
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) die("this function attribute is not modelled");
  if (unsigned(value) > kMaxSharedBytes) return CUDA_ERROR_INVALID_VALUE;
  function->max_shared_bytes = value;
  return CUDA_SUCCESS;
}

// Registers are left out, which only the real assembler knows.
CUresult cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, CUfunction, int threads, size_t shared_bytes,
                                                              unsigned) {
  *blocks = std::min<size_t>(kMultiprocessorThreads / threads,
                             kMultiprocessorSharedBytes / (shared_bytes + kReservedSharedBytes));
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                        unsigned block_y, unsigned block_z, unsigned shared_bytes, CUstream stream, void** arguments,
                        void**) {
  return call_in_context([&] {
    if (block_y != 1 || block_z != 1) die("only one-dimensional blocks are modelled");
    const bool grid_fits = grid_x >= 1 && grid_x <= INT32_MAX && grid_y >= 1 && grid_y <= kMaxGridHeight;
    const bool block_fits = block_x >= 1 && block_x <= std::min(function->max_threads, kMaxThreads);
    if (!grid_fits || !block_fits || shared_bytes > function->max_shared_bytes) return CUDA_ERROR_INVALID_VALUE;
    static uint64_t launches = 0;
    if (++launches == setting("FAIL_LAUNCH", 0)) fail_device(CUDA_ERROR_ILLEGAL_ADDRESS);
    enqueue(stream, [=, name = function->name, thread = function->bind(arguments[0])] {
      run_grid(name, {grid_x, grid_y, grid_z}, block_x, shared_bytes, thread);
    });
    return CUDA_SUCCESS;
  });
}

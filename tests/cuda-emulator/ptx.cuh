// The host's twin of kernels/src/cuda/ptx.cuh, which documents each function, and of the built-ins that kernels use.
#pragma once
#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "thread.h"

#undef __forceinline__
#define __forceinline__ inline

#define KERNEL(name, max_threads, Args)                                                                          \
  static void name(Args args);                                                                                   \
  static const bool name##_is_registered = emulator::register_kernel(#name, max_threads, [](const void* bytes) { \
    Args args;                                                                                                   \
    memcpy(&args, bytes, sizeof args);                                                                           \
    return [args] { name(args); };                                                                               \
  });                                                                                                            \
  static void name(Args args)

using std::max;
using std::min;

inline float __uint_as_float(uint32_t bits) { return std::bit_cast<float>(bits); }
inline void __syncthreads() { emulator::join_block(); }

inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t selector) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  uint32_t result = 0;
  for (int i = 0; i < 4; i++) result |= (bytes >> (selector >> 4 * i & 7) * 8 & 0xff) << 8 * i;
  return result;
}

template <typename T>
T __shfl_sync(unsigned mask, T value, unsigned source_lane) {
  if (mask != 0xffffffff) emulator::die("shuffles among some lanes are not modelled");
  uint32_t* in = emulator::warp_input();
  in[0] = std::bit_cast<uint32_t>(value);
  in[1] = source_lane % 32;
  return std::bit_cast<T>(*emulator::join_warp(emulator::shuffle));
}

template <typename T>
T __shfl_xor_sync(unsigned mask, T value, unsigned distance) {
  return __shfl_sync(mask, value, threadIdx.x ^ distance);
}

inline uint8_t* shared_memory() { return emulator::shared_base(); }

inline void copy_async(void* shared, const void* global, bool present = true) {
  emulator::start_copy(shared, present ? global : nullptr);
}

inline void commit_copies() { emulator::close_copy_group(); }

template <int kPending>
void wait_for_copies() {
  emulator::finish_copies(kPending);
}

inline void load_matrices(uint32_t (&fragment)[4], const void* row,
                          emulator::WarpOperation operation = emulator::load_matrices) {
  emulator::check_shared_chunk(row);
  memcpy(emulator::warp_input(), row, 16);
  memcpy(fragment, emulator::join_warp(operation), sizeof fragment);
}

inline void load_matrices_transposed(uint32_t (&fragment)[4], const void* row) {
  load_matrices(fragment, row, emulator::load_matrices_transposed);
}

inline void mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  uint32_t* in = emulator::warp_input();
  memcpy(in, a, sizeof a);
  in[4] = b0;
  in[5] = b1;
  memcpy(in + 6, c, sizeof c);
  memcpy(c, emulator::join_warp(emulator::multiply_accumulate), sizeof c);
}

inline uint32_t pack_bf16(float first, float second) {
  const auto nearest_even = [](float x) -> uint32_t {
    const uint32_t bits = std::bit_cast<uint32_t>(x);
    return std::isnan(x) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  };
  return nearest_even(first) | nearest_even(second) << 16;
}

inline float flush_subnormal(float x) { return std::fpclassify(x) == FP_SUBNORMAL ? std::copysign(0.0f, x) : x; }
inline float power_of_two(float x) { return flush_subnormal(exp2f(x)); }
inline float reciprocal(float x) { return flush_subnormal(1.0f / flush_subnormal(x)); }

// What a running kernel thread can ask of its block and its warp.
#pragma once
#include "emulator.h"

extern uint3 threadIdx, blockIdx;
extern dim3 blockDim, gridDim;

namespace emulator {

// What each lane brings to an operation of the whole warp, and takes from it.
struct Exchange {
  uint32_t in[32][10];
  uint32_t out[32][4];
};
using WarpOperation = void (*)(Exchange&);

void shuffle(Exchange&);                   // in: a value, and the lane to read
void load_matrices(Exchange&);             // in: the 16 bytes of this lane's row
void load_matrices_transposed(Exchange&);  // in: likewise
void multiply_accumulate(Exchange&);       // in: a[4], b[2], c[4]

// This lane's `in`, to be filled before `join_warp`.
uint32_t* warp_input();
// Waits until all 32 lanes ask for the same operation, and returns this lane's `out`.
const uint32_t* join_warp(WarpOperation operation);
void join_block();

uint8_t* shared_base();
// Dies unless these are 16 aligned bytes of the shared memory that the launch asked for.
void check_shared_chunk(const void* chunk);

// `source` is null for zeros. The target is poison from now until `finish_copies` reaches its group.
void start_copy(void* target, const void* source);
void close_copy_group();
void finish_copies(unsigned pending_groups);

}  // namespace emulator

// The id of each row's largest logit: the lowest on a tie. NaN never wins.
#include "cuda/common.cuh"

struct ArgmaxArgs {
  const float* logits;  // [row][width]
  uint32_t* ids;
  uint32_t width;
};

namespace greedy {

constexpr int kThreads = kLanes * kLanes;

struct Candidate {
  float logit;
  uint32_t id;
};

__device__ __forceinline__ Candidate better(Candidate best, Candidate other) {
  return other.logit > best.logit || (other.logit == best.logit && other.id < best.id) ? other : best;
}

__device__ __forceinline__ Candidate best_of_warp(Candidate best) {
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    best =
        better(best, {__shfl_xor_sync(kAllLanes, best.logit, distance), __shfl_xor_sync(kAllLanes, best.id, distance)});
  }
  return best;
}

}  // namespace greedy

// A block takes a row, and has a candidate of shared memory for each warp.
KERNEL(argmax, greedy::kThreads, ArgmaxArgs) {
  using namespace greedy;
  const float* logits = args.logits + size_t{blockIdx.x} * args.width;
  Candidate best = {-INFINITY, 0};
#pragma unroll 16
  for (uint32_t id = threadIdx.x; id < args.width; id += kThreads) best = better(best, {logits[id], id});

  Candidate* warp_best = reinterpret_cast<Candidate*>(shared_memory());
  best = best_of_warp(best);
  if (lane() == 0) warp_best[warp()] = best;
  __syncthreads();
  if (warp() != 0) return;
  best = best_of_warp(warp_best[lane()]);
  if (lane() == 0) args.ids[blockIdx.x] = best.id;
}

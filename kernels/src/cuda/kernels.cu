// Every kernel, as one module. build.rs compiles this for GPUs, and the emulated driver for the host.
#include "cuda/ceilings.cu"
#include "cuda/mailbox.cu"
#include "ops/argmax/argmax.cu"
#include "ops/attention/attention.cu"
#include "ops/embed/embed.cu"
#include "ops/matmul/matmul.cu"
#include "ops/norm/norm.cu"
#include "ops/rope/rope.cu"

// A stand-in for the NVIDIA driver, NVRTC, cuBLAS and NCCL, for tests only. It
// is compiled against the real headers and is stricter than the real thing: it
// checks contexts and address ranges, fills new memory with NaN, and runs each
// stream on a thread, so that a missing wait gives wrong numbers.
//
//   STANDIN_GPUS       how many GPUs there are; default 4
//   STANDIN_ARCH       their compute capability; default 90
//   STANDIN_SCHEDULE   random, slow-compute, slow-comm or slow-upload: delays in the streams
//   STANDIN_NCCL       the version that NCCL reports, such as 22602
//   STANDIN_SEED       fixes the order of a kernel's blocks and threads
//   STANDIN_DROP_WAIT  compute or comm: that stream ignores cuStreamWaitEvent
//   STANDIN_KERNELS    the folder for kernel sources and their host builds
//
// A stream of raised priority counts as the communication stream. A stream
// holds kQueueDepth pieces of work. One more blocks its caller, and with it
// every query of an event in that context, as the real driver's lock may.
#pragma once
#include <cuda.h>

#include <cstdio>
#include <cstdlib>
#include <functional>
#include <string>

namespace standin {

inline std::string setting(const char *name) {
  const char *value = getenv(name);
  return value ? value : "";
}

// Ends the process over a misuse that real hardware would not report.
[[noreturn]] inline void die(const std::string &why) {
  fprintf(stderr, "stand-in: %s\n", why.c_str());
  _Exit(70);
}

// The ordinal of the calling thread's GPU, or -1 if it has no context.
int current_gpu();
// Whether one allocation holds all the bytes.
bool on_device(const void *start, size_t bytes);
// Queues work on a stream of the current context.
CUresult enqueue(CUstream stream, std::function<void()> work);
// Waits for all streams of the current context.
void drain();

// What tests read through standin_count.
enum Counter {
  kBytesUp, kBytesDown, kLiveObjects, kCompilations, kCommunicators, kAborts,
  kLaunches,           // kernels and products
  kWaits,              // queries that found the work done, each of which ends a wait
  kBytesUpBeside,      // uploaded on a stream that runs no kernels
  kLargestCollective,  // in bytes
  kCounters
};
constexpr size_t kQueueDepth = 1024;
long counted(Counter counter);
inline int arch() { return setting("STANDIN_ARCH").empty() ? 90 : std::stoi(setting("STANDIN_ARCH")); }
// Queues a kernel or a product.
CUresult launch(CUstream stream, std::function<void()> work);
// Whether the stream has ever been given one.
bool computes(CUstream stream);
void count(Counter counter, long change);

// A "cubin" is this mark and the path of a shared object.
inline const std::string kImageMark("\0sm_90\0", 7);

}  // namespace standin

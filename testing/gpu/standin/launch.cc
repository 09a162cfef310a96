// The driver's modules and launches. A kernel with barriers gets a fiber for
// each thread of a block. Blocks run in a random order, and so do a block's
// threads between each two barriers, so that a race inside a kernel shows.
#include <dlfcn.h>

#include <algorithm>
#include <cstring>
#include <mutex>
#include <numeric>
#include <random>
#include <vector>

#include "standin.h"

using namespace standin;

#ifndef __x86_64__
#error "the stand-in's fibers are written for x86-64"
#endif

// Saves the callee-saved registers and the stack pointer, and resumes another.
extern "C" void switch_stack(void **save, void *resume);
asm(R"(.pushsection .text
switch_stack:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
.popsection)");

#include "kernel_interface.h"

struct CUfunc_st : standin_kernel {};
struct CUmod_st { CUfunction function; };

namespace {

constexpr unsigned kMaxThreads = 1024, kStackWords = 2048 + 8;

// Kernels keep their indices and shared memory in globals, so one runs at a time.
std::mutex running;
CUfunction kernel;
unsigned long long *arguments;
void *scheduler, *fibers[kMaxThreads];
alignas(16) void *stacks[kMaxThreads][kStackWords];
unsigned finished;

void barrier() { switch_stack(&fibers[kernel->thread], scheduler); }

void fiber() {
  kernel->run(arguments);
  finished++;
  barrier();
}

std::minstd_rand &dice() {
  static std::minstd_rand random(setting("STANDIN_SEED").empty() ? std::random_device{}() : std::stoul(setting("STANDIN_SEED")));
  return random;
}

std::vector<unsigned> shuffled(unsigned count) {
  std::vector<unsigned> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), dice());
  return order;
}

// Calls run once for each thread. Shuffling anew would cost more than most
// kernels, so it walks the launch's own shuffle from a random start, either way.
template <class Run> void each_thread(const std::vector<unsigned> &order, Run run) {
  const unsigned threads = order.size(), step = dice()() & 256 ? 1 : threads - 1;
  for (unsigned i = 0, at = dice()() % threads; i < threads; i++) {
    kernel->thread = order[at];
    run();
    at += step;
    if (at >= threads) at -= threads;
  }
}

void run_block(const std::vector<unsigned> &order) {
  if (!kernel->has_barriers) return each_thread(order, [] { kernel->run(arguments); });
  for (unsigned i = 0; i < order.size(); i++) {
    stacks[i][kStackWords - 2] = (void *)fiber;
    fibers[i] = &stacks[i][kStackWords - 8];
  }
  for (finished = 0; finished < order.size();) {
    if (finished) die(std::string(kernel->name) + ": some threads of a block skipped a barrier");
    each_thread(order, [] { switch_stack(&scheduler, fibers[kernel->thread]); });
  }
}

}  // namespace

extern "C" {

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
  if (current_gpu() < 0) return CUDA_ERROR_INVALID_CONTEXT;
  if (memcmp(image, kImageMark.data(), kImageMark.size())) return CUDA_ERROR_INVALID_IMAGE;
  // Kernels are linked to nothing, and find their mathematics here.
  dlopen("libm.so.6", RTLD_NOW | RTLD_GLOBAL);
  void *library = dlopen((const char *)image + kImageMark.size(), RTLD_NOW);
  if (!library) die(dlerror());
  *module = new CUmod_st{(CUfunction)dlsym(library, "standin_entry")};
  count(kLiveObjects, 1);
  return CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule module) {
  if (current_gpu() < 0) return CUDA_ERROR_INVALID_CONTEXT;
  delete module;
  count(kLiveObjects, -1);
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
  *function = module->function;
  return strcmp(name, module->function->name) ? CUDA_ERROR_NOT_FOUND : CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned blocks, unsigned grid_y, unsigned grid_z, unsigned threads, unsigned block_y,
                        unsigned block_z, unsigned shared, CUstream stream, void **params, void **extra) {
  if (!function) return CUDA_ERROR_INVALID_HANDLE;
  if (!blocks || blocks >> 31 || !threads || threads > kMaxThreads || function->params * 8 > 4096) return CUDA_ERROR_INVALID_VALUE;
  if (grid_y != 1 || grid_z != 1 || block_y != 1 || block_z != 1 || shared || extra) return CUDA_ERROR_NOT_SUPPORTED;
  std::vector<unsigned long long> values(function->params);
  for (size_t i = 0; i < values.size(); i++) memcpy(&values[i], params[i], 8);
  return launch(stream, [=]() mutable {
    std::lock_guard lock(running);
    kernel = function, arguments = values.data();
    kernel->barrier = barrier;
    const std::vector<unsigned> order = shuffled(threads);
    for (unsigned block : shuffled(blocks)) {
      kernel->block = block;
      run_block(order);
    }
  });
}

}  // extern "C"

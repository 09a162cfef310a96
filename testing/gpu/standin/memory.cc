// The driver's allocations and copies.
#include <sys/mman.h>

#include <cstring>
#include <map>
#include <mutex>

#include "standin.h"

using namespace standin;

namespace {

constexpr size_t kPage = 4096;
// Larger allocations stay untouched, so that a test can use a few elements of
// many gigabytes.
constexpr size_t kSparse = 1ul << 30;

size_t round_up(size_t n, size_t unit) { return (n + unit - 1) / unit * unit; }

// Each allocation ends, as nearly as alignment allows, at a page that faults.
struct Heap {
  std::mutex mutex;
  std::map<const char *, size_t> sizes;

  CUresult allocate(void **made, size_t size, bool poison) {
    if (current_gpu() < 0) return CUDA_ERROR_INVALID_CONTEXT;
    if (size == 0) return CUDA_ERROR_INVALID_VALUE;
    if (size > 64ul << 30) return CUDA_ERROR_OUT_OF_MEMORY;
    const size_t mapped = round_up(size, kPage);
    char *pages = (char *)mmap(nullptr, mapped + kPage, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (pages == MAP_FAILED) return CUDA_ERROR_OUT_OF_MEMORY;
    mprotect(pages + mapped, kPage, PROT_NONE);
    if (poison) memset(pages, 0xff, mapped);
    *made = pages + mapped - round_up(size, 256);
    std::lock_guard lock(mutex);
    sizes[(char *)*made] = size;
    count(kLiveObjects, 1);
    return CUDA_SUCCESS;
  }

  CUresult release(void *start) {
    if (current_gpu() < 0) return CUDA_ERROR_INVALID_CONTEXT;
    drain();
    std::lock_guard lock(mutex);
    auto found = sizes.find((char *)start);
    if (found == sizes.end()) return CUDA_ERROR_INVALID_VALUE;
    munmap((void *)((size_t)start / kPage * kPage), round_up(found->second, kPage) + kPage);
    sizes.erase(found);
    count(kLiveObjects, -1);
    return CUDA_SUCCESS;
  }

  bool holds(const void *start, size_t bytes) {
    std::lock_guard lock(mutex);
    auto found = sizes.upper_bound((const char *)start);
    return found != sizes.begin() && (--found, (const char *)start + bytes <= found->first + found->second);
  }
};

Heap &device = *new Heap, &pinned = *new Heap;

}  // namespace

bool standin::on_device(const void *start, size_t bytes) { return device.holds(start, bytes); }

extern "C" {

CUresult cuMemAlloc(CUdeviceptr *made, size_t size) { return device.allocate((void **)made, size, size < kSparse); }
CUresult cuMemFree(CUdeviceptr start) { return device.release((void *)start); }
CUresult cuMemAllocHost(void **made, size_t size) { return pinned.allocate(made, size, false); }
CUresult cuMemFreeHost(void *start) { return pinned.release(start); }

CUresult cuMemGetInfo(size_t *free, size_t *total) {
  *free = *total = 64ul << 30;
  return current_gpu() < 0 ? CUDA_ERROR_INVALID_CONTEXT : CUDA_SUCCESS;
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t bytes, CUstream stream) {
  if (!on_device((void *)to, bytes)) return CUDA_ERROR_INVALID_VALUE;
  return enqueue(stream, [=] {
    if (bytes < kSparse || value) memset((void *)to, value, bytes);
    else madvise((void *)(to / kPage * kPage), bytes, MADV_DONTNEED);
  });
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t bytes, CUstream stream) {
  if (!on_device((void *)to, bytes) || !pinned.holds(from, bytes)) return CUDA_ERROR_INVALID_VALUE;
  count(kBytesUp, bytes);
  if (!computes(stream)) count(kBytesUpBeside, bytes);
  return enqueue(stream, [=] { memcpy((void *)to, from, bytes); });
}

CUresult cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t bytes, CUstream stream) {
  if (!on_device((void *)from, bytes) || !pinned.holds(to, bytes)) return CUDA_ERROR_INVALID_VALUE;
  count(kBytesDown, bytes);
  return enqueue(stream, [=] { memcpy(to, (void *)from, bytes); });
}

}  // extern "C"

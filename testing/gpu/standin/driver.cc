// The driver's devices, contexts, streams and events.
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <future>
#include <memory>
#include <mutex>
#include <random>
#include <set>
#include <thread>
#include <vector>

#include "standin.h"

using namespace standin;
using Clock = std::chrono::steady_clock;

struct CUctx_st {
  std::atomic<int> holders;
  std::mutex mutex, driver_lock;
  std::set<CUstream> streams;
};

struct CUstream_st {
  CUcontext context;
  std::string lane;
  std::mutex mutex;
  std::condition_variable changed;
  std::deque<std::function<void()>> queue;  // the front is running
  bool closing = false;
  std::atomic<bool> computes{false};
  std::thread worker;

  void run() {
    const std::string schedule = setting("STANDIN_SCHEDULE");
    std::minstd_rand random(std::random_device{}());
    std::unique_lock lock(mutex);
    for (;;) {
      changed.wait(lock, [&] { return closing || !queue.empty(); });
      if (queue.empty()) return;
      auto work = std::move(queue.front());
      lock.unlock();
      long micros = 0;
      if (schedule == "random" && random() % 8 == 0) micros = random() % 400;
      if (schedule == "slow-" + lane) micros = lane == "comm" ? 1000 : 100;
      if (schedule == "slow-upload" && lane != "comm" && !computes) micros = 5000;
      std::this_thread::sleep_for(std::chrono::microseconds(micros));
      work();
      lock.lock();
      queue.pop_front();
      if (queue.empty() || queue.size() == kQueueDepth - 1) changed.notify_all();
    }
  }

  void drain() {
    std::unique_lock lock(mutex);
    changed.wait(lock, [&] { return queue.empty(); });
  }
};

struct CUevent_st {
  bool timed;
  std::shared_future<Clock::time_point> firing;  // of the latest record

  bool pending() const { return firing.valid() && firing.wait_for(std::chrono::seconds(0)) != std::future_status::ready; }
};

namespace {

constexpr int kMaxGPUs = 16;
CUcontext const contexts = new CUctx_st[kMaxGPUs]();
thread_local std::vector<CUcontext> current;
std::atomic<int> gpus;  // none until cuInit
std::atomic<long> counters[kCounters];
std::atomic<bool> faulted;

CUresult check(CUstream stream) {
  if (current.empty()) return CUDA_ERROR_INVALID_CONTEXT;
  if (faulted) return CUDA_ERROR_ILLEGAL_ADDRESS;
  return stream && stream->context == current.back() ? CUDA_SUCCESS : CUDA_ERROR_INVALID_HANDLE;
}

}  // namespace

int standin::current_gpu() { return current.empty() ? -1 : current.back() - contexts; }

void standin::count(Counter counter, long change) { counters[counter] += change; }

CUresult standin::enqueue(CUstream stream, std::function<void()> work) {
  if (CUresult result = check(stream)) return result;
  std::lock_guard driver(stream->context->driver_lock);
  std::unique_lock lock(stream->mutex);
  stream->changed.wait(lock, [&] { return stream->queue.size() < kQueueDepth; });
  stream->queue.push_back(std::move(work));
  stream->changed.notify_all();
  return CUDA_SUCCESS;
}

CUresult standin::launch(CUstream stream, std::function<void()> work) {
  if (CUresult result = check(stream)) return result;
  count(kLaunches, 1);
  stream->computes = true;
  return enqueue(stream, std::move(work));
}

bool standin::computes(CUstream stream) { return stream && stream->computes; }

long standin::counted(Counter counter) { return counters[counter]; }

void standin::drain() {
  std::lock_guard lock(current.back()->mutex);
  for (CUstream stream : current.back()->streams) stream->drain();
}

extern "C" {

long standin_count(int counter) { return counters[counter]; }

// From now on streams report what a kernel's stray access would cause.
void standin_fault() { faulted = true; }

CUresult cuInit(unsigned flags) {
  const std::string wanted = setting("STANDIN_GPUS");
  gpus = wanted.empty() ? 4 : std::min(std::stoi(wanted), kMaxGPUs);
  return flags ? CUDA_ERROR_INVALID_VALUE : gpus ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}

CUresult cuGetErrorName(CUresult error, const char **name) {
  *name = "CUDA_ERROR_ILLEGAL_ADDRESS";
  return error == CUDA_ERROR_ILLEGAL_ADDRESS ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuDriverGetVersion(int *version) { return *version = 13000, CUDA_SUCCESS; }

CUresult cuDeviceGetCount(int *count) { return (*count = gpus) ? CUDA_SUCCESS : CUDA_ERROR_NOT_INITIALIZED; }

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
  *device = ordinal;
  return ordinal >= 0 && ordinal < gpus ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceGetName(char *name, int size, CUdevice) { return snprintf(name, size, "Stand-in"), CUDA_SUCCESS; }

CUresult cuDeviceTotalMem(size_t *bytes, CUdevice) { return *bytes = 64ul << 30, CUDA_SUCCESS; }

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice) {
  if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) return *value = arch() / 10, CUDA_SUCCESS;
  if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR) return *value = arch() % 10, CUDA_SUCCESS;
  return CUDA_ERROR_NOT_SUPPORTED;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
  (*context = &contexts[device])->holders++;
  count(kLiveObjects, 1);
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
  if (contexts[device].holders-- <= 0) die("a context was released twice");
  count(kLiveObjects, -1);
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  if (!context || !context->holders) return CUDA_ERROR_INVALID_CONTEXT;
  current.push_back(context);
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext *context) {
  if (current.empty()) return CUDA_ERROR_INVALID_CONTEXT;
  if (context) *context = current.back();
  current.pop_back();
  return CUDA_SUCCESS;
}

CUresult cuCtxGetStreamPriorityRange(int *least, int *greatest) {
  *least = 0, *greatest = -5;
  return current.empty() ? CUDA_ERROR_INVALID_CONTEXT : CUDA_SUCCESS;
}

CUresult cuStreamCreateWithPriority(CUstream *made, unsigned flags, int priority) {
  if (current.empty()) return CUDA_ERROR_INVALID_CONTEXT;
  if (flags != CU_STREAM_NON_BLOCKING) die("a stream would synchronise with the null stream");
  CUstream stream = *made = new CUstream_st{current.back(), priority < 0 ? "comm" : "compute"};
  stream->worker = std::thread([stream] { stream->run(); });
  std::lock_guard lock(stream->context->mutex);
  stream->context->streams.insert(stream);
  count(kLiveObjects, 1);
  return CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream stream) {
  if (current.empty()) return CUDA_ERROR_INVALID_CONTEXT;
  {
    std::scoped_lock lock(stream->context->mutex, stream->mutex);
    stream->context->streams.erase(stream);
    stream->closing = true;
    stream->changed.notify_all();
  }
  stream->worker.join();
  delete stream;
  count(kLiveObjects, -1);
  return CUDA_SUCCESS;
}

CUresult cuStreamQuery(CUstream stream) {
  if (CUresult result = check(stream)) return result;
  std::lock_guard lock(stream->mutex);
  return stream->queue.empty() ? (count(kWaits, 1), CUDA_SUCCESS) : CUDA_ERROR_NOT_READY;
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned) {
  if (CUresult result = check(stream)) return result;
  if (!event->firing.valid() || setting("STANDIN_DROP_WAIT") == stream->lane) return CUDA_SUCCESS;
  return enqueue(stream, [firing = event->firing] { firing.wait(); });
}

CUresult cuEventCreate(CUevent *event, unsigned flags) {
  if (current.empty()) return CUDA_ERROR_INVALID_CONTEXT;
  *event = new CUevent_st{!(flags & CU_EVENT_DISABLE_TIMING)};
  count(kLiveObjects, 1);
  return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent event) {
  if (current.empty()) return CUDA_ERROR_INVALID_CONTEXT;
  delete event;
  count(kLiveObjects, -1);
  return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  if (CUresult result = check(stream)) return result;
  auto fired = std::make_shared<std::promise<Clock::time_point>>();
  event->firing = fired->get_future();
  return enqueue(stream, [fired] { fired->set_value(Clock::now()); });
}

CUresult cuEventQuery(CUevent event) {
  if (current.empty()) return CUDA_ERROR_INVALID_CONTEXT;
  std::lock_guard driver(current.back()->driver_lock);
  return faulted ? CUDA_ERROR_ILLEGAL_ADDRESS : event->pending() ? CUDA_ERROR_NOT_READY : (count(kWaits, 1), CUDA_SUCCESS);
}

// Like a driver before 12.8, the stand-in has no cuEventElapsedTime_v2.
CUresult cuEventElapsedTime(float *millis, CUevent start, CUevent end) {
  if (current.empty()) return CUDA_ERROR_INVALID_CONTEXT;
  for (CUevent event : {start, end}) {
    if (!event->timed || !event->firing.valid()) return CUDA_ERROR_INVALID_HANDLE;
    if (event->pending()) return CUDA_ERROR_NOT_READY;
  }
  *millis = std::chrono::duration<float, std::milli>(end->firing.get() - start->firing.get()).count();
  return CUDA_SUCCESS;
}

}  // extern "C"

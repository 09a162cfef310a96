// NCCL over shared memory. As between real GPUs of one host, nothing notices a
// dead peer: a collective holds its stream until the communicator is aborted.
// Starting, finalizing and every third collective return ncclInProgress, and
// take effect only once polled.
#include <fcntl.h>
#include <nccl.h>
#include <sched.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <memory>
#include <mutex>
#include <random>

#include "standin.h"

using namespace standin;

namespace {

constexpr size_t kChunk = 256 << 10;
std::atomic<bool> network_failed;
// Communicators that run at once can deadlock, so that is a misuse here.
std::atomic<int> unfinished_calls;
std::atomic<CUstream> busy_stream;

// One rank's part of the shared memory.
struct Seat {
  std::atomic<long> arrivals;
  size_t gpu;
  std::atomic<size_t> call;  // what the rank thinks the collective is
  alignas(64) char data[kChunk];
};

struct Table {
  int rank, ranks, gpu;
  Seat *seats;
  std::atomic<bool> aborted{false};
  std::atomic<int> queued{0};
  std::atomic<ncclResult_t> failure{ncclSuccess};

  ~Table() { munmap(seats, ranks * sizeof(Seat)); }

  bool all_arrived() const {
    return std::all_of(seats, seats + ranks, [&](const Seat &seat) { return seat.arrivals >= seats[rank].arrivals; });
  }

  bool barrier() {
    if (aborted) return false;
    seats[rank].arrivals++;
    for (int spins = 0; !all_arrived() && !aborted; spins++) spins < 50 ? sched_yield() : usleep(50);
    return !aborted;
  }

  // Offers the bytes at from to all ranks, a chunk at a time.
  void exchange(size_t call, const char *from, size_t bytes, const std::function<void(size_t done, size_t size)> &take) {
    for (size_t done = 0; done < bytes; done += kChunk) {
      const size_t size = std::min(kChunk, bytes - done);
      seats[rank].call = call;
      memcpy(seats[rank].data, from + done, size);
      if (!barrier()) return;
      if (std::any_of(seats, seats + ranks, [&](const Seat &seat) { return seat.call != call; })) {
        while (!aborted) usleep(1000);
        return;
      }
      take(done, size);
      if (!barrier()) return;
    }
  }
};

// The arithmetic is that of the built-in transports, so that their tests apply
// bit for bit. Real NCCL has its own order, and scales a mean before it sums.
// Like it, this rounds 1/n to the elements' type.
template <class T, class Wide> void reduce(const Table &table, ncclRedOp_t op, char *to, size_t bytes) {
  for (size_t i = 0; i < bytes / sizeof(T); i++) {
    Wide total = Wide(((T *)table.seats[0].data)[i]);
    for (int rank = 1; rank < table.ranks; rank++) {
      const Wide x = Wide(((T *)table.seats[rank].data)[i]);
      total = op == ncclMax ? std::max(total, x) : op == ncclMin ? std::min(total, x) : total + x;
    }
    ((T *)to)[i] = T(op == ncclAvg ? total * Wide(T(Wide(1) / table.ranks)) : total);
  }
}

struct Type {
  size_t size;
  void (*reduce)(const Table &, ncclRedOp_t, char *, size_t);
};

Type type_of(ncclDataType_t type) {
  switch (type) {
    case ncclUint8: return {1, reduce<unsigned char, unsigned>};
    case ncclInt32: return {4, reduce<int, long>};
    case ncclInt64: return {8, reduce<long, long>};
    case ncclFloat16: return {2, reduce<__half, float>};
    case ncclBfloat16: return {2, reduce<__nv_bfloat16, float>};
    case ncclFloat32: return {4, reduce<float, float>};
    case ncclFloat64: return {8, reduce<double, double>};
    default: die("an element type that the stand-in lacks");
  }
}

}  // namespace

struct ncclComm {
  std::shared_ptr<Table> table;
  std::function<ncclResult_t()> unfinished;  // polled until it stops returning ncclInProgress
  long calls = 0;
  bool finalized = false;
  std::atomic<bool> entered{false};
};

namespace {

struct OneCaller {
  ncclComm_t comm;
  OneCaller(ncclComm_t comm) : comm(comm) {
    if (comm->entered.exchange(true)) die("two threads are inside one NCCL communicator");
  }
  ~OneCaller() { comm->entered = false; }
};

ncclResult_t submit(ncclComm_t comm, const void *from, size_t from_bytes, void *to, size_t to_bytes, CUstream stream, std::function<void(Table &)> work) {
  OneCaller caller(comm);
  if (comm->unfinished || comm->finalized) die("NCCL was called while it was still at work, or finalized");
  if (comm->table->gpu != current_gpu() || !on_device(from, from_bytes) || !on_device(to, to_bytes)) return ncclInvalidArgument;
  count(kLargestCollective, std::max(0l, long(std::max(from_bytes, to_bytes)) - counted(kLargestCollective)));
  auto queue = [table = comm->table, stream, work] {
    if (unfinished_calls++ && busy_stream != stream) die("two NCCL communicators are at work on different streams");
    busy_stream = stream;
    table->queued++;
    return enqueue(stream, [table, work] { work(*table), unfinished_calls--, table->queued--; }) ? ncclUnhandledCudaError : ncclSuccess;
  };
  if (comm->calls++ % 3) return queue();
  comm->unfinished = [queue, polls = 0]() mutable { return ++polls < 3 ? ncclInProgress : queue(); };
  return ncclInProgress;
}

size_t describe(int kind, size_t count, ncclDataType_t type, int detail) { return ((count * 4 + kind) * 16 + type) * 1024 + detail; }

}  // namespace

extern "C" {

// From now on every communicator reports a remote error.
void standin_fail_network() { network_failed = true; }

ncclResult_t ncclGetVersion(int *version) {
  return *version = setting("STANDIN_NCCL").empty() ? NCCL_VERSION_CODE : std::stoi(setting("STANDIN_NCCL")), ncclSuccess;
}

const char *ncclGetErrorString(ncclResult_t result) {
  return result == ncclRemoteError ? "remote process exited or there was a network error" : result == ncclInvalidUsage ? "invalid usage" : "invalid argument";
}

const char *ncclGetLastError(ncclComm_t) { return ""; }

// The name lies in the id's last bytes, so that all of it must arrive.
ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
  std::random_device random;
  memset(id, 0, sizeof *id);
  snprintf(id->internal + NCCL_UNIQUE_ID_BYTES - 17, 17, "%08x%08x", random(), random());
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *made, int ranks, ncclUniqueId id, int rank, ncclConfig_t *config) {
  if (config->magic != 0xcafebeef || config->blocking != 0) die("NCCL was not started in non-blocking mode");
  if (current_gpu() < 0) return ncclUnhandledCudaError;
  const std::string path = setting("STANDIN_KERNELS") + "/nccl-" + (id.internal + NCCL_UNIQUE_ID_BYTES - 17);
  const int file = open(path.c_str(), O_CREAT | O_RDWR | O_CLOEXEC, 0600);
  if (file < 0 || ftruncate(file, ranks * sizeof(Seat))) return ncclSystemError;
  auto seats = (Seat *)mmap(nullptr, ranks * sizeof(Seat), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  close(file);
  std::shared_ptr<Table> table(new Table{rank, ranks, current_gpu(), seats});
  seats[rank].gpu = std::hash<std::string>{}(setting("NCCL_HOSTID")) + current_gpu();
  seats[rank].arrivals++;
  *made = new ncclComm{table, [table, path] {
    if (!table->all_arrived()) return ncclInProgress;
    unlink(path.c_str());
    for (int a = 0; a < table->ranks; a++)
      for (int b = 0; b < a; b++)
        if (table->seats[a].gpu == table->seats[b].gpu) return ncclInvalidUsage;
    return ncclSuccess;
  }};
  count(kCommunicators, 1), count(kLiveObjects, 1);
  return ncclInProgress;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *state) {
  OneCaller caller(comm);
  if (network_failed) comm->table->failure = ncclRemoteError;
  *state = comm->table->failure;
  if (*state == ncclSuccess && comm->unfinished && (*state = comm->unfinished()) != ncclInProgress) {
    comm->unfinished = nullptr;
    comm->table->failure = *state;
  }
  return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  OneCaller caller(comm);
  comm->finalized = true;
  comm->unfinished = [table = comm->table] { return table->queued ? ncclInProgress : ncclSuccess; };
  return ncclInProgress;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  if (comm->entered || !comm->finalized || comm->unfinished) die("ncclCommDestroy might block");
  delete comm;
  count(kLiveObjects, -1);
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  if (!comm) return ncclSuccess;
  if (comm->entered) die("NCCL was aborted with another thread inside it");
  const auto table = comm->table;
  table->aborted = true;
  delete comm;
  count(kAborts, 1), count(kLiveObjects, -1);
  // Like the real one, it waits for its kernels, which may be queued behind
  // those of another communicator.
  while (table->queued) usleep(100);
  return ncclSuccess;
}

ncclResult_t ncclAllReduce(const void *from, void *to, size_t count, ncclDataType_t type, ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  const size_t bytes = count * type_of(type).size;
  return submit(comm, from, bytes, to, bytes, stream, [=](Table &table) {
    table.exchange(describe(0, count, type, op), (char *)from, bytes,
                   [&](size_t done, size_t size) { type_of(type).reduce(table, op, (char *)to + done, size); });
  });
}

ncclResult_t ncclBroadcast(const void *from, void *to, size_t count, ncclDataType_t type, int root, ncclComm_t comm, cudaStream_t stream) {
  const size_t bytes = count * type_of(type).size;
  return submit(comm, from, bytes, to, bytes, stream, [=](Table &table) {
    table.exchange(describe(1, count, type, root), (char *)from, bytes,
                   [&](size_t done, size_t size) { memcpy((char *)to + done, table.seats[root].data, size); });
  });
}

ncclResult_t ncclAllGather(const void *from, void *to, size_t count, ncclDataType_t type, ncclComm_t comm, cudaStream_t stream) {
  const size_t bytes = count * type_of(type).size;
  if (from != (char *)to + comm->table->rank * bytes) die("ncclAllGather is not in place");
  return submit(comm, from, bytes, to, bytes * comm->table->ranks, stream, [=](Table &table) {
    table.exchange(describe(2, count, type, 0), (char *)from, bytes, [&](size_t done, size_t size) {
      for (int rank = 0; rank < table.ranks; rank++) memcpy((char *)to + rank * bytes + done, table.seats[rank].data, size);
    });
  });
}

ncclResult_t ncclReduceScatter(const void *from, void *to, size_t count, ncclDataType_t type, ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  const size_t bytes = count * type_of(type).size;
  if (to != (char *)from + comm->table->rank * bytes) die("ncclReduceScatter is not in place");
  return submit(comm, from, bytes * comm->table->ranks, to, bytes, stream, [=](Table &table) {
    for (int owner = 0; owner < table.ranks; owner++) {
      table.exchange(describe(3, count, type, op), (char *)from + owner * bytes, bytes, [&](size_t done, size_t size) {
        if (owner == table.rank) type_of(type).reduce(table, op, (char *)to + done, size);
      });
    }
  });
}

}  // extern "C"

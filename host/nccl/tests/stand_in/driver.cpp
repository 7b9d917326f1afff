// A stand-in for the CUDA driver and NVRTC. A launch runs the real kernel's source, thread by thread.

#include <algorithm>
#include <cstring>
#include <memory>
#include <random>
#include <thread>
#include <utility>
#include <vector>

#include "device.h"

#undef __global__
#undef __device__
#define __global__
#define __device__
static struct { unsigned x; } gridDim, blockDim, blockIdx, threadIdx;
#include "../../src/kernel.cu"

#ifndef REAL_HEADERS
enum CUresult { CUDA_SUCCESS, CUDA_ERROR_OUT_OF_MEMORY = 2, CUDA_ERROR_NOT_READY = 600, CUDA_ERROR_UNKNOWN = 999 };
enum nvrtcResult { NVRTC_SUCCESS };
typedef int CUdevice, CUdevice_attribute;
typedef unsigned long long CUdeviceptr;
typedef struct CUctx_st *CUcontext;
typedef struct CUevent_st *CUevent;
typedef void *CUmodule, *CUfunction, *nvrtcProgram;
#endif

struct CUevent_st {
    std::shared_ptr<bool> is_reached = std::make_shared<bool>(true);
};
struct Allocation {
    size_t bytes;
    int device;
};

std::mutex everything;
static std::map<uint64_t, Allocation> allocations;
static std::vector<CUstream> streams;
static std::map<int, CUstream> default_streams;
static thread_local CUstream own_stream;
static thread_local int device_of_thread = -1;
static thread_local std::map<std::string, long> calls;
static thread_local long calls_before_failure = -1;

int current_device() {
    REQUIRE(device_of_thread >= 0, "no context is current");
    return device_of_thread;
}

static CUstream new_stream() { return streams.emplace_back(new CUstream_st{current_device(), {}}); }

CUstream resolve(CUstream stream) {
    CUstream &named = !stream ? default_streams[current_device()] : stream == (CUstream)2 ? own_stream : stream;
    if (!named) named = new_stream();
    REQUIRE(named->device == current_device(), "a stream is of another context than the current one");
    return named;
}

char *memory(int device, uint64_t address, size_t bytes) {
    auto after = allocations.upper_bound(address);
    REQUIRE(after != allocations.begin(), "an address is not allocated");
    auto [start, allocation] = *--after;
    REQUIRE(address + bytes <= start + allocation.bytes, "memory is freed, or used past its end");
    REQUIRE(allocation.device == device, "memory is of another device");
    return (char *)address;
}

static void run_streams() {
    static std::mt19937 random;
    for (bool has_moved = true; std::exchange(has_moved, false);) {
        std::shuffle(streams.begin(), streams.end(), random);
        for (CUstream stream : streams) {
            for (; !stream->tasks.empty() && stream->tasks.front()(); has_moved = true) stream->tasks.pop_front();
        }
    }
}

void wait_until(std::unique_lock<std::mutex> &lock, const Task &is_done) {
    for (int turns = 0; run_streams(), !is_done(); turns++) {
        REQUIRE(turns < 600000, "a wait without a timeout never ends");
        lock.unlock();
        std::this_thread::sleep_for(std::chrono::microseconds(100));
        lock.lock();
    }
}

bool fails(const char *function) {
    calls[function]++;
    return calls_before_failure-- == 0;
}

template <class Work> static CUresult queue(CUstream stream, Work work) {
    LOCKED;
    resolve(stream)->tasks.push_back([=, device = current_device()] { return work(device), true; });
    return CUDA_SUCCESS;
}

template <class T, class Value> static CUresult give(T *place, Value value) { return *place = (T)value, CUDA_SUCCESS; }

extern "C" {
// How often this thread has called a function that can fail.
long StandInCalls(const char *function) { return calls[function]; }
// Makes a later one of those calls fail, and gives how many were left before the last one that was asked for.
long StandInFailAfter(long count) { return std::exchange(calls_before_failure, count); }

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }
CUresult cuGetErrorString(CUresult, const char **text) { return give(text, "a failure of the stand-in"); }
// Tests take other numbers, so that each has devices of its own.
CUresult cuDeviceGetCount(int *count) { return give(count, 4); }
CUresult cuDeviceGet(CUdevice *device, int ordinal) { return give(device, ordinal); }
CUresult cuDeviceGetName(char *name, int, CUdevice) { return strcpy(name, "stand-in"), CUDA_SUCCESS; }
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute, CUdevice) { return give(value, 8); }
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) { return give(context, device + 1l); }
CUresult cuDevicePrimaryCtxRelease_v2(CUdevice) { return CUDA_SUCCESS; }
CUresult cuCtxGetCurrent(CUcontext *context) { return give(context, device_of_thread + 1l); }
CUresult cuCtxSetCurrent(CUcontext context) { return give(&device_of_thread, (long)context - 1); }

CUresult cuCtxSynchronize() {
    LOCKED;
    auto is_idle = [](CUstream stream) { return stream->device != current_device() || stream->tasks.empty(); };
    wait_until(lock, [&] { return std::all_of(streams.begin(), streams.end(), is_idle); });
    return CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream *stream, unsigned) {
    LOCKED;
    return give(stream, new_stream());
}
CUresult cuStreamDestroy_v2(CUstream) { return CUDA_SUCCESS; }

CUresult cuStreamQuery(CUstream stream) {
    LOCKED;
    run_streams();
    return resolve(stream)->tasks.empty() ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult cuStreamSynchronize(CUstream stream) {
    LOCKED;
    wait_until(lock, [&] { return resolve(stream)->tasks.empty(); });
    return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent *event, unsigned) { return give(event, new CUevent_st); }
CUresult cuEventDestroy_v2(CUevent event) { return delete event, CUDA_SUCCESS; }

CUresult cuEventRecord(CUevent event, CUstream stream) {
    auto is_reached = event->is_reached = std::make_shared<bool>(false);
    return queue(stream, [=](int) { *is_reached = true; });
}

CUresult cuEventQuery(CUevent event) {
    LOCKED;
    run_streams();
    return *event->is_reached ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned) {
    LOCKED;
    resolve(stream)->tasks.push_back([is_reached = event->is_reached] { return *is_reached; });
    return CUDA_SUCCESS;
}

CUresult cuMemAllocAsync(CUdeviceptr *address, size_t bytes, CUstream) {
    if (fails("cuMemAllocAsync")) return CUDA_ERROR_OUT_OF_MEMORY;
    LOCKED;
    *address = (CUdeviceptr)memset(malloc(bytes + 1), 0x6d, bytes);
    allocations[*address] = {bytes, current_device()};
    return CUDA_SUCCESS;
}

CUresult cuMemFreeAsync(CUdeviceptr address, CUstream stream) {
    return queue(stream, [=](int device) {
        free(memory(device, address, 0));
        allocations.erase(address);
    });
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char byte, size_t bytes, CUstream stream) {
    return queue(stream, [=](int device) { memset(memory(device, to, bytes), byte, bytes); });
}

CUresult cuMemcpyHtoDAsync_v2(CUdeviceptr to, const void *from, size_t bytes, CUstream stream) {
    std::string staged((const char *)from, bytes);
    return queue(stream, [=](int device) { staged.copy(memory(device, to, bytes), bytes); });
}

// A copy to memory that is not pinned has ended when the call does.
CUresult cuMemcpyDtoHAsync_v2(void *to, CUdeviceptr from, size_t bytes, CUstream stream) {
    queue(stream, [=](int device) { memcpy(to, memory(device, from, bytes), bytes); });
    return cuStreamSynchronize(stream);
}

CUresult cuMemcpyDtoDAsync_v2(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
    if (fails("cuMemcpyDtoDAsync")) return CUDA_ERROR_UNKNOWN;
    REQUIRE(to + bytes <= from || from + bytes <= to, "a copy overlaps itself");
    return queue(stream, [=](int device) { memcpy(memory(device, to, bytes), memory(device, from, bytes), bytes); });
}

CUresult cuModuleLoadData(CUmodule *module, const void *) { return give(module, 1l); }

CUresult cuModuleGetFunction(CUfunction *function, CUmodule, const char *name) {
    REQUIRE(std::string(name) == "shardwright_tree", "there is no such kernel");
    return give(function, current_device() + 1l);
}

CUresult cuLaunchKernel(CUfunction function, unsigned blocks, unsigned, unsigned, unsigned threads, unsigned, unsigned,
                        unsigned, CUstream stream, void **arguments, void **) {
    if (fails("cuLaunchKernel")) return CUDA_ERROR_UNKNOWN;
    REQUIRE((long)function == current_device() + 1, "a kernel is of another context");
    REQUIRE(blocks > 0 && threads > 0 && threads <= 1024, "no device has such a grid");
    return queue(stream, [=, tree = *(Tree *)arguments[0]](int device) {
        auto check = [&](u64 address, u8 type) {
            const size_t size = std::vector<size_t>{8, 4, 2, 2, 1, 2, 4, 8, 1, 2, 4, 8}.at(type);
            REQUIRE(address % size == 0, "an address is misaligned");
            memory(device, address, tree.len * size);
        };
        check(tree.target, tree.target_type);
        for (u32 operand = 0; operand < tree.operands; operand++) check(tree.sources[operand], tree.source_type);
        gridDim.x = blocks;
        blockDim.x = threads;
        for (blockIdx.x = blocks; blockIdx.x--;) {
            for (threadIdx.x = threads; threadIdx.x--;) shardwright_tree(tree);
        }
    });
}

nvrtcResult nvrtcCreateProgram(nvrtcProgram *, const char *, const char *, int, const char *const *,
                               const char *const *) { return NVRTC_SUCCESS; }
nvrtcResult nvrtcCompileProgram(nvrtcProgram, int, const char *const *) { return NVRTC_SUCCESS; }
nvrtcResult nvrtcGetCUBINSize(nvrtcProgram, size_t *size) { return *size = 1, NVRTC_SUCCESS; }
nvrtcResult nvrtcGetCUBIN(nvrtcProgram, char *) { return NVRTC_SUCCESS; }
nvrtcResult nvrtcDestroyProgram(nvrtcProgram *) { return NVRTC_SUCCESS; }
}

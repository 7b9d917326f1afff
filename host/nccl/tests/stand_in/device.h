// What the stand-ins for the driver and for NCCL share: memory, and streams whose work runs only while someone waits.
#pragma once

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <string>

// With NVIDIA's own headers, a function that differs from its declaration does not compile.
#ifdef REAL_HEADERS
#include <cuda.h>
#include <nccl.h>
#include <nvrtc.h>
#else
typedef struct CUstream_st *CUstream;
#endif

// A task gives false for as long as it cannot end.
typedef std::function<bool()> Task;

struct CUstream_st {
    int device;
    std::deque<Task> tasks;
};

extern std::mutex everything;
#define LOCKED std::unique_lock<std::mutex> lock(everything)

// Misuse that a real library might let pass ends the process.
#define REQUIRE(condition, what) \
    ((condition) ? (void)0 : (fprintf(stderr, "the stand-in was misused: %s\n", what), abort()))

int current_device();
CUstream resolve(CUstream stream);
// The bytes at an address, which must lie within one live allocation of a device.
char *memory(int device, uint64_t address, size_t bytes);
// Runs all streams as far as they go, and lets other threads in, until `is_done`.
void wait_until(std::unique_lock<std::mutex> &lock, const Task &is_done);
// Counts a call of this thread, and says whether a test has asked for it to fail.
bool fails(const char *function);

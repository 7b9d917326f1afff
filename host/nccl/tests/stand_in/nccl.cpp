// A stand-in for NCCL, as awkward as its manual allows.
//
// A communicator runs one group at a time, in the order of the calls. A send ends only once the peer's running group
// receives it, and messages between two ranks match in order. The first transfer with a peer waits for that peer's
// call. On a communicator that does not block, a call has no effect until its status has been asked for, and nothing
// else may be called until then. A rank learns nothing of a peer's abort.

#include <algorithm>
#include <climits>
#include <cstring>
#include <memory>
#include <set>
#include <utility>
#include <vector>

#include "device.h"

#ifndef REAL_HEADERS
enum ncclResult_t { ncclSuccess, ncclSystemError = 2, ncclInProgress = 7 };
enum ncclDataType_t { ncclUint8 = 1, ncclFloat32 = 7 };
enum ncclRedOp_t { ncclSum };
struct ncclUniqueId { char internal[128]; };
struct ncclConfig_t {
    size_t size;
    unsigned magic, version;
    int blocking, cgaClusterSize, minCTAs, maxCTAs;
    const char *netName;
    int splitShare;
};
typedef struct ncclComm *ncclComm_t;
#endif
static_assert(ncclInProgress == 7 && ncclUint8 == 1 && ncclFloat32 == 7 && ncclSum == 0 && sizeof(ncclUniqueId) == 128);
static_assert(offsetof(ncclConfig_t, blocking) == 16 && offsetof(ncclConfig_t, splitShare) == 40);

enum Kind { SEND, RECEIVE, GATHER, ADD };
struct Transfer {
    Kind kind;
    int peer;
    uint64_t address;
    size_t bytes;
};
typedef std::vector<Transfer> Group;

struct World {
    size_t size = 0;
    std::map<int, ncclComm_t> members;
    // Each sender and receiver, with the end that has asked for their connection.
    std::set<std::tuple<int, int, Kind>> asked;
    // For each split so far, the colour and the key of each rank, and the world of each colour.
    std::map<int, std::map<int, std::pair<int, int>>> splits;
    std::map<std::pair<int, int>, std::shared_ptr<World>> children;
    size_t finalized = 0;
};

struct ncclComm {
    std::shared_ptr<World> world;
    int rank, device;
    bool is_blocking, is_gone = false;
    int splits = 0, polls = 0;
    ncclResult_t error = ncclSuccess;
    Task pending;
    std::deque<std::shared_ptr<Group>> groups;
    Group *running = nullptr;
};

static std::map<std::string, std::shared_ptr<World>> worlds;
static thread_local bool is_in_group;
static thread_local Group posted;
static thread_local std::pair<ncclComm_t, CUstream> posted_on;

static void use(ncclComm_t comm) {
    REQUIRE(comm && !comm->is_gone, "a communicator is used after its end");
    REQUIRE(!comm->pending, "a communicator is used while a call is in progress");
}

static ncclResult_t begin(std::unique_lock<std::mutex> &lock, ncclComm_t comm, Task work) {
    if (comm->is_blocking) return wait_until(lock, work), ncclSuccess;
    comm->pending = work;
    comm->polls = 0;
    return ncclInProgress;
}

static ncclComm_t join(std::shared_ptr<World> world, size_t size, int rank, int device, bool is_blocking) {
    world->size = size;
    return world->members[rank] = new ncclComm{world, rank, device, is_blocking};
}

static bool blocks(const ncclConfig_t *config) {
    if (!config) return true;
    REQUIRE(config->magic == 0xcafebeef && config->size >= 44 && config->version >= 21400, "a config is not set up");
    for (int field : {config->cgaClusterSize, config->minCTAs, config->maxCTAs, config->splitShare}) {
        REQUIRE(field == INT_MIN && !config->netName, "a config has a setting that nobody asked for");
    }
    return config->blocking;
}

static bool run_collective(World &world, Transfer own) {
    for (auto [rank, member] : world.members) {
        if (!member->running || member->running->empty() || member->running->front().kind != own.kind) return false;
    }
    std::string result(own.bytes, 0);
    const size_t part = own.bytes / world.size;
    for (auto [rank, member] : world.members) {
        REQUIRE(member->running->front().bytes == own.bytes, "the ranks of a collective differ in size");
        char *data = memory(member->device, member->running->front().address, own.bytes);
        if (own.kind == GATHER) memcpy(&result[rank * part], data + rank * part, part);
        for (size_t at = 0; own.kind == ADD && at < own.bytes; at += 4) *(float *)&result[at] += *(float *)(data + at);
    }
    for (auto [rank, member] : world.members) {
        result.copy((char *)member->running->front().address, own.bytes);
        member->running->clear();
    }
    return true;
}

// Moves what the running group of a rank can, and says whether it has ended.
static bool run_group(ncclComm_t comm) {
    Group &group = *comm->running;
    if (!group.empty() && group[0].kind >= GATHER) return run_collective(*comm->world, group[0]);
    for (auto here = group.begin(); here != group.end();) {
        ncclComm_t peer = comm->world->members.at(here->peer);
        Group none, &theirs = peer->running ? *peer->running : none;
        auto is_other_end = [&](Transfer one) { return one.peer == comm->rank && one.kind == 1 - here->kind; };
        auto there = std::find_if(theirs.begin(), theirs.end(), is_other_end);
        if (there == theirs.end()) {
            here++;
            continue;
        }
        REQUIRE(there->bytes == here->bytes, "the ends of a message differ in size");
        char *ours = memory(comm->device, here->address, here->bytes);
        char *other = memory(peer->device, there->address, there->bytes);
        here->kind == SEND ? memcpy(other, ours, here->bytes) : memcpy(ours, other, here->bytes);
        theirs.erase(there);
        here = group.erase(here);
    }
    return group.empty();
}

static ncclResult_t launch(ncclComm_t comm, Group transfers, CUstream named) {
    LOCKED;
    use(comm);
    REQUIRE(comm->is_blocking || named != (CUstream)2, "NCCL's own thread cannot name the caller's stream");
    CUstream stream = resolve(named);
    REQUIRE(stream->device == comm->device, "a stream is of another device than the communicator");
    std::vector<std::tuple<int, int, Kind>> answers;
    for (Transfer &one : transfers) {
        for (Transfer &other : transfers) {
            bool are_apart = one.address + one.bytes <= other.address || other.address + other.bytes <= one.address;
            REQUIRE(&one == &other || one.kind != RECEIVE || are_apart, "a receive overlaps a transfer of its group");
        }
        if (one.kind >= GATHER) continue;
        auto [from, to] = one.kind == SEND ? std::pair(comm->rank, one.peer) : std::pair(one.peer, comm->rank);
        comm->world->asked.insert({from, to, one.kind});
        answers.push_back({from, to, Kind(1 - one.kind)});
    }
    auto group = std::make_shared<Group>(transfers);
    Task run = [=] {
        if (comm->is_gone) return true;
        if (comm->groups.front() != group) return false;
        comm->running = group.get();
        if (!run_group(comm)) return false;
        comm->running = nullptr;
        comm->groups.pop_front();
        return true;
    };
    return begin(lock, comm, [=] {
        auto is_answered = [&](auto answer) { return comm->world->asked.count(answer); };
        if (!std::all_of(answers.begin(), answers.end(), is_answered)) return false;
        comm->groups.push_back(group);
        stream->tasks.push_back(run);
        return true;
    });
}

static ncclResult_t post(Transfer transfer, ncclDataType_t type, ncclComm_t comm, CUstream stream) {
    if (fails(transfer.kind == SEND ? "ncclSend" : "ncclRecv")) return ncclSystemError;
    REQUIRE(is_in_group && type == ncclUint8, "the stand-in only takes bytes, in a group");
    REQUIRE(posted.empty() || posted_on == std::pair(comm, stream), "a group has several communicators or streams");
    posted_on = {comm, stream};
    return posted.push_back(transfer), ncclSuccess;
}

extern "C" {
// Has a communicator report a failure of the network.
void StandInBreak(ncclComm_t comm) {
    LOCKED;
    comm->error = ncclSystemError;
}

ncclResult_t ncclGetVersion(int *version) { return *version = 21800, ncclSuccess; }
const char *ncclGetErrorString(ncclResult_t) { return "a failure of the stand-in"; }
ncclResult_t ncclCommCount(const ncclComm_t comm, int *count) { return *count = comm->world->size, ncclSuccess; }
ncclResult_t ncclCommUserRank(const ncclComm_t comm, int *rank) { return *rank = comm->rank, ncclSuccess; }

ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
    LOCKED;
    *id = {};
    sprintf(id->internal, "%zu", worlds.size());
    worlds[id->internal] = std::make_shared<World>();
    return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *made, int size, ncclUniqueId id, int rank, ncclConfig_t *config) {
    if (fails("ncclCommInitRankConfig")) return ncclSystemError;
    LOCKED;
    auto world = worlds.at(id.internal);
    *made = join(world, size, rank, current_device(), blocks(config));
    return begin(lock, *made, [=] { return world->members.size() == world->size; });
}

ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t *made, ncclConfig_t *config) {
    if (fails("ncclCommSplit")) return ncclSystemError;
    LOCKED;
    use(comm);
    *made = nullptr;
    int split = comm->splits++;
    auto &asked = comm->world->splits[split];
    asked[comm->rank] = {color, key};
    return begin(lock, comm, [=, &asked, is_blocking = blocks(config)] {
        if (asked.size() < comm->world->size) return false;
        if (color == -1) return true;
        int size = 0, place = 0;
        for (auto [rank, theirs] : asked) {
            size += theirs.first == color;
            place += theirs.first == color && std::pair(theirs.second, rank) < std::pair(key, comm->rank);
        }
        auto &world = comm->world->children[{split, color}];
        if (!world) world = std::make_shared<World>();
        ncclComm_t child = join(world, size, place, comm->device, is_blocking);
        child->pending = [=] { return world->members.size() == world->size; };
        return *made = child, true;
    });
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *status) {
    LOCKED;
    REQUIRE(comm && !comm->is_gone, "a communicator is asked after its end");
    if (comm->pending && comm->polls++ > 0 && comm->pending()) comm->pending = nullptr;
    *status = comm->error ? comm->error : comm->pending ? ncclInProgress : ncclSuccess;
    return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
    LOCKED;
    use(comm);
    comm->world->finalized++;
    return begin(lock, comm, [=] { return comm->groups.empty() && comm->world->finalized == comm->world->size; });
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
    fails("ncclCommDestroy");
    LOCKED;
    use(comm);
    REQUIRE(comm->groups.empty(), "a communicator is destroyed under its work");
    return comm->is_gone = true, ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
    fails("ncclCommAbort");
    LOCKED;
    REQUIRE(comm && !comm->is_gone, "a communicator is ended twice");
    comm->running = nullptr;
    return comm->is_gone = true, ncclSuccess;
}

ncclResult_t ncclGroupStart() {
    if (fails("ncclGroupStart")) return ncclSystemError;
    REQUIRE(!std::exchange(is_in_group, true), "a group was left open");
    return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
    REQUIRE(std::exchange(is_in_group, false), "no group is open");
    Group transfers = std::exchange(posted, {});
    if (fails("ncclGroupEnd")) return ncclSystemError;
    return transfers.empty() ? ncclSuccess : launch(posted_on.first, transfers, posted_on.second);
}

ncclResult_t ncclSend(const void *from, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, CUstream stream) {
    return post({SEND, peer, (uint64_t)from, count}, type, comm, stream);
}

ncclResult_t ncclRecv(void *to, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, CUstream stream) {
    return post({RECEIVE, peer, (uint64_t)to, count}, type, comm, stream);
}

ncclResult_t ncclAllGather(const void *from, void *to, size_t count, ncclDataType_t type, ncclComm_t comm,
                           CUstream stream) {
    REQUIRE(type == ncclUint8 && from == (char *)to + comm->rank * count, "the stand-in gathers bytes in place");
    return launch(comm, {{GATHER, -1, (uint64_t)to, count * comm->world->size}}, stream);
}

ncclResult_t ncclAllReduce(const void *from, void *to, size_t count, ncclDataType_t type, ncclRedOp_t op,
                           ncclComm_t comm, CUstream stream) {
    REQUIRE(type == ncclFloat32 && op == ncclSum && from == to, "the stand-in sums f32 in place");
    return launch(comm, {{ADD, -1, (uint64_t)to, 4 * count}}, stream);
}
}

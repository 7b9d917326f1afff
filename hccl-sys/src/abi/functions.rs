// Every function, by the library that holds it today. HCCL counts elements, and the runtime counts bytes.

functions! {
    // libhcomm.so: communicators
    fn HcclCommInitClusterInfo(clusterInfo: *const c_char, rank: u32, comm: *mut HcclComm) -> HcclResult;
    fn HcclCommInitClusterInfoConfig(
        clusterInfo: *const c_char, rank: u32, config: *mut HcclCommConfig, comm: *mut HcclComm
    ) -> HcclResult;
    fn HcclCreateSubCommConfig(
        comm: *mut HcclComm, rankNum: u32, rankIds: *mut u32, subCommId: u64, subCommRankId: u32,
        config: *mut HcclCommConfig, subComm: *mut HcclComm
    ) -> HcclResult;
    fn HcclGetRootInfo(rootInfo: *mut HcclRootInfo) -> HcclResult;
    fn HcclCommInitRootInfo(nRanks: u32, rootInfo: *const HcclRootInfo, rank: u32, comm: *mut HcclComm) -> HcclResult;
    fn HcclCommInitRootInfoConfig(
        nRanks: u32, rootInfo: *const HcclRootInfo, rank: u32, config: *const HcclCommConfig,
        comm: *mut HcclComm
    ) -> HcclResult;
    fn HcclSetConfig(config: HcclConfig, configValue: HcclConfigValue) -> HcclResult;
    fn HcclGetConfig(config: HcclConfig, configValue: *mut HcclConfigValue) -> HcclResult;
    fn HcclGetCommName(comm: HcclComm, commName: *mut c_char) -> HcclResult;
    fn HcclGetRankSize(comm: HcclComm, rankSize: *mut u32) -> HcclResult;
    fn HcclGetRankId(comm: HcclComm, rank: *mut u32) -> HcclResult;
    fn HcclBarrier(comm: HcclComm, stream: aclrtStream) -> HcclResult;
    fn HcclCommDestroy(comm: HcclComm) -> HcclResult;
    fn HcclCommInitAll(ndev: u32, devices: *mut i32, comms: *mut HcclComm) -> HcclResult;
    fn HcclGetCommAsyncError(comm: HcclComm, asyncError: *mut HcclResult) -> HcclResult;
    fn HcclGetErrorString(code: HcclResult) -> *const c_char;
    fn HcclGetCommConfigCapability() -> u32;
    fn HcclCommSuspend(comm: HcclComm) -> HcclResult;
    fn HcclCommResume(comm: HcclComm) -> HcclResult;
    fn HcclCommSetMemoryRange(
        comm: HcclComm, baseVirPtr: *mut c_void, size: usize, alignment: usize, flags: u64
    ) -> HcclResult;
    fn HcclCommUnsetMemoryRange(comm: HcclComm, baseVirPtr: *mut c_void) -> HcclResult;
    fn HcclCommActivateCommMemory(
        comm: HcclComm, virPtr: *mut c_void, size: usize, offset: usize, handle: aclrtDrvMemHandle, flags: u64
    ) -> HcclResult;
    fn HcclCommDeactivateCommMemory(comm: HcclComm, virPtr: *mut c_void) -> HcclResult;
    fn HcclCommWorkingDevNicSet(comm: HcclComm, ranks: *mut u32, useBackup: *mut bool, nRanks: u32) -> HcclResult;
    fn HcclGroupStart() -> HcclResult;
    fn HcclGroupEnd() -> HcclResult;

    // libhccl.so: collectives
    fn HcclAllReduce(
        sendBuf: *mut c_void, recvBuf: *mut c_void, count: u64, dataType: HcclDataType, op: HcclReduceOp,
        comm: HcclComm, stream: aclrtStream
    ) -> HcclResult;
    fn HcclBroadcast(
        buf: *mut c_void, count: u64, dataType: HcclDataType, root: u32, comm: HcclComm, stream: aclrtStream
    ) -> HcclResult;
    fn HcclReduceScatter(
        sendBuf: *mut c_void, recvBuf: *mut c_void, recvCount: u64, dataType: HcclDataType, op: HcclReduceOp,
        comm: HcclComm, stream: aclrtStream
    ) -> HcclResult;
    fn HcclReduceScatterV(
        sendBuf: *mut c_void, sendCounts: *const c_void, sendDispls: *const c_void, recvBuf: *mut c_void,
        recvCount: u64, dataType: HcclDataType, op: HcclReduceOp, comm: HcclComm, stream: aclrtStream
    ) -> HcclResult;
    fn HcclScatter(
        sendBuf: *mut c_void, recvBuf: *mut c_void, recvCount: u64, dataType: HcclDataType, root: u32,
        comm: HcclComm, stream: aclrtStream
    ) -> HcclResult;
    fn HcclAllGather(
        sendBuf: *mut c_void, recvBuf: *mut c_void, sendCount: u64, dataType: HcclDataType, comm: HcclComm,
        stream: aclrtStream
    ) -> HcclResult;
    fn HcclAllGatherV(
        sendBuf: *mut c_void, sendCount: u64, recvBuf: *mut c_void, recvCounts: *const c_void,
        recvDispls: *const c_void, dataType: HcclDataType, comm: HcclComm, stream: aclrtStream
    ) -> HcclResult;
    fn HcclSend(
        sendBuf: *mut c_void, count: u64, dataType: HcclDataType, destRank: u32, comm: HcclComm,
        stream: aclrtStream
    ) -> HcclResult;
    fn HcclRecv(
        recvBuf: *mut c_void, count: u64, dataType: HcclDataType, srcRank: u32, comm: HcclComm,
        stream: aclrtStream
    ) -> HcclResult;
    fn HcclAlltoAllVC(
        sendBuf: *const c_void, sendCountMatrix: *const c_void, sendType: HcclDataType, recvBuf: *const c_void,
        recvType: HcclDataType, comm: HcclComm, stream: aclrtStream
    ) -> HcclResult;
    fn HcclAlltoAllV(
        sendBuf: *const c_void, sendCounts: *const c_void, sdispls: *const c_void, sendType: HcclDataType,
        recvBuf: *const c_void, recvCounts: *const c_void, rdispls: *const c_void, recvType: HcclDataType,
        comm: HcclComm, stream: aclrtStream
    ) -> HcclResult;
    fn HcclAlltoAll(
        sendBuf: *const c_void, sendCount: u64, sendType: HcclDataType, recvBuf: *const c_void, recvCount: u64,
        recvType: HcclDataType, comm: HcclComm, stream: aclrtStream
    ) -> HcclResult;
    fn HcclReduce(
        sendBuf: *mut c_void, recvBuf: *mut c_void, count: u64, dataType: HcclDataType, op: HcclReduceOp,
        root: u32, comm: HcclComm, stream: aclrtStream
    ) -> HcclResult;
    fn HcclBatchSendRecv(
        sendRecvInfo: *mut HcclSendRecvItem, itemNum: u32, comm: HcclComm, stream: aclrtStream
    ) -> HcclResult;

    // Declared by the headers, but absent from the open source
    fn HcclGetRootInfoScalable(rootInfo: *mut HcclRootInfo) -> HcclResult;
    fn HcclCommInitRootInfoScalable(
        nRanks: u32, nRoot: u32, rootInfoList: *const HcclRootInfo, rank: u32, nExtRoot: u32,
        config: *const HcclCommConfig, comm: *mut HcclComm
    ) -> HcclResult;
    fn HcclSetCommConfig(comm: HcclComm, config: HcclConfig, configValue: HcclConfigValue) -> HcclResult;
    fn HcclGetCommConfig(comm: HcclComm, config: HcclConfig, configValue: *mut HcclConfigValue) -> HcclResult;
    fn HcclCommRegister(
        comm: HcclComm, addr: *mut c_void, size: u64, handle: *mut *mut c_void, flag: u32
    ) -> HcclResult;
    fn HcclCommDeregister(comm: HcclComm, handle: *mut c_void) -> HcclResult;
    fn HcclCommExchangeMem(
        comm: HcclComm, windowHandle: *mut c_void, peerRanks: *mut u32, peerRankNum: u32
    ) -> HcclResult;

    // libacl_rt.so: the runtime
    fn aclInit(configPath: *const c_char) -> aclError;
    fn aclFinalize() -> aclError;
    fn aclrtGetVersion(majorVersion: *mut i32, minorVersion: *mut i32, patchVersion: *mut i32) -> aclError;
    fn aclGetRecentErrMsg() -> *const c_char;
    fn aclrtGetSocName() -> *const c_char;
    fn aclrtGetDeviceCount(count: *mut u32) -> aclError;
    fn aclrtSetDevice(deviceId: i32) -> aclError;
    fn aclrtGetDevice(deviceId: *mut i32) -> aclError;
    fn aclrtResetDevice(deviceId: i32) -> aclError;
    fn aclrtGetDeviceSatMode(mode: *mut aclrtFloatOverflowMode) -> aclError;
    fn aclrtSynchronizeDevice() -> aclError;
    fn aclrtGetCurrentContext(context: *mut aclrtContext) -> aclError;
    fn aclrtSetCurrentContext(context: aclrtContext) -> aclError;
    fn aclrtCreateStream(stream: *mut aclrtStream) -> aclError;
    fn aclrtDestroyStream(stream: aclrtStream) -> aclError;
    fn aclrtDestroyStreamForce(stream: aclrtStream) -> aclError;
    fn aclrtSynchronizeStream(stream: aclrtStream) -> aclError;
    fn aclrtSynchronizeStreamWithTimeout(stream: aclrtStream, timeout: i32) -> aclError;
    fn aclrtCreateEvent(event: *mut aclrtEvent) -> aclError;
    fn aclrtCreateEventExWithFlag(event: *mut aclrtEvent, flag: u32) -> aclError;
    fn aclrtDestroyEvent(event: aclrtEvent) -> aclError;
    fn aclrtRecordEvent(event: aclrtEvent, stream: aclrtStream) -> aclError;
    fn aclrtResetEvent(event: aclrtEvent, stream: aclrtStream) -> aclError;
    fn aclrtStreamWaitEvent(stream: aclrtStream, event: aclrtEvent) -> aclError;
    fn aclrtSynchronizeEvent(event: aclrtEvent) -> aclError;
    fn aclrtQueryEventStatus(event: aclrtEvent, status: *mut aclrtEventRecordedStatus) -> aclError;
    fn aclrtEventElapsedTime(ms: *mut f32, startEvent: aclrtEvent, endEvent: aclrtEvent) -> aclError;
    fn aclrtMalloc(devPtr: *mut *mut c_void, size: usize, policy: aclrtMemMallocPolicy) -> aclError;
    fn aclrtFree(devPtr: *mut c_void) -> aclError;
    fn aclrtMallocHost(hostPtr: *mut *mut c_void, size: usize) -> aclError;
    fn aclrtFreeHost(hostPtr: *mut c_void) -> aclError;
    fn aclrtMemcpy(
        dst: *mut c_void, destMax: usize, src: *const c_void, count: usize, kind: aclrtMemcpyKind
    ) -> aclError;
    fn aclrtMemcpyAsync(
        dst: *mut c_void, destMax: usize, src: *const c_void, count: usize, kind: aclrtMemcpyKind,
        stream: aclrtStream
    ) -> aclError;
    fn aclrtMemset(devPtr: *mut c_void, maxCount: usize, value: i32, count: usize) -> aclError;
    fn aclrtMemsetAsync(
        devPtr: *mut c_void, maxCount: usize, value: i32, count: usize, stream: aclrtStream
    ) -> aclError;
    fn aclrtReduceAsync(
        dst: *mut c_void, src: *const c_void, count: u64, kind: aclrtReduceKind, dataType: aclDataType,
        stream: aclrtStream, reserve: *mut c_void
    ) -> aclError;
}

//! Symbols that nothing of ours calls. They answer "not supported". Those that the open source lacks are left out.

use hccl_sys::{ACL_ERROR_RT_FEATURE_NOT_SUPPORT, HCCL_E_NOT_SUPPORT};

/// C lets a function ignore its arguments.
macro_rules! unsupported {
    ($status:expr; $($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> i32 {
            $status
        }
    )*};
}

unsupported! {
    HCCL_E_NOT_SUPPORT.0;
    HcclSetConfig HcclGetConfig HcclReduceScatterV HcclAllGatherV HcclAlltoAllVC HcclCommInitAll
    HcclCommSuspend HcclCommResume HcclCommSetMemoryRange HcclCommUnsetMemoryRange HcclCommActivateCommMemory
    HcclCommDeactivateCommMemory HcclCommWorkingDevNicSet HcclGroupStart HcclGroupEnd
    HcclReduce HcclScatter HcclAlltoAll HcclCommInitClusterInfo
}

unsupported! {
    ACL_ERROR_RT_FEATURE_NOT_SUPPORT;
    aclrtGetVersion aclrtGetCurrentContext aclrtSetCurrentContext aclrtQueryEventStatus aclrtEventElapsedTime
    aclrtMemset aclFinalize aclrtGetDevice aclrtSynchronizeDevice aclrtSynchronizeStream aclrtCreateEvent
    aclrtResetEvent aclrtSynchronizeEvent aclrtMallocHost aclrtFreeHost
}

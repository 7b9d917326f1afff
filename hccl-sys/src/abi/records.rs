// Structures and unions.

records! {
    /// Where a new communicator meets. One rank makes it, and the program carries it to the others.
    #[derive(Debug)]
    struct HcclRootInfo {
        internal: [c_char; 4108],
    }
    /// The value of a setting.
    union HcclConfigValue {
        value: i32,
    }
    /// One transfer of `HcclBatchSendRecv`. `count` is in elements.
    #[derive(Debug)]
    struct HcclSendRecvItem {
        sendRecvType: HcclSendRecvType,
        buf: *mut c_void,
        count: u64,
        dataType: HcclDataType,
        remoteRank: u32,
    }
    /// Settings of a communicator, in version 10. Start from [`HcclCommConfig::new`].
    #[derive(Debug)]
    struct HcclCommConfig {
        reserved: [c_char; 24],
        hcclBufferSize: u32,
        hcclDeterministic: u32,
        hcclCommName: [c_char; 128],
        hcclUdi: [c_char; 128],
        hcclOpExpansionMode: u32,
        hcclRdmaTrafficClass: u32,
        hcclRdmaServiceLevel: u32,
        hcclWorldRankID: u32,
        hcclJobID: u64,
        aclGraphZeroCopyEnable: u8,
        hcclExecTimeOut: i32,
        hcclAlgo: [c_char; 1600],
        hcclRetryEnable: [c_char; 50],
        hcclRetryParams: [c_char; 128],
        hcclBufferName: [c_char; 128],
        hcclQos: u32,
        hcclSymWinMaxMemSizePerRank: u64,
    }
}

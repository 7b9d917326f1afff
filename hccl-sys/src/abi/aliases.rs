// Handles and other type aliases.

aliases! {
    /// A communicator.
    HcclComm = *mut c_void;
    /// The status of a runtime call; 0 is success.
    aclError = c_int;
    /// A queue of work on a device.
    aclrtStream = *mut c_void;
    /// A point in a stream.
    aclrtEvent = *mut c_void;
    /// A thread's binding to a device.
    aclrtContext = *mut c_void;
    /// Physical device memory.
    aclrtDrvMemHandle = *mut c_void;
}

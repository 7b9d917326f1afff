//! What ranks meet by, and how they write to each other until they have met.

use std::io;

use crate::Error;

/// A key-value store that all ranks of a job reach, such as PyTorch's, for
/// [`Communicator::from_store`](crate::Communicator::from_store).
pub trait Store {
    /// Sets a key, or replaces its value.
    ///
    /// # Errors
    /// The store failed, which ends the start-up.
    fn set(&self, key: &str, value: &[u8]) -> io::Result<()>;

    /// The value of a key, or `None` if it is not set yet. This must not wait for it.
    ///
    /// # Errors
    /// The store failed, which ends the start-up.
    fn get(&self, key: &str) -> io::Result<Option<Vec<u8>>>;
}

/// A job's name, and what is known about it.
#[derive(Clone, Copy)]
pub struct JobName<'a> {
    pub text: &'a str,
    /// Whether an earlier launch may have used it, and left a rank behind.
    pub may_be_reused: bool,
    /// Asked again and again during the rendezvous. An error says why it can never succeed.
    pub check: &'a dyn Fn(Waiting) -> Result<(), Error>,
}

#[derive(Clone, Copy)]
pub enum Waiting {
    /// This is the first rank, and it is listening.
    ForOthers,
    /// This rank has found nobody listening, for so long.
    ForFirstRank(std::time::Duration),
}

impl<'a> JobName<'a> {
    /// A name that was made for this launch alone.
    pub fn unique(text: &'a str) -> Self {
        Self {
            text,
            may_be_reused: false,
            check: &|_| Ok(()),
        }
    }
}

#[cfg(target_os = "linux")]
pub fn encode(value: &impl serde::Serialize) -> Vec<u8> {
    postcard::to_extend(value, Vec::new()).expect("a vector takes any value")
}

#[cfg(target_os = "linux")]
pub fn decode<T: serde::de::DeserializeOwned>(bytes: &[u8]) -> Result<T, Error> {
    postcard::from_bytes(bytes).map_err(|_| Error::Setup("the ranks run different versions".into()))
}

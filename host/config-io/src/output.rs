//! Saving text.

use std::path::Path;

pub use shardwright_atomic_file::write_whole;

use crate::Error;

pub(crate) fn write_text(path: &Path, text: &str) -> Result<(), Error> {
    write_whole(path, |file| file.write_all(text.as_bytes()))
        .map_err(|cause| Error::write(path, cause))
}

//! Memory that a thread uses again for each chunk.

/// One thread's memory for data in flight.
#[derive(Default)]
pub struct Buffers {
    pub(crate) first: Buffer,
    pub(crate) second: Buffer,
    pub(crate) scratch: Buffer,
}

#[derive(Default)]
pub(crate) struct Buffer(Vec<u8>);

impl Buffer {
    /// That many bytes, holding whatever they held before.
    pub fn sized(&mut self, len: usize) -> &mut [u8] {
        if self.0.len() < len {
            self.0.resize(len, 0);
        }
        &mut self.0[..len]
    }
}

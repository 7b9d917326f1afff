//! Short text, held inline.

use core::fmt;

/// Up to `N` bytes of text in an error. Longer text is cut, and ends in `…` when shown.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Text<const N: usize> {
    bytes: [u8; N],
    len: u16,
    cut: bool,
}

impl<const N: usize> Text<N> {
    pub(crate) fn new(text: &str) -> Self {
        let mut new = Self {
            bytes: [0; N],
            len: 0,
            cut: false,
        };
        new.push(text);
        new
    }

    pub(crate) fn push(&mut self, text: &str) {
        if self.cut {
            return;
        }
        let start = usize::from(self.len);
        let mut fits = text.len().min(N - start);
        while !text.is_char_boundary(fits) {
            fits -= 1;
        }
        self.bytes[start..start + fits].copy_from_slice(&text.as_bytes()[..fits]);
        self.len += fits as u16;
        self.cut = fits < text.len();
    }

    /// The text that fitted.
    pub fn as_str(&self) -> &str {
        core::str::from_utf8(&self.bytes[..usize::from(self.len)]).unwrap_or_default()
    }
}

impl<const N: usize> fmt::Display for Text<N> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ellipsis = if self.cut { "…" } else { "" };
        write!(f, "{}{ellipsis}", self.as_str().escape_debug())
    }
}

impl<const N: usize> fmt::Debug for Text<N> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "\"{self}\"")
    }
}

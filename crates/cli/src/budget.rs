//! The limit on memory, as it applies to the files and tensors that the command itself holds.
//! They may take as much again as the model.
//!
//! The library's account cannot serve: it belongs to one model, and never sees a file being decoded.

use anyhow::{Result, ensure};
use demitasse::{DType, Tensor};
use indicatif::HumanBytes;

#[derive(Clone, Copy)]
pub(crate) struct Budget {
    limit: u64,
    used: u64,
}

impl Budget {
    pub(crate) fn new(limit: usize) -> Self {
        Self { limit: limit as u64, used: 0 }
    }

    pub(crate) fn room(self) -> u64 {
        self.limit.saturating_sub(self.used)
    }

    /// Refuses `bytes` that do not fit. `what` needs them.
    pub(crate) fn check(self, bytes: u64, what: &str) -> Result<()> {
        let [needed, limit, used] = [bytes, self.limit, self.used].map(HumanBytes);
        ensure!(
            bytes <= self.room(),
            "{what} needs {needed}, but the memory limit is {limit}, with {used} in use; --max-memory raises it"
        );
        Ok(())
    }

    /// Counts a tensor that is kept.
    pub(crate) fn add(&mut self, tensor: &Tensor) {
        self.used += tensor.as_bytes().len() as u64;
    }

    /// Refuses a tensor that does not fit.
    pub(crate) fn check_tensor(self, dtype: DType, shape: &[usize]) -> Result<()> {
        self.check(byte_count(dtype, shape), &format!("an array of {dtype} {shape:?}"))
    }
}

/// The bytes that a tensor takes, or else the largest count.
pub(crate) fn byte_count(dtype: DType, shape: &[usize]) -> u64 {
    shape.iter().fold(dtype.size() as u64, |bytes, &size| bytes.saturating_mul(size as u64))
}

/// Reads a size such as `4096`, `512M` or `1.5GiB`. Every unit is a power of 1024.
pub(crate) fn parse_size(text: &str) -> Result<usize, &'static str> {
    let bytes = parse_size::Config::new().with_binary().parse_size(text).ok();
    let bytes = bytes.and_then(|bytes| usize::try_from(bytes).ok()).filter(|&bytes| bytes > 0);
    bytes.ok_or("it must be a positive size, such as 512M, 0.5G or a number of bytes")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_with_or_without_a_unit() {
        let sizes = [("1000", 1000), ("512m", 512 << 20), ("2GiB", 2 << 30), ("1.5 KB", 1536)];
        let floats = [("0.5G", 1 << 29), ("1e9", 1_000_000_000)];
        for (text, bytes) in sizes.into_iter().chain(floats) {
            assert_eq!(parse_size(text), Ok(bytes), "{text}");
        }
        for text in ["", "G", "0", "-1G", "4X", "4GG", "inf", "nan", "0.4"] {
            assert!(parse_size(text).is_err(), "{text}");
        }
    }
}

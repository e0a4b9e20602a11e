//! One number for each channel, to be loaded a vector at a time.

use crate::gemm::arch::vector::{LANES, Target};

#[derive(Clone, Debug)]
pub(super) struct PerChannel {
    values: Vec<f32>,
    /// Zero if all channels share one number, and otherwise all ones.
    mask: usize,
}

impl PerChannel {
    /// A lone value serves any number of channels. Otherwise, the spare values at the end let a whole
    /// vector be loaded from any channel.
    pub(super) fn new(values: impl IntoIterator<Item = f32>, spare: f32) -> Self {
        let mut values = Vec::from_iter(values);
        let (spare, mask) = if let [only] = values[..] { (only, 0) } else { (spare, usize::MAX) };
        values.extend_from_slice(&[spare; LANES]);
        values.shrink_to_fit();
        Self { values, mask }
    }

    pub(super) fn get(&self, channel: usize) -> f32 {
        self.values[channel & self.mask]
    }

    #[inline(always)]
    pub(super) fn load<T: Target>(&self, target: T, first: usize) -> T::Vector {
        let values = &self.values[first & self.mask..];
        target.load(values.first_chunk::<LANES>().expect("there are spare values"))
    }
}

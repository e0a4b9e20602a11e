//! One number for each channel, to be loaded a vector at a time.

use std::sync::Arc;

use bytemuck::Pod;

use crate::simd::{LANES, Target};

#[derive(Clone, Debug)]
pub(super) struct PerChannel<N = f32> {
    /// A layer with a dynamic input copies its epilogue for each run.
    values: Arc<Vec<N>>,
    /// Zero if all channels share one number, and otherwise all ones.
    mask: usize,
}

impl<N: Pod> PerChannel<N> {
    /// A lone value serves any number of channels. Otherwise, the spare values at the end let a whole
    /// vector be loaded from any channel.
    pub(super) fn new(values: impl IntoIterator<Item = N>, spare: N) -> Self {
        let given = values.into_iter();
        let mut values = Vec::with_capacity(given.size_hint().0 + LANES);
        values.extend(given);
        let (spare, mask) = if let [only] = values[..] { (only, 0) } else { (spare, usize::MAX) };
        values.extend_from_slice(&[spare; LANES]);
        values.shrink_to_fit();
        Self { values: Arc::new(values), mask }
    }

    pub(super) fn get(&self, channel: usize) -> N {
        self.values[channel & self.mask]
    }

    #[inline(always)]
    pub(super) fn load<T: Target>(&self, target: T, first: usize) -> T::Vector {
        let values = &self.values[first & self.mask..];
        target.load(values.first_chunk::<LANES>().expect("there are spare values"))
    }
}

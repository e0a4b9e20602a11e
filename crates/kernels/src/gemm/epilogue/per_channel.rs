//! One number for each channel, to be loaded a vector at a time.

use crate::gemm::arch::vector::{LANES, Target};

#[derive(Clone, Debug)]
pub(super) struct PerChannel(Vec<f32>);

impl PerChannel {
    /// The spare values at the end let a whole vector be loaded from any channel.
    pub(super) fn new(values: impl IntoIterator<Item = f32>, spare: f32) -> Self {
        Self(values.into_iter().chain([spare; LANES]).collect())
    }

    pub(super) fn get(&self, channel: usize) -> f32 {
        self.0[channel]
    }

    #[inline(always)]
    pub(super) fn load<T: Target>(&self, target: T, first: usize) -> T::Vector {
        target.load(self.0[first..].first_chunk::<LANES>().expect("there are spare values"))
    }
}

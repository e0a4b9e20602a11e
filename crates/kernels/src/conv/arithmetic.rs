//! What a method must supply to the loop that all of them share.

use fearless_simd::{i32x16, prelude::*, u8x64};

/// The arithmetic of one method. Sums start narrow, in registers, and are widened in bursts.
pub(super) trait Arithmetic: Copy {
    /// The staged bytes that a step reads for one pixel.
    type Input: bytemuck::Pod;
    /// The sums of a block of filters over several bursts.
    type Wide<S: Simd>: Copy;
    /// The filters in a line of weights.
    const BLOCK: usize;
    /// Whether a pass has several bursts. If not, the narrow sums are widened once, at its end.
    const WIDENS_OFTEN: bool;
    /// Whether the sums are the bits of floats.
    const IS_FLOAT: bool = false;
    /// Whether every filter's sum gains a term from its window.
    const HAS_WINDOW_TERM: bool = false;
    /// Whether a step needs too many registers for a taller tile.
    const IS_FOR_ONE_PIXEL: bool = false;

    fn zero<S: Simd>(simd: S) -> Self::Wide<S>;

    /// Adds one step's products to the narrow sums.
    fn step<S: Simd>(narrow: u8x64<S>, input: &Self::Input, weights: u8x64<S>) -> u8x64<S>;

    fn widen<S: Simd>(wide: Self::Wide<S>, narrow: u8x64<S>) -> Self::Wide<S>;

    /// The sums of the block's `index`-th vector of filters.
    fn sums<S: Simd>(self, wide: Self::Wide<S>, index: usize) -> i32x16<S>;
}

/// Adds a step's `terms`, which are integers, to the narrow sums.
#[inline(always)]
pub(super) fn add<S: Simd, V>(narrow: u8x64<S>, terms: V) -> u8x64<S>
where
    V: SimdInt<S, ByteVector = u8x64<S>>,
{
    #[cfg(target_arch = "x86_64")]
    if let Some(sums) = super::x86::add_in_place(size_of::<V::Element>(), narrow, terms.to_bytes())
    {
        return sums;
    }
    (V::from_bytes(narrow) + terms).to_bytes()
}

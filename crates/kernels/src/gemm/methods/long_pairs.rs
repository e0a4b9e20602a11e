//! [`ByteSums`] for Arm without dot products.

use std::marker::PhantomData;

use super::byte_sums::{ByteSums, Unsigned};
use crate::simd::LongProduct;

/// Two quads at a time, by products that widen to 16 bits. With `IS_NARROW` the weights are unsigned, and so
/// small that they read the same as signed bytes. The inputs are signed, and never -128.
#[derive(Clone, Copy, Debug)]
pub(crate) struct LongPairs<T, const IS_NARROW: bool>(PhantomData<T>);

impl<T: LongProduct, const IS_NARROW: bool> ByteSums for LongPairs<T, IS_NARROW> {
    type Target = T;
    const NAME: &str = if IS_NARROW { "-widening" } else { "-signed" };
    const OPS: f32 = if IS_NARROW { 3.0 } else { 4.0 };
    const IS_SIGNED: bool = !IS_NARROW;
    const MAX_BITS: usize = if IS_NARROW { 6 } else { 8 };
    const TAKES_PAIRS: bool = true;

    fn holds(largest: usize, _: usize) -> bool {
        !IS_NARROW || 4 * largest <= i16::MAX as usize
    }

    #[inline(always)]
    fn add<const N: usize>(
        target: T,
        unsigned: Unsigned,
        sums: Option<T::Vector>,
        quads: [([u8; 4], T::Vector); N],
    ) -> T::Vector {
        debug_assert!(N == 2 && matches!(unsigned, Unsigned::Weights));
        target.dot_two::<IS_NARROW>(sums, [quads[0], quads[N - 1]])
    }
}

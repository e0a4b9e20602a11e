//! Codes and keys: positions in a table, in any of the widths that they come in.

use crate::{Isa, prefetch_row};

/// The codes of a codebook's entries.
#[derive(Clone, Copy, Debug)]
#[expect(missing_docs, reason = "each variant is named after its type")]
pub enum Codes<'a> {
    U8(&'a [u8]),
    U16(&'a [u16]),
    I32(&'a [i32]),
}

/// The keys of a table's rows.
#[derive(Clone, Copy, Debug)]
#[expect(missing_docs, reason = "each variant is named after its type")]
pub enum Keys<'a> {
    I32(&'a [i32]),
    I64(&'a [i64]),
}

macro_rules! slice_methods {
    ($name:ident: $($variant:ident),+) => {
        impl $name<'_> {
            /// The `len` values from position `first` on.
            pub fn part(self, first: usize, len: usize) -> Self {
                match self {
                    $(Self::$variant(values) => Self::$variant(&values[first..][..len]),)+
                }
            }

            /// The position and value of the first one that is not in `0..bound`.
            pub fn first_outside(self, isa: Isa, bound: usize) -> Option<(usize, i64)> {
                match self {
                    $(Self::$variant(values) => first_outside(isa, values, bound),)+
                }
            }
        }
    };
}

slice_methods!(Codes: U8, U16, I32);
slice_methods!(Keys: I32, I64);

fn first_outside<T>(isa: Isa, values: &[T], bound: usize) -> Option<(usize, i64)>
where
    T: Copy + Default + Ord + Into<i64> + TryFrom<usize> + TryFrom<i8>,
{
    const BLOCK_BYTES: usize = 512;
    /// A page, since the hardware's own prefetching stops at the end of each.
    const BLOCKS_AHEAD: usize = 8;

    // A bound that the type cannot hold is above every value.
    let (zero, bound) = (T::default(), T::try_from(bound).ok());
    if bound.is_none() && T::try_from(-1i8).is_err() {
        return None;
    }
    let is_outside = move |value: T| (value < zero) | bound.is_some_and(|bound| value >= bound);
    // Without an early exit, the usual case is a vector loop.
    let any = isa.vectorize(
        #[inline(always)]
        move || {
            let (mut any, block_len) = (false, BLOCK_BYTES / size_of::<T>());
            for (index, block) in values.chunks(block_len).enumerate() {
                prefetch_row(values, index + BLOCKS_AHEAD, block_len);
                for &value in block {
                    any |= is_outside(value);
                }
            }
            any
        },
    );
    let at = any.then(|| values.iter().position(|&value| is_outside(value)))??;
    Some((at, values[at].into()))
}

/// A code or key that is known not to be negative, as a position.
#[inline(always)]
pub(crate) fn position(index: impl Into<i64>) -> usize {
    index.into() as usize
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_level_finds_the_first_value_outside() {
        for isa in Isa::supported() {
            for at in 0..140 {
                let mut codes = [15u8; 141];
                assert_eq!(Codes::U8(&codes).first_outside(isa, 16), None);
                (codes[at], codes[140]) = (16, 255);
                assert_eq!(Codes::U8(&codes).first_outside(isa, 16), Some((at, 16)));
                assert_eq!(Codes::U8(&codes).first_outside(isa, 256), None);
            }
            assert_eq!(Codes::U16(&[0]).first_outside(isa, 0), Some((0, 0)));
            assert_eq!(Keys::I32(&[i32::MAX, -1]).first_outside(isa, 1 << 31), Some((1, -1)));
            assert_eq!(Keys::I64(&[1 << 32]).first_outside(isa, 9), Some((0, 1 << 32)));
        }
    }
}

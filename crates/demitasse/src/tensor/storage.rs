//! A tensor's memory.

use bytemuck::allocation::{cast_vec, try_zeroed_vec};
use bytemuck::{NoUninit, Pod, cast_slice, cast_slice_mut};

use super::Element;

/// A vector of words as wide as the elements, which keeps them aligned. Holding words, not typed
/// values, lets one buffer and one copy of the code serve every type of a width.
#[derive(Clone)]
pub(crate) enum Storage {
    One(Vec<u8>),
    Two(Vec<u16>),
    Four(Vec<u32>),
    Eight(Vec<u64>),
}

impl Storage {
    /// `None` if the system has no memory for it.
    pub(super) fn zeros(width: usize, len: usize) -> Option<Self> {
        match width {
            1 => try_zeroed_vec(len).map(Self::One),
            2 => try_zeroed_vec(len).map(Self::Two),
            4 => try_zeroed_vec(len).map(Self::Four),
            _ => try_zeroed_vec(len).map(Self::Eight),
        }
        .ok()
    }

    pub(super) fn from_vec<T: Element>(values: Vec<T>) -> Self {
        fn words<T: NoUninit, W: Pod>(values: Vec<T>) -> Vec<W> {
            cast_vec(values)
        }
        match size_of::<T>() {
            1 => Self::One(words(values)),
            2 => Self::Two(words(values)),
            4 => Self::Four(words(values)),
            _ => Self::Eight(words(values)),
        }
    }

    /// The size of a word, in bytes.
    pub(crate) fn width(&self) -> usize {
        match self {
            Self::One(_) => 1,
            Self::Two(_) => 2,
            Self::Four(_) => 4,
            Self::Eight(_) => 8,
        }
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        match self {
            Self::One(words) => words,
            Self::Two(words) => cast_slice(words),
            Self::Four(words) => cast_slice(words),
            Self::Eight(words) => cast_slice(words),
        }
    }

    pub(super) fn bytes_mut(&mut self) -> &mut [u8] {
        match self {
            Self::One(words) => words,
            Self::Two(words) => cast_slice_mut(words),
            Self::Four(words) => cast_slice_mut(words),
            Self::Eight(words) => cast_slice_mut(words),
        }
    }
}

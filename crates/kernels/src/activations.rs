//! The forms in which values pass between layers.

/// Channels-last activations.
#[derive(Clone, Copy, Debug)]
pub enum Activations<'a> {
    /// Plain values.
    Floats(&'a [f32]),
    /// The numbers of a quantizer's levels, from 0.
    Levels(&'a [u8]),
}

/// Where an epilogue writes. The kind must match its [`Activation`](crate::Activation).
#[derive(Debug)]
pub enum ActivationsMut<'a> {
    /// For a clamp.
    Floats(&'a mut [f32]),
    /// For a quantizer.
    Levels(&'a mut [u8]),
    /// For integer sums that are kept.
    Integers(&'a mut [i32]),
}

impl<'a> Activations<'a> {
    pub(crate) fn skip(self, count: usize) -> Self {
        match self {
            Self::Floats(values) => Self::Floats(&values[count..]),
            Self::Levels(values) => Self::Levels(&values[count..]),
        }
    }

    /// The bytes, and how many of them make a value.
    pub(crate) fn as_bytes(self) -> (&'a [u8], usize) {
        match self {
            Self::Floats(values) => (bytemuck::cast_slice(values), size_of::<f32>()),
            Self::Levels(values) => (values, 1),
        }
    }
}

//! The two forms in which values pass between layers.

/// Channels-last activations.
#[derive(Clone, Copy, Debug)]
pub enum Activations<'a> {
    /// Plain values.
    Floats(&'a [f32]),
    /// The numbers of a quantizer's levels, from 0.
    Levels(&'a [u8]),
}

/// Where an output stage writes. The kind must match its [`Activation`](crate::Activation).
#[derive(Debug)]
pub enum ActivationsMut<'a> {
    /// For a clamp.
    Floats(&'a mut [f32]),
    /// For a quantizer.
    Levels(&'a mut [u8]),
}

impl Activations<'_> {
    pub(crate) fn skip(self, count: usize) -> Self {
        match self {
            Self::Floats(values) => Self::Floats(&values[count..]),
            Self::Levels(values) => Self::Levels(&values[count..]),
        }
    }
}

impl ActivationsMut<'_> {
    pub(crate) fn skip(&mut self, count: usize) -> ActivationsMut<'_> {
        match self {
            Self::Floats(values) => ActivationsMut::Floats(&mut values[count..]),
            Self::Levels(values) => ActivationsMut::Levels(&mut values[count..]),
        }
    }

    pub(crate) fn len(&self) -> usize {
        match self {
            Self::Floats(values) => values.len(),
            Self::Levels(values) => values.len(),
        }
    }
}

//! What became of each tensor of weights.

/// One tensor of weights in a model that a [`Compressor`](super::Compressor) wrote.
#[derive(Clone, Debug, PartialEq)]
pub struct CompressedLayer {
    pub(super) name: String,
    pub(super) shape: Vec<usize>,
    pub(super) bits: u32,
    pub(super) original_bytes: usize,
    pub(super) bytes: usize,
    pub(super) error: f64,
}

impl CompressedLayer {
    /// The name of the weights in the graph.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The shape of the weights.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The width of a code, or of a float if the weights stay floats.
    pub fn bits(&self) -> u32 {
        self.bits
    }

    /// The size of the weights as floats.
    pub fn original_bytes(&self) -> usize {
        self.original_bytes
    }

    /// The size of what is stored: the codes, the codebook and the scales.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// The Euclidean length of the change to the weights, divided by that of the weights. It is 0
    /// if the layer computes as it did.
    pub fn error(&self) -> f64 {
        self.error
    }
}

//! Quantized weights, from the file to the kernel. They are never expanded to floats as a whole.
//!
//! A [`StoredTensor`] is a view of a file's codes, which follows whatever the file does to them. A
//! layer or a lookup takes it as a [`QuantizedMatrix`]. For a file that stores only floats,
//! [`QuantizedMatrix::search`] finds the codes. ONNX Runtime's 4-bit operators have a [`BlockFormat`].

mod bits;
mod block_format;
mod quantized;
mod search;
mod stored;
mod strides;

pub(crate) use self::bits::PackedBits;
pub(crate) use self::block_format::{BlockCodes, BlockFormat, CodeLayout};
pub(crate) use self::quantized::{QuantizedMatrix, Values, WholeSet, largest_magnitude};
pub(crate) use self::stored::{Parameter, StoredTensor};

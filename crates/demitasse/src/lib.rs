//! A CPU engine for compressed and sparse neural networks.
//!
//! ```
//! # std::env::set_current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../..")).unwrap();
//! use demitasse::{Model, Tensor};
//!
//! let model = Model::load("examples/digits/model.onnx")?;
//! let image = Tensor::new(&[1, 1, 28, 28], vec![0.0f32; 784])?;
//! for (name, scores) in model.run(&[("x", image.view())])? {
//!     println!("{name}: {:?}", scores.as_slice::<f32>()?);
//! }
//! # Ok::<(), demitasse::Error>(())
//! ```
//!
//! | To | Use |
//! |---|---|
//! | Run an ONNX or QONNX model, or a Caffe2 net | [`Model`], [`Options`], [`Workspace`] |
//! | Run a language model from a GGUF file | [`LanguageModel`], [`Session`] |
//! | Shrink weights to codebooks | [`Compressor`], [`encode`], [`decode`] |
//! | Run one low-bit convolution | [`QConv`], [`bits`] |
//! | Shard by key, and pool a table's rows | [`partition`], [`gather_by_key`], [`embedding_bag`] |
//! | Serve compressed tables, many in one call | [`quantize_rows`], [`embedding_bags`] |
//! | Write by index | [`scatter`], [`scatter_nd_add`] |
//! | Compute element by element | [`Unary`], [`Binary`], [`map`] |
//!
//! Functions read a [`TensorView`] and give a [`Tensor`]. One that ends in `_into` or `_in_place`
//! writes to a [`TensorViewMut`] instead, and one that ends in `_grad` is a gradient.

#![forbid(unsafe_code)]

mod compress;
mod context;
mod destination;
mod error;
mod formats;
mod graph;
mod language;
mod limits;
mod ops;
mod progress;
mod runtime;
mod stop;
mod tensor;
#[cfg(test)]
mod testing;
mod threads;

pub use compress::{
    Assessment, CompressedLayer, Compressor, SampleRun, encode, encode_blocks, output_cosine,
};
pub use context::{cpu_features, instruction_set};
#[doc(hidden)]
pub use destination::Destination;
pub use error::{Error, ErrorKind, Result};
pub use formats::gguf::TensorGroup;
pub use formats::{Description, read_onnx_tensor};
#[cfg(feature = "text")]
pub use language::{Finish, GenerateOptions, Generation, Message, Tokenizer};
pub use language::{LanguageModel, Logits, Session};
pub use ops::codebook::{DecodeOnce, decode, decode_grad, decode_into};
pub use ops::elementwise::api::*;
pub use ops::embedding::{EmbeddingTable, dequantize_rows, embedding_bags, quantize_rows};
pub use ops::embedding::{
    Pooling, embedding_bag, embedding_bag_grad, embedding_bag_into, embedding_bag_sparse_grad,
};
pub use ops::lowbit::{QConv, QConvBuilder, bits};
pub use ops::partition::{
    gather_by_key, gather_by_key_grad, gather_by_key_into, lengths_partition,
    lengths_partition_into, partition, partition_into,
};
pub use ops::scatter::{
    scatter, scatter_grad, scatter_in_place, scatter_nd_add, scatter_nd_add_grad,
    scatter_nd_add_in_place,
};
pub use runtime::{Model, Options, Port, RunOptions, Step, Workspace};
pub use tensor::{DType, Element, Numeric, Tensor, TensorView, TensorViewMut};
pub use threads::{get_num_threads, set_num_threads};

/// The guide's examples run as doctests.
#[cfg(all(doctest, feature = "text"))]
#[doc = include_str!("../../../docs/rust.md")]
struct Guide;

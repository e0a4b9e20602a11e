//! Finding the weights in an ONNX file, and writing a copy in which they are codes.
//!
//! Nothing here needs the model's operators to be supported.

mod activations;
mod coded;
mod computed;
mod document;
mod editor;
mod hoist;
mod layout;
mod liveness;
mod messages;
mod other_floats;
mod survey;
mod weights;
mod wire;

pub(crate) use self::coded::{ChannelScales, Coded, Scaling, stored_bits};
pub(crate) use self::document::Document;
pub(crate) use self::editor::Editor;
pub(crate) use self::weights::{Product, Quantizer, Usage, Weight};

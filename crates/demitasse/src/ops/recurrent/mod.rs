//! Recurrent layers, one direction at a time.
//!
//! The products with the input need no state, so they come ready from a `MatMul` over all the steps,
//! which gets the packed kernels. What is left is a loop over the steps, in float32.

mod cell;
mod float;
mod quantized;
mod sequence;

pub(crate) use self::cell::Cell;
pub(crate) use self::float::{Activation, Gru, Lstm, Rnn};
pub(crate) use self::quantized::QuantLstm;
pub(crate) use self::sequence::Recurrent;

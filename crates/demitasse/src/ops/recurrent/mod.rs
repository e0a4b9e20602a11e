//! Recurrent layers, one direction at a time.
//!
//! The products with the input need no state, so they come ready from a `MatMul` over all the steps.
//! What is left is a loop over the steps, each with one product of the hidden state.

mod cell;
mod float;
mod narrow;
mod operator;
mod product;
mod quantized;
mod sequences;

pub(crate) use self::cell::Cell;
pub(crate) use self::float::{Activation, Gru, Lstm, Rnn};
pub(crate) use self::operator::Recurrent;
pub(crate) use self::quantized::QuantLstm;

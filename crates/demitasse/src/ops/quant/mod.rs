//! What operators do with a [`QuantMatrix`](demitasse_kernels::QuantMatrix), apart from multiplying it.
//!
//! A file that has operators of its own for packed codes gives each layout a [`WeightFormat`]. For one
//! that stores only floats, [`search`] finds the codes.

mod integers;
mod search;
mod unpack;

pub(crate) use self::integers::{
    IntegerSet, has_integer_scheme, integer_rows, integer_values, select_columns,
    to_integer_weights,
};
pub(crate) use self::search::search;
pub(crate) use self::unpack::{Unpack, Unpacked, WeightFormat};

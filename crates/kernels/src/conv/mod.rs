//! Convolution of channels-last images, as a matrix product. A dense layer is the case of a 1×1 kernel.
//!
//! The output is cut into a [`share`] for each thread. A thread stages a [`band`] of input rows with
//! its border, lets the kernel pack it, and multiplies the windows on it by the [`filters`].

mod band;
mod convolution;
mod filters;
mod measure;
mod recipe;
mod scratch;
mod share;
#[cfg(test)]
mod tests;
mod winograd;

pub use self::convolution::Convolution;
pub use self::filters::Filters;
pub use self::recipe::Recipe;
pub use self::share::Share;

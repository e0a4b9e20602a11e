//! Enlarging and shrinking an image, one axis at a time.

mod blend;
mod grid_sample;
mod levels;
mod operator;
mod sampling;

pub(crate) use self::grid_sample::{GridSample, Interpolation, Outside};
pub(crate) use self::levels::ResizeLevels;
pub(crate) use self::operator::{Aspect, Method, Resize};
pub(crate) use self::sampling::{Alignment, Filter, Nearest};

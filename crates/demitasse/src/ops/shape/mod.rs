//! Operators that move elements without reading them.

mod by_rule;
mod concat;
mod expand;
mod gather;
mod outer_gather;
mod pad;
mod parameters;
mod pixel_shuffle;
mod range;
mod rearrange;
mod reshape;
mod slice;
mod tile;
mod transpose;
mod triangle;

pub(crate) use by_rule::{MeasureBy, ReshapeBy};
pub(crate) use concat::{Concat, Split};
pub(crate) use expand::{Expand, ShapeOf};
pub(crate) use gather::{Gather, check_indices};
pub(crate) use outer_gather::OuterGather;
pub(crate) use pad::{Pad, PadMode};
pub(crate) use parameters::{around_axis, integers, listed_axes, marked_axes, with_optional};
pub(crate) use pixel_shuffle::{DepthToSpace, PixelBlock, SpaceToDepth};
pub(crate) use range::Range;
pub(crate) use rearrange::{Run, filler_from, rearrange};
pub(crate) use reshape::{
    AlongAxis, Flatten, Reshape, ReshapeLike, ReshapeTo, Size, Squeeze, Unsqueeze,
};
pub(crate) use slice::Slice;
pub(crate) use tile::Tile;
pub(crate) use transpose::Transpose;
pub(crate) use triangle::Triangle;

//! The weights of a transposed convolution, which both formats lay out alike.

use super::builder::NodeBuilder;
use crate::error::{Result, bail};
use crate::graph::Value;
use crate::ops::shape::{ReshapeBy, Transpose};
use crate::tensor::Shape;

impl<S> NodeBuilder<'_, S> {
    /// Turns the weights `[channels, filters / groups, kernel..]` into those of a pointwise
    /// convolution, in the order that [`OverlapAdd`](crate::ops::layers::OverlapAdd) takes. For a 3-D
    /// layer, that convolution is 2-D.
    pub(super) fn filter_for_each_tap(
        &mut self,
        weights: Value,
        groups: usize,
        is_3d: bool,
    ) -> Result<Value> {
        let by_group = ReshapeBy::new(move |weights| match *weights[0].shape {
            [channels, filters, ref kernel @ ..]
                if groups > 0 && channels.is_multiple_of(groups) =>
            {
                Ok([groups, channels / groups, filters, kernel.iter().product()][..].into())
            }
            ref shape => bail!(
                Value,
                "the weights have shape {shape:?}, but must start with channels that split into {groups} groups"
            ),
        });
        let pointwise = ReshapeBy::new(move |inputs| {
            let (by_tap, rank) = (inputs[0].shape, if is_3d { 4 } else { inputs[1].rank() });
            let mut shape = Shape::from_elem(1, rank);
            (shape[0], shape[rank - 1]) = (by_tap[..3].iter().product(), by_tap[3]);
            Ok(shape)
        });
        let grouped = self.add(by_group, &[weights])?;
        let by_tap = self.add(Transpose::Axes([0, 3, 2, 1][..].into()), &[grouped])?;
        self.add(pointwise, &[by_tap, weights])
    }
}

//! Trading an image's channels for square blocks of pixels, and back. The channels are last.

use crate::context::Context;
use crate::error::{Result, ensure};
use crate::ops::{Kind, List, Operand, Operator, Role, SampleRule, exactly, single};
use crate::tensor::{TensorType, TensorView, TensorViewMut, match_width};

/// How one deep pixel holds a block of shallow ones.
#[derive(Clone, Copy, Debug)]
pub(crate) struct PixelBlock {
    pub side: usize,
    /// Whether it is laid out as `[channel, row, column]`, not as `[row, column, channel]`.
    pub channel_major: bool,
}

impl PixelBlock {
    /// Keeps the square of a block's side far from overflow.
    pub(crate) const MAX_SIDE: usize = 1 << 15;

    fn image(self, inputs: &[Operand]) -> Result<[usize; 4]> {
        let ([x], side) = (exactly(inputs)?, self.side);
        ensure!(
            (1..=Self::MAX_SIDE).contains(&side),
            Value,
            "the block size is {side}, but must be from 1 to {}",
            Self::MAX_SIDE
        );
        x.dims("the image")
    }

    /// Maps each channel of the deep pixel to its channel in a shallow one, which has so many `channels`.
    pub(crate) fn spread(self, channels: usize) -> impl Iterator<Item = usize> {
        let area = self.side * self.side;
        (0..area * channels)
            .map(move |at| if self.channel_major { at / area } else { at % channels })
    }

    /// For each element of a block in the order `[row, column, channel]`, its place in the deep pixel.
    fn places(self, cx: Context, channels: usize) -> Result<impl Iterator<Item = usize>> {
        let area = self.side * self.side;
        cx.memory.check(area * channels * size_of::<usize>(), "a table of a block's elements")?;
        Ok((0..area * channels).map(move |at| match self.channel_major {
            true => at % channels * area + at / channels,
            false => at,
        }))
    }
}

#[derive(Debug)]
pub(crate) struct DepthToSpace(pub PixelBlock);

impl Operator for DepthToSpace {
    fn infer(&self, inputs: &[Operand]) -> Result<List<TensorType>> {
        let ([batch, height, width, depth], side) = (self.0.image(inputs)?, self.0.side);
        let area = side * side;
        ensure!(
            depth % area == 0,
            Value,
            "the image has {depth} channels, which blocks of {area} do not divide"
        );
        let [height, width] = [height, width].map(|size| size.saturating_mul(side));
        single(inputs[0].with_shape(&[batch, height, width, depth / area]))
    }

    fn run(&self, cx: Context, inputs: &[TensorView], outputs: &mut [TensorViewMut]) -> Result<()> {
        let (x, side, channels) = (inputs[0], self.0.side, outputs[0].shape()[3]);
        if !x.is_empty() {
            let (width, depth) = (x.shape()[2], x.shape()[3]);
            let strip = side * channels;
            let places: Vec<usize> = self.0.places(cx, channels)?.collect();
            shuffle(cx, x, &mut outputs[0], depth, |row| {
                (row / side * width * depth, &places[row % side * strip..][..strip])
            });
        }
        Ok(())
    }

    fn kind(&self) -> Kind<'_> {
        Kind::DepthToSpace(self.0)
    }

    fn role(&self) -> Role<'_> {
        Role::Select
    }

    fn sample_rule(&self, _: &[Operand]) -> SampleRule {
        SampleRule::First
    }
}

#[derive(Debug)]
pub(crate) struct SpaceToDepth(pub PixelBlock);

impl Operator for SpaceToDepth {
    fn infer(&self, inputs: &[Operand]) -> Result<List<TensorType>> {
        let ([batch, height, width, channels], side) = (self.0.image(inputs)?, self.0.side);
        ensure!(
            height % side == 0 && width % side == 0,
            Value,
            "the image is {height} by {width}, which blocks of side {side} do not divide"
        );
        let depth = channels.saturating_mul(side * side);
        single(inputs[0].with_shape(&[batch, height / side, width / side, depth]))
    }

    fn run(&self, cx: Context, inputs: &[TensorView], outputs: &mut [TensorViewMut]) -> Result<()> {
        let (x, side) = (inputs[0], self.0.side);
        if !x.is_empty() {
            let (width, channels) = (x.shape()[2], x.shape()[3]);
            let (strip, row_len) = (side * channels, width * channels);
            let places = self.0.places(cx, channels)?;
            let mut offsets = vec![0; side * strip];
            for (at, place) in places.enumerate() {
                offsets[place] = at / strip * row_len + at % strip;
            }
            shuffle(cx, x, &mut outputs[0], strip, |row| (row * side * row_len, &offsets));
        }
        Ok(())
    }

    fn role(&self) -> Role<'_> {
        Role::Select
    }

    fn sample_rule(&self, _: &[Operand]) -> SampleRule {
        SampleRule::First
    }
}

/// Fills each row of `out` with groups of elements. `source` gives a row's start in `x`, and the
/// offsets of its first group from there. Each further group lies `step` later.
fn shuffle<'a>(
    cx: Context,
    x: TensorView,
    out: &mut TensorViewMut,
    step: usize,
    source: impl Fn(usize) -> (usize, &'a [usize]) + Sync,
) {
    let (cx, row_len) = (cx.sized_for(x.len() / 2), out.shape()[2] * out.shape()[3]);
    match_width!(x.dtype(), T => cx.for_each_share(out.values::<T>(), row_len, |first, share| {
        for (row, out) in (first..).zip(share.chunks_mut(row_len)) {
            let (start, offsets) = source(row);
            let groups = out.chunks_exact_mut(offsets.len());
            let values = &x.values::<T>()[start..];
            let is_run = offsets.is_sorted_by(|a, b| a + 1 == *b);
            for (index, group) in groups.enumerate() {
                if is_run {
                    group.copy_from_slice(&values[index * step + offsets[0]..][..offsets.len()]);
                    continue;
                }
                for (out, offset) in group.iter_mut().zip(offsets) {
                    *out = values[index * step + offset];
                }
            }
        }
    }));
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ops::evaluate_one;
    use crate::tensor::Tensor;

    #[test]
    fn each_layout_spreads_a_pixel_and_collects_it_again() {
        let cx = Context::current().unwrap();
        let x = Tensor::new(&[1, 1, 2, 8], (0..16u8).collect()).unwrap();
        for (channel_major, top_row) in
            [(false, [0, 1, 2, 3, 8, 9, 10, 11]), (true, [0, 4, 1, 5, 8, 12, 9, 13])]
        {
            let blocks = PixelBlock { side: 2, channel_major };
            let y = evaluate_one(cx, &DepthToSpace(blocks), &[x.view()]).unwrap();
            assert_eq!((y.shape(), &y.as_bytes()[..8]), (&[1, 2, 4, 2][..], &top_row[..]));
            let back = evaluate_one(cx, &SpaceToDepth(blocks), &[y.view()]).unwrap();
            assert_eq!(back.as_bytes(), x.as_bytes());
        }
    }
}

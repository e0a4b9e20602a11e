//! Reading an image at the points of a grid.

use smallvec::SmallVec;

use crate::context::Context;
use crate::error::{Result, ensure};
use crate::ops::{List, Operand, Operator, exactly, single};
use crate::tensor::{DType, TensorType, TensorView, TensorViewMut, match_dtype};

/// Inputs: an image `[batch, sizes.., channels]` with up to three sizes, and a grid `[batch, points.., axes]`.
/// A point lists the image's axes from the last to the first, and the image spans -1 to 1 on each.
#[derive(Debug)]
pub(crate) struct GridSample {
    pub interpolation: Interpolation,
    pub outside: Outside,
    /// Whether -1 and 1 are the centres of the outer pixels, and not their edges.
    pub aligns_corners: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Interpolation {
    Nearest,
    Linear,
    Cubic,
}

/// What lies beyond the image.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Outside {
    Zeros,
    Border,
    Reflection,
}

impl GridSample {
    /// The pixels that a point reads along an axis of `size`, and their weights.
    fn taps(&self, point: f64, size: usize) -> SmallVec<[(usize, f64); 4]> {
        let last = (size - 1) as f64;
        let margin = if self.aligns_corners { 0.0 } else { 0.5 };
        let (span, mut taps) = (last + 2.0 * margin, SmallVec::new());
        let at = (point + 1.0) / 2.0 * span - margin;
        let mut push = |pixel: f64, weight| {
            let pixel = match self.outside {
                Outside::Zeros => pixel,
                Outside::Border => pixel.clamp(0.0, last),
                Outside::Reflection if size == 1 => 0.0,
                Outside::Reflection => {
                    span - ((pixel + margin).rem_euclid(2.0 * span) - span).abs() - margin
                }
            };
            // That also leaves out a point that is not a number.
            if (0.0..=last).contains(&pixel) {
                taps.push((pixel as usize, weight));
            }
        };
        // An infinite point would have no fraction.
        let (first, fraction) = (at.floor(), if at.is_finite() { at - at.floor() } else { 0.0 });
        match self.interpolation {
            Interpolation::Nearest => push(at.round_ties_even(), 1.0),
            Interpolation::Linear => {
                push(first, 1.0 - fraction);
                push(first + 1.0, fraction);
            }
            Interpolation::Cubic => {
                for step in [-1.0, 0.0, 1.0, 2.0] {
                    push(first + step, cubic((fraction - step).abs()));
                }
            }
        }
        taps
    }
}

/// Keys's cubic convolution, for a distance of up to 2.
fn cubic(distance: f64) -> f64 {
    const A: f64 = -0.75;
    match distance <= 1.0 {
        true => ((A + 2.0) * distance - (A + 3.0)) * distance * distance + 1.0,
        false => A * (((distance - 5.0) * distance + 8.0) * distance - 4.0),
    }
}

impl Operator for GridSample {
    fn infer(&self, inputs: &[Operand]) -> Result<List<TensorType>> {
        let [x, grid] = exactly(inputs)?;
        x.require_dtype("the image", &[DType::F32, DType::F64])?;
        grid.require_dtype("the grid", &[x.dtype])?;
        let rank = x.rank();
        ensure!(
            (3..=5).contains(&rank),
            Value,
            "the image has rank {rank}, but must have 3, 4 or 5"
        );
        ensure!(
            grid.rank() == rank && (grid.shape[0], grid.shape[rank - 1]) == (x.shape[0], rank - 2),
            Value,
            "the grid has shape {:?}, but must have rank {rank}, a batch of {} and {} coordinates",
            grid.shape,
            x.shape[0],
            rank - 2
        );
        let sizes = &x.shape[1..rank - 1];
        ensure!(
            !sizes.contains(&0),
            Value,
            "the image's sizes are {sizes:?}, but must be positive"
        );
        single(x.with_shape(&[&grid.shape[..rank - 1], &x.shape[rank - 1..]].concat()))
    }

    fn run(&self, cx: Context, inputs: &[TensorView], outputs: &mut [TensorViewMut]) -> Result<()> {
        let [x, grid] = exactly(inputs)?;
        let &[_, ref sizes @ .., channels] = x.shape() else {
            unreachable!("infer checked the rank")
        };
        let points: usize = grid.shape()[1..=sizes.len()].iter().product();
        let cx = cx.sized_for(grid.len().saturating_mul(20 + channels));
        match_dtype!(x.dtype(), T in floats => cx.for_each_share(outputs[0].values::<T>(), channels, |first, share| {
            let (mut taps, mut earlier, widen) = (Vec::new(), Vec::new(), f64::from as fn(T) -> f64);
            for (index, out) in (first..).zip(share.chunks_mut(channels)) {
                let point = &grid.values::<T>()[index * sizes.len()..][..sizes.len()];
                taps.clear();
                taps.push((index / points, 1.0));
                for (&size, &coordinate) in sizes.iter().zip(point.iter().rev()) {
                    std::mem::swap(&mut taps, &mut earlier);
                    taps.clear();
                    for (pixel, weight) in self.taps(widen(coordinate), size) {
                        taps.extend(earlier.iter().map(|(outer, share)| (outer * size + pixel, share * weight)));
                    }
                }
                out.fill(0.0);
                for &(pixel, weight) in &taps {
                    let values = &x.values::<T>()[pixel * channels..][..channels];
                    out.iter_mut().zip(values).for_each(|(out, value)| *out += weight as T * value);
                }
            }
        }));
        Ok(())
    }
}

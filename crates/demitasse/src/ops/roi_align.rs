//! Pooling the boxes that a detector proposes into small images of one size.

use super::{List, Operand, Operator, exactly, single};
use crate::context::Context;
use crate::error::{Result, bail, ensure};
use crate::tensor::{DType, TensorType, TensorView, TensorViewMut};

/// The most points in a cell. A real box has a few, and a wild one would take years.
const MAX_POINTS: usize = 1 << 24;

/// Inputs: images `[batch, height, width, channels]`, boxes `[boxes, 4]` as left, top, right and bottom, and
/// each box's image. The result is `[boxes, cells down, cells across, channels]`.
#[derive(Debug)]
pub(crate) struct RoiAlign {
    pub cells: [usize; 2],
    /// How many points a cell has along each axis. With 0, that is one for each pixel.
    pub points: usize,
    /// From the boxes' units to pixels.
    pub scale: f32,
    /// Whether a pixel's centre is at a half. If not, it is at a whole number, and a box is at least 1 wide.
    pub has_half_pixels: bool,
    /// Whether a cell is the largest of its points' weighted pixels, and not the mean of its points.
    pub takes_max: bool,
}

/// A box along one axis, in pixels.
#[derive(Clone, Copy)]
struct Extent {
    start: f32,
    cell: f32,
    points: usize,
}

impl Extent {
    /// The two pixels beside a cell's point, and their weights. `None` outside an axis of `size`.
    fn taps(self, cell: usize, point: usize, size: usize) -> Option<[(usize, f32); 2]> {
        let within = (point as f32 + 0.5) * self.cell / self.points as f32;
        let at = self.start + cell as f32 * self.cell + within;
        (-1.0..=size as f32).contains(&at).then(|| {
            let at = at.clamp(0.0, (size - 1) as f32);
            let low = (at as usize).min(size - 1);
            [(low, 1.0 - at.fract()), ((low + 1).min(size - 1), at.fract())]
        })
    }
}

impl RoiAlign {
    /// Down, and then across.
    fn extents(&self, corners: [f32; 4]) -> [Extent; 2] {
        let shift = if self.has_half_pixels { 0.5 } else { 0.0 };
        let [left, top, right, bottom] = corners.map(|corner| corner * self.scale - shift);
        [(top, bottom, self.cells[0]), (left, right, self.cells[1])].map(|(start, end, cells)| {
            let len = if self.has_half_pixels { end - start } else { (end - start).max(1.0) };
            let cell = len / cells as f32;
            let points = if self.points > 0 { self.points } else { cell.ceil() as usize };
            Extent { start, cell, points }
        })
    }
}

impl Operator for RoiAlign {
    fn infer(&self, inputs: &[Operand]) -> Result<List<TensorType>> {
        let [x, boxes, images] = exactly(inputs)?;
        x.require_dtype("the image", &[DType::F32])?;
        let ([_, height, width, channels], [count, _]) =
            (x.dims("the image")?, boxes.dims("the tensor of boxes")?);
        ensure!(
            height > 0 && width > 0,
            Value,
            "the image's sizes are [{height}, {width}], but must be positive"
        );
        boxes.require("the tensor of boxes", DType::F32, &[count, 4])?;
        images.require("batch_indices", DType::I64, &[count])?;
        single(x.with_shape(&[count, self.cells[0], self.cells[1], channels]))
    }

    fn run(&self, cx: Context, inputs: &[TensorView], outputs: &mut [TensorViewMut]) -> Result<()> {
        let [x, boxes, images] = exactly(inputs)?;
        let [batch, height, width, channels] = Operand::from(x).dims("the image")?;
        let (boxes, images) = (boxes.values::<f32>().as_chunks().0, images.values::<i64>());
        let mut most = 1;
        for (index, (&corners, &image)) in boxes.iter().zip(images).enumerate() {
            if !(0..batch as i64).contains(&image) {
                bail!(Index, "batch_indices[{index}] is {image}, but there are {batch} images");
            }
            let [down, across] = self.extents(corners).map(|extent| extent.points);
            most = most.max(down.max(1).saturating_mul(across.max(1)));
            ensure!(
                most <= MAX_POINTS,
                Value,
                "box {index} has {down} by {across} points in a cell, but must have no more than {MAX_POINTS}"
            );
        }
        let ([rows, columns], out) = (self.cells, outputs[0].values::<f32>());
        let cx = cx.sized_for(out.len().saturating_mul(most));
        cx.for_each_share(out, channels, |first, share| {
            for (index, out) in (first..).zip(share.chunks_mut(channels)) {
                let (own, row, column) =
                    (index / columns / rows, index / columns % rows, index % columns);
                // A caller's input may change under a run, so the check is not relied on.
                let image = (images[own] as usize).min(batch - 1);
                let [down, across] = self.extents(boxes[own]);
                let points = down.points.saturating_mul(across.points).min(MAX_POINTS);
                out.fill(if self.takes_max && points > 0 { f32::NEG_INFINITY } else { 0.0 });
                for point in 0..points {
                    let vertical = down.taps(row, point / across.points, height);
                    let horizontal = across.taps(column, point % across.points, width);
                    let Some((vertical, horizontal)) = vertical.zip(horizontal) else {
                        if self.takes_max {
                            out.iter_mut().for_each(|out| *out = out.max(0.0));
                        }
                        continue;
                    };
                    for (y, share) in vertical {
                        for (at, weight) in horizontal {
                            let start = ((image * height + y) * width + at) * channels;
                            let pairs = out.iter_mut().zip(&x.values::<f32>()[start..]);
                            let weight = share * weight;
                            match self.takes_max {
                                true => pairs.for_each(|(out, x)| *out = out.max(weight * x)),
                                false => pairs.for_each(|(out, x)| *out += weight * x),
                            }
                        }
                    }
                }
                if !self.takes_max {
                    out.iter_mut().for_each(|out| *out /= points.max(1) as f32);
                }
            }
        });
        Ok(())
    }
}

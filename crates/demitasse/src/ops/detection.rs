//! Operators that keep some elements or boxes, so that their results' sizes depend on values.

use super::{List, Operand, Operator, exactly, single};
use crate::context::Context;
use crate::error::{Result, bail, ensure};
use crate::ops::shape::integers;
use crate::tensor::{DType, TensorType, TensorView, TensorViewMut, match_width, strides};

/// The coordinates of the elements that are not zero, as int64 `[rank, count]`. A scalar counts as a vector.
#[derive(Debug)]
pub(crate) struct NonZero;

fn for_each_non_zero(x: TensorView, mut visit: impl FnMut(usize)) {
    match_width!(x.dtype(), T => {
        // A float's sign does not count.
        let bits = T::MAX >> u32::from(x.dtype().is_float());
        let elements = x.values::<T>().iter().enumerate();
        elements.filter(|&(_, element)| element & bits != 0).for_each(|(at, _)| visit(at));
    });
}

impl Operator for NonZero {
    fn infer(&self, inputs: &[Operand]) -> Result<List<TensorType>> {
        let ([x], mut count) = (exactly(inputs)?, 0);
        for_each_non_zero(x.values()?, |_| count += 1);
        single(TensorType::new(DType::I64, &[x.rank().max(1), count]))
    }

    fn run(&self, _: Context, inputs: &[TensorView], outputs: &mut [TensorViewMut]) -> Result<()> {
        let (x, count) = (inputs[0], outputs[0].shape()[1]);
        let (out, strides, mut found) = (outputs[0].values::<i64>(), strides(x.shape()), 0);
        out.fill(0);
        for_each_non_zero(x, |mut at| {
            for (axis, stride) in strides.iter().enumerate() {
                // A caller's input may change under a run, so the count is not relied on.
                if let Some(out) = out.get_mut(axis * count + found) {
                    *out = (at / stride) as i64;
                }
                at %= stride;
            }
            found += 1;
        });
        Ok(())
    }
}

/// For each image and class, takes the best box that overlaps none that is taken, again and again.
///
/// Inputs: boxes `[batch, boxes, 4]`, scores `[batch, classes, boxes]`, the most boxes for a class, the
/// largest overlap, and a score to exceed, which may be [absent](Operand::is_absent). The first output has
/// room for the image, the class and the index of as many boxes as could be taken. The second counts them.
#[derive(Debug)]
pub(crate) struct NonMaxSuppression {
    /// Whether a box is its centre and its size, and not two opposite corners.
    pub has_centres: bool,
}

#[derive(Clone, Copy)]
struct Rectangle {
    low: [f32; 2],
    high: [f32; 2],
    area: f32,
}

impl Rectangle {
    fn new([a, b, c, d]: [f32; 4], has_centre: bool) -> Self {
        let (low, high) = match has_centre {
            true => ([a - c / 2.0, b - d / 2.0], [a + c / 2.0, b + d / 2.0]),
            false => ([a.min(c), b.min(d)], [a.max(c), b.max(d)]),
        };
        Self { low, high, area: (high[0] - low[0]) * (high[1] - low[1]) }
    }

    /// Whether the intersection is more than `limit` of the union.
    fn overlaps(&self, other: &Self, limit: f32) -> bool {
        let side = |axis: usize| {
            self.high[axis].min(other.high[axis]) - self.low[axis].max(other.low[axis])
        };
        let shared = side(0) * side(1);
        side(0) > 0.0 && side(1) > 0.0 && shared / (self.area + other.area - shared) > limit
    }
}

/// How many boxes may be taken of a class.
fn most_boxes(most: Operand, boxes: usize) -> Result<usize> {
    match integers(most, "max_output_boxes_per_class")?[..] {
        [most] => Ok(most.clamp(0, boxes as i64) as usize),
        ref other => {
            bail!(Value, "max_output_boxes_per_class is {other:?}, but must be one number")
        }
    }
}

impl Operator for NonMaxSuppression {
    fn infer(&self, inputs: &[Operand]) -> Result<List<TensorType>> {
        let [boxes, scores, most, overlap, least] = exactly(inputs)?;
        scores.require_dtype("the tensor of scores", &[DType::F32])?;
        let [batch, classes, count] = scores.dims("the tensor of scores")?;
        boxes.require("the tensor of boxes", DType::F32, &[batch, count, 4])?;
        if !least.is_absent() {
            least.require_single("score_threshold", DType::F32)?;
        }
        overlap.require_single("iou_threshold", DType::F32)?;
        let rows = batch * classes * most_boxes(most, count)?;
        Ok(smallvec::smallvec![
            TensorType::new(DType::I64, &[rows, 3]),
            TensorType::new(DType::I64, &[1])
        ])
    }

    fn run(&self, cx: Context, inputs: &[TensorView], outputs: &mut [TensorViewMut]) -> Result<()> {
        let [boxes, scores, most, overlap, least] = exactly(inputs)?;
        let [_, classes, count] = Operand::from(scores).dims("the tensor of scores")?;
        let (most, overlap) = (most_boxes(most.into(), count)?, overlap.values::<f32>()[0]);
        ensure!(
            (0.0..=1.0).contains(&overlap),
            Value,
            "iou_threshold is {overlap}, but must be from 0 to 1"
        );
        let least = (!least.is_empty()).then(|| least.values::<f32>()[0]);
        let cx = cx.with_scratch(
            count * (size_of::<Rectangle>() + size_of::<usize>()),
            "ranking the boxes",
        )?;
        let (boxes, rows) =
            (boxes.values::<f32>().as_chunks().0, outputs[0].values::<i64>().as_chunks_mut().0);
        let (mut ranked, mut taken, mut found) = (Vec::new(), Vec::new(), 0);
        cx.polling(|poll| {
            for (index, scores) in scores.values::<f32>().chunks(count.max(1)).enumerate() {
                ranked.clear();
                ranked.extend(
                    (0..count).filter(|&at| {
                        least.map_or(!scores[at].is_nan(), |least| scores[at] > least)
                    }),
                );
                // Adding 0 makes both zeros equal. Among equals, the first box wins.
                ranked.sort_by(|&a, &b| (scores[b] + 0.0).total_cmp(&(scores[a] + 0.0)));
                taken.clear();
                for &at in &ranked {
                    if taken.len() == most || poll.stops(4 * taken.len() + 16) {
                        break;
                    }
                    let own = Rectangle::new(boxes[index / classes * count + at], self.has_centres);
                    if !taken.iter().any(|other| own.overlaps(other, overlap)) {
                        taken.push(own);
                        rows[found] =
                            [index / classes, index % classes, at].map(|number| number as i64);
                        found += 1;
                    }
                }
            }
        });
        outputs[1].values()[0] = found as i64;
        Ok(())
    }
}

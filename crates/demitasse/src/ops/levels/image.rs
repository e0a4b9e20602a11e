//! Turning a model's input image into channels-last levels.

use std::sync::atomic::{AtomicBool, Ordering};

use demitasse_kernels::interleave;

use super::thresholds::{Thresholds, ToLevels};
use crate::context::Context;
use crate::error::Result;
use crate::ops::{List, Operand, Operator, SampleRule, exactly, single};
use crate::tensor::{DType, TensorType, TensorView, TensorViewMut};

const COLOURS: usize = 3;

/// [`ToLevels`] and a transpose from `[batch, 3, height, width]`, in one pass over memory.
#[derive(Debug)]
pub(crate) struct ImageToLevels(ToLevels);

impl ImageToLevels {
    /// `None` unless these are thresholds that hold for all values alike, and then that transpose.
    pub(crate) fn new(thresholds: &Thresholds, input: &[usize], axes: &[usize]) -> Option<Self> {
        let is_image = matches!(input, [_, COLOURS, _, _]) && axes == [0, 2, 3, 1];
        let is_plain = thresholds.rows.len() == 1 && thresholds.reach.is_infinite();
        (is_image && is_plain).then(|| Self(ToLevels::new(thresholds.clone())))
    }
}

impl Operator for ImageToLevels {
    fn infer(&self, inputs: &[Operand]) -> Result<List<TensorType>> {
        let [x] = exactly(inputs)?;
        x.require_dtype("the input", &[DType::F32])?;
        let [batch, colours, height, width] = x.dims("the input")?;
        single(TensorType::new(DType::U8, &[batch, height, width, colours]))
    }

    fn run(&self, cx: Context, inputs: &[TensorView], outputs: &mut [TensorViewMut]) -> Result<()> {
        /// The pixels whose levels wait in the first-level cache to be interleaved.
        const PIXELS: usize = 2048;

        let (x, saw_nan) = (inputs[0].values::<f32>(), AtomicBool::new(false));
        let plane_len = inputs[0].shape()[2] * inputs[0].shape()[3];
        let share = |mut pixel: usize, mut out: &mut [u8]| {
            let mut planes = [[0; PIXELS]; COLOURS];
            while !out.is_empty() {
                let (image, first) = (pixel / plane_len, pixel % plane_len);
                let count = PIXELS.min(plane_len - first).min(out.len() / COLOURS);
                for (colour, plane) in planes.iter_mut().enumerate() {
                    let values = &x[(image * COLOURS + colour) * plane_len + first..][..count];
                    if self.0.quantize(cx.isa, values, &mut plane[..count]) {
                        saw_nan.store(true, Ordering::Relaxed);
                    }
                }
                let pixels = out.split_off_mut(..count * COLOURS).expect("there are so many");
                interleave(cx.isa, planes.each_ref().map(|plane| &plane[..]), pixels);
                pixel += count;
            }
        };
        cx.sized_for(x.len() / 6).for_each_share(outputs[0].as_bytes_mut(), COLOURS, share);
        self.0.thresholds.check(saw_nan)
    }

    fn own_bytes(&self) -> usize {
        self.0.own_bytes()
    }

    fn sample_rule(&self, _: &[Operand]) -> SampleRule {
        SampleRule::First
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ops::evaluate_one;
    use crate::tensor::Tensor;

    fn run(cx: Context, x: &Tensor) -> Result<Tensor> {
        let rows = vec![(0..255).map(|level| level as f32 + 0.5).collect()];
        let thresholds =
            Thresholds { rows, signs: vec![1.0], takes_nan: false, reach: f32::INFINITY };
        let op = ImageToLevels::new(&thresholds, x.shape(), &[0, 2, 3, 1]).unwrap();
        evaluate_one(cx, &op, &[x.view()])
    }

    #[test]
    fn each_pixel_gets_the_levels_of_its_colours() {
        for (batch, height, width) in [(0, 2, 2), (1, 0, 3), (1, 1, 1), (3, 5, 7), (2, 47, 49)] {
            let (plane, len) = (height * width, batch * 3 * height * width);
            let level = |at: usize| (at * 7 % 251) as u8;
            let values = (0..len).map(|at| f32::from(level(at)) + 0.25).collect();
            let x = Tensor::new(&[batch, 3, height, width], values).unwrap();
            let source = |at: usize| (at / 3 / plane * 3 + at % 3) * plane + at / 3 % plane;
            let expected: Vec<u8> = (0..len).map(source).map(level).collect();
            for cx in Context::all() {
                assert_eq!(run(cx, &x).unwrap().as_bytes(), expected, "{cx:?}");
            }
        }
    }

    #[test]
    fn a_nan_has_no_level() {
        let x = Tensor::new(&[1, 3, 1, 1], vec![0.0, 1.0, f32::NAN]).unwrap();
        assert!(run(Context::current().unwrap(), &x).is_err());
    }
}

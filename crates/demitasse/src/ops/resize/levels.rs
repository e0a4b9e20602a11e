//! Linear enlargement of levels, in whole numbers.
//!
//! An axis that grows by a whole factor has weights that are multiples of one fraction: quarters, when it
//! doubles. So a blend of levels is a whole number of such parts, and a table gives its level on any grid.

use super::blend::{Blend, Store};
use super::operator::{Method, Resize};
use super::sampling::Sampling;
use crate::context::Context;
use crate::error::Result;
use crate::ops::{List, Operand, Operator, SampleRule};
use crate::tensor::{DType, TensorType, TensorView, TensorViewMut};

/// A [`Resize`] that has [`parts`](Resize::parts), on bytes.
#[derive(Debug)]
pub(crate) struct ResizeLevels {
    resize: Resize,
    table: LevelOfParts,
}

/// The result for each number of parts. It is empty if that is the number itself.
#[derive(Debug)]
struct LevelOfParts(Vec<u8>);

impl ResizeLevels {
    /// The most parts that a blend may have.
    pub(crate) const MAX_PARTS: usize = u16::MAX as usize;

    /// `table` has the result for each number of parts that can occur.
    pub(crate) fn new(resize: &Resize, mut table: Vec<u8>) -> Self {
        if table.iter().map(|&level| usize::from(level)).eq(0..table.len()) {
            table.clear();
        }
        Self { resize: resize.clone(), table: LevelOfParts(table) }
    }
}

impl Store<u16, u8> for LevelOfParts {
    #[inline(always)]
    fn apply(&self, out: &mut [u8], room: &mut [u16], write: impl FnOnce(&mut [u16])) {
        let sums = &mut room[..out.len()];
        write(sums);
        match &self.0[..] {
            [] => out.iter_mut().zip(sums).for_each(|(out, sum)| *out = *sum as u8),
            table => {
                out.iter_mut().zip(sums).for_each(|(out, sum)| *out = table[usize::from(*sum)])
            }
        }
    }
}

impl Operator for ResizeLevels {
    fn infer(&self, inputs: &[Operand]) -> Result<List<TensorType>> {
        self.resize.infer(inputs)
    }

    fn run(
        &self,
        mut cx: Context,
        inputs: &[TensorView],
        outputs: &mut [TensorViewMut],
    ) -> Result<()> {
        let samplings = &self
            .resize
            .samplings(&inputs.iter().map(|&input| input.into()).collect::<List<_>>())?;
        let (Method::Blend(filter), out @ [_, ..]) =
            (self.resize.method, outputs[0].as_bytes_mut())
        else {
            return Ok(());
        };
        let mut wide = cx.zeros(DType::U16, inputs[0].shape())?;
        demitasse_kernels::map1(cx.isa, inputs[0].as_bytes(), wide.view_mut().values(), u16::from);
        let weight = &|axis: &Sampling, weight: f64| {
            (weight * axis.parts().unwrap_or(1) as f64).round() as u16
        };
        Blend { samplings, filter, weight, outside: 0 }.run(cx, wide.view(), &self.table, out)
    }

    fn own_bytes(&self) -> usize {
        self.table.0.len()
    }

    fn sample_rule(&self, inputs: &[Operand]) -> SampleRule {
        self.resize.sample_rule(inputs)
    }
}

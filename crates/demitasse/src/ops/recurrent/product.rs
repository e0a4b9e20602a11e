//! The product of a hidden state with its weights, on a layer's kernels.

use demitasse_kernels::map1;

use crate::context::Context;
use crate::error::Result;
use crate::limits::Memory;
use crate::ops::Operator;
use crate::ops::layers::{Layer, Report};
use crate::ops::levels::Grid;
use crate::tensor::{TensorView, TensorViewMut};

/// A dense layer from the hidden state to the sums of some gates.
#[derive(Debug)]
pub(super) struct Product {
    units: usize,
    on_floats: Layer,
    /// For the states that a cell has quantized. The first state is the caller's, and may be any floats.
    on_levels: Option<(Grid, Layer)>,
}

impl Product {
    /// Packs the weights of `layer`, and again for states on `grid`, which has one step, if they are integers.
    pub(super) fn new(
        memory: &mut Memory,
        layer: &Layer,
        units: usize,
        grid: Option<Grid>,
    ) -> Result<Self> {
        let one_state = Some(&[1, units][..]);
        let mut left = *memory;
        let on_floats = layer.prepare(&mut left, one_state)?;
        let mut on_levels = None;
        if let Some(grid) = grid.filter(|_| layer.wants_levels())
            && let Ok(layer) = layer.on_levels(&grid)
        {
            // This counts the first packing too.
            left = *memory;
            on_levels = Some((grid, layer.prepare(&mut left, one_state)?));
        }
        *memory = left;
        Ok(Self { units, on_floats, on_levels })
    }

    /// Fills a row of `sums` for each row of `states`. `levels` is room for those, if a cell has made them.
    pub(super) fn multiply(
        &self,
        cx: Context,
        states: &[f32],
        levels: Option<&mut [u8]>,
        sums: &mut [f32],
    ) -> Result<()> {
        let rows = states.len() / self.units;
        let (shape, sums_shape) = ([rows, self.units], [rows, sums.len() / rows]);
        let sums = &mut [TensorViewMut::new(&sums_shape, sums)?];
        // NaN has no level.
        let has_nan = || states.iter().fold(false, |found, value| found | value.is_nan());
        match (&self.on_levels, levels) {
            (Some((grid, layer)), Some(levels)) if !has_nan() => {
                let (step, first, gap) = (grid.step(0), grid.first as f32, grid.gap as f32);
                map1(cx.isa, states, levels, |value| ((value / step - first) / gap + 0.5) as u8);
                layer.run(cx, &[TensorView::new(&shape, &*levels)?], sums)
            }
            _ => self.on_floats.run(cx, &[TensorView::new(&shape, states)?], sums),
        }
    }

    /// How it runs, if its weights are quantized.
    pub(super) fn report(&self, memory: Memory) -> Option<Report> {
        let layer = self.on_levels.as_ref().map_or(&self.on_floats, |(_, layer)| layer);
        layer.report(memory, &[]).filter(|report| report.weight_bits.is_some())
    }
}

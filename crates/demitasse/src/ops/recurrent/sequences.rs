//! A batch of sequences, and the loop that takes any cell along them.

use std::ops::Range;

use demitasse_kernels::Poll;

use super::cell::{Cell, SPARES, TimeStep};
use super::product::Product;
use crate::context::Context;
use crate::error::Result;
use crate::ops::List;
use crate::tensor::TensorView;

/// The checked inputs of a run that is not empty.
pub(super) struct Sequences<'a> {
    pub steps: usize,
    pub units: usize,
    /// The units of all the gates.
    pub sums: usize,
    pub is_reversed: bool,
    pub projected: &'a [f32],
    pub bias: &'a [f32],
    pub lengths: Option<&'a [i32]>,
    /// Empty for zeros.
    pub first_states: List<&'a [f32]>,
    pub parameters: &'a [TensorView<'a>],
}

/// A thread's sequences, and their part of each output.
pub(super) struct Share<'a> {
    pub rows: Range<usize>,
    pub outputs: List<&'a mut [f32]>,
}

impl Sequences<'_> {
    #[inline]
    fn length(&self, row: usize) -> usize {
        self.lengths.map_or(self.steps, |lengths| lengths[row] as usize)
    }

    pub(super) fn longest(&self, rows: Range<usize>) -> usize {
        rows.map(|row| self.length(row)).max().unwrap_or(0)
    }

    /// The time of a sequence's step at `position`, unless it has ended.
    #[inline]
    fn time(&self, row: usize, position: usize) -> Option<usize> {
        let later = self.length(row).checked_sub(position + 1)?;
        Some(if self.is_reversed { later } else { position })
    }

    /// The products with the input, from those of a step on. A sequence that has ended is stepped with
    /// the others, but nothing of it is kept.
    #[inline]
    pub(super) fn projected(&self, row: usize, position: usize) -> &[f32] {
        &self.projected[(row * self.steps + self.time(row, position).unwrap_or(0)) * self.sums..]
    }

    /// Writes what the outputs need of a sequence after a step. `state` gives each state, from its start on.
    #[inline(always)]
    pub(super) fn keep<'a>(
        &self,
        share: &mut Share,
        (row, position): (usize, usize),
        state: impl Fn(usize) -> &'a [f32],
    ) {
        let Some(time) = self.time(row, position) else { return };
        let (units, own) = (self.units, row - share.rows.start);
        share.outputs[0][(own * self.steps + time) * units..][..units]
            .copy_from_slice(&state(0)[..units]);
        if position + 1 == self.length(row) {
            for (index, last) in share.outputs[1..].iter_mut().enumerate() {
                last[own * units..][..units].copy_from_slice(&state(index)[..units]);
            }
        }
    }

    /// `products` are that of the cell's early gates, and any of a later one.
    pub(super) fn run(
        &self,
        cx: Context,
        poll: &Poll,
        cell: &dyn Cell,
        products: &[Product],
        mut share: Share,
    ) -> Result<()> {
        let (&Self { units, bias, parameters, .. }, rows) = (self, share.rows.clone());
        let len = rows.len() * units;
        let [mut early, mut states, mut spares] =
            [cell.early_gates(), cell.states(), SPARES].map(|count| vec![0.0; count * len]);
        let (mut levels, mut projected) = (vec![0; len], Vec::with_capacity(rows.len()));
        for (state, given) in states.chunks_mut(len).zip(&self.first_states) {
            if !given.is_empty() {
                state.copy_from_slice(&given[rows.start * units..][..len]);
            }
        }
        for position in 0..self.longest(rows.clone()) {
            products[0].multiply(
                cx,
                &states[..len],
                (position > 0).then_some(&mut levels),
                &mut early,
            )?;
            if poll.stops(early.len().saturating_mul(64 + units / 8)) {
                break;
            }
            projected.clear();
            projected.extend(rows.clone().map(|row| self.projected(row, position)));
            let mut spares = spares.chunks_mut(len);
            let spares = std::array::from_fn(|_| spares.next().expect("there are so many"));
            let (projected, late_product) = (&projected[..], products.get(1));
            let step =
                TimeStep { cx, units, projected, products: &early, late_product, bias, parameters };
            cell.advance(&step, &mut states, spares)?;
            for (own, row) in rows.clone().enumerate() {
                self.keep(&mut share, (row, position), |state| {
                    &states[state * len + own * units..]
                });
            }
        }
        Ok(())
    }
}

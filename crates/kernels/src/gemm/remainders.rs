//! The parts of 8-bit weights that a product of byte pairs cannot take.
//!
//! Without dot products, x86 adds two neighbouring products in 16 bits, and saturates. That cannot happen
//! while the two weights add up to at most 128 in magnitude, as nearly all trained ones do. Any other pair
//! loses its second weight to a further step, on the same input, so the sums stay exact.

use super::layout::Layout;
use super::problem::is_large_pair;
use crate::simd::Line;

/// The further steps of each panel.
pub(super) struct Remainders {
    /// The index in `steps` of each panel's first, and then the length of `steps`.
    starts: Vec<usize>,
    /// The step whose input each one reads.
    steps: Vec<usize>,
    /// Their weights, after one step that is never read.
    lines: Vec<Line>,
    step_lines: usize,
}

impl Remainders {
    /// Takes them out of weights that are packed as bytes. `None` if there are none.
    pub(super) fn take_from(weights: &mut [Line], layout: &Layout) -> Option<Self> {
        let (step_lines, zeros) = (layout.step.lines, Line([0; 64]));
        let (mut starts, mut steps, mut lines) = (vec![0], Vec::new(), vec![zeros; step_lines]);
        let is_large = |pair: &[i8; 2]| is_large_pair(pair.map(i16::from));
        for panel in weights.chunks_exact_mut((layout.steps() * step_lines).max(1)) {
            for (index, step) in panel.chunks_exact_mut(step_lines).enumerate() {
                let pairs: &mut [[i8; 2]] = bytemuck::cast_slice_mut(step);
                if !pairs.iter().fold(false, |any, pair| any | is_large(pair)) {
                    continue;
                }
                steps.push(index);
                lines.resize(lines.len() + step_lines, zeros);
                let own: &mut [[i8; 2]] =
                    bytemuck::cast_slice_mut(&mut lines[steps.len() * step_lines..]);
                for (pair, own) in pairs.iter_mut().zip(own).filter(|(pair, _)| is_large(pair)) {
                    std::mem::swap(&mut pair[1], &mut own[1]);
                }
            }
            starts.push(steps.len());
        }
        (!steps.is_empty()).then_some(Self { starts, steps, lines, step_lines })
    }

    /// The steps whose input a panel reads again, and weights in which the first of those is step 1. A job
    /// that does not start at step 0 adds to the sums so far.
    pub(super) fn of(&self, panel: usize) -> (&[usize], &[Line]) {
        let (start, end) = (self.starts[panel], self.starts[panel + 1]);
        (&self.steps[start..end], &self.lines[start * self.step_lines..])
    }
}

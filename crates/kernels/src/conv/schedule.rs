//! Where a window's weights meet the band, and when partial sums must be widened or stored.

use super::filters::Filters;
use crate::Axis;

/// Steps that the inner loop takes in one turn.
pub(super) const UNROLL: usize = 4;

#[derive(Default)]
pub(super) struct Schedule {
    /// Each tap's distance from the first, in staged pixels.
    pub taps: Vec<usize>,
    /// The steps, in the order of the packed weights.
    pub runs: Vec<Run>,
    /// How far past a window's corner the steps read.
    pub window_bytes: usize,
}

/// Steps whose inputs are contiguous.
#[derive(Clone, Copy)]
pub(super) struct Run {
    /// The distance from the window's corner, in bytes.
    pub offset: usize,
    /// How many steps come before it.
    pub first_step: usize,
    pub steps: usize,
    /// Whether the narrow sums could overflow unless they are widened first.
    pub starts_burst: bool,
    /// Whether the wide sums could unless they are stored first.
    pub starts_pass: bool,
}

/// How many steps the narrow sums can take, provided that runs are cut at multiples of `grain`.
#[derive(Clone, Copy)]
pub(super) struct Burst {
    pub steps: usize,
    pub grain: usize,
}

impl Burst {
    /// The burst that is safe for any input.
    pub(super) fn of(filters: &Filters) -> Self {
        Self { steps: filters.burst, grain: if filters.burst < UNROLL { 1 } else { UNROLL } }
    }
}

impl Schedule {
    pub(super) fn place_taps(&mut self, [height, width]: [Axis; 2]) {
        self.taps.clear();
        for row in 0..height.kernel {
            let start = row * height.dilation * width.span(width.output);
            self.taps.extend((0..width.kernel).map(|column| start + column * width.dilation));
        }
    }

    /// Cuts the kernel's rows into runs, wherever a burst or a pass must end.
    pub(super) fn cut_runs(&mut self, filters: &Filters, burst: Burst) {
        let (row_steps, step_bytes) = (filters.run_steps(), filters.step_bytes());
        let (mut first_step, mut burst_room, mut pass_room) = (0, burst.steps, filters.pass);
        self.runs.clear();
        for tap in self.taps.iter().step_by(filters.shape.taps_in_run()) {
            let (mut offset, mut left) = (tap * filters.staged_pixel_bytes(), row_steps);
            loop {
                let starts_pass = pass_room < left.min(burst.grain);
                let starts_burst = !starts_pass && burst_room < left.min(burst.grain);
                if starts_pass {
                    pass_room = filters.pass;
                }
                if starts_pass || starts_burst {
                    burst_room = burst.steps;
                }
                let room = burst_room.min(pass_room);
                let steps = if left <= room { left } else { room - room % burst.grain };
                self.runs.push(Run { offset, first_step, steps, starts_burst, starts_pass });
                (burst_room, pass_room) = (burst_room - steps, pass_room - steps);
                (first_step, offset, left) =
                    (first_step + steps, offset + steps * step_bytes, left - steps);
                if left == 0 {
                    break;
                }
            }
            self.window_bytes = offset;
        }
    }
}

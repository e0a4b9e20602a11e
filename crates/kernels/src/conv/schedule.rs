//! Where a window's weights meet the band, and when partial sums must be widened or stored.

use super::filters::Filters;
use crate::Axis;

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
    pub steps: usize,
    /// Whether the narrow sums could overflow in the next run.
    pub ends_burst: bool,
    /// Whether the wide sums could.
    pub ends_pass: bool,
}

impl Schedule {
    pub(super) fn plan(&mut self, [height, width]: [Axis; 2], filters: &Filters) {
        self.taps.clear();
        for row in 0..height.kernel {
            let start = row * height.dilation * width.span(width.output);
            self.taps.extend((0..width.kernel).map(|column| start + column * width.dilation));
        }

        // A row that is too long is cut evenly, because loops of one length are predicted best.
        let (row_steps, limit) = (filters.run_steps(), filters.burst.min(filters.pass));
        let even = row_steps.div_ceil(row_steps.div_ceil(limit).max(1)).max(1);
        let longest = even.next_multiple_of(2).min(limit);
        let (mut in_burst, mut in_pass) = (0, 0);
        self.runs.clear();
        for tap in self.taps.iter().step_by(filters.shape.taps_in_run()) {
            for done in (0..row_steps.max(1)).step_by(longest) {
                let steps = longest.min(row_steps - done);
                if let Some(previous) = self.runs.last_mut() {
                    previous.ends_pass = in_pass + steps > filters.pass;
                    previous.ends_burst = previous.ends_pass || in_burst + steps > filters.burst;
                    in_pass = if previous.ends_pass { 0 } else { in_pass };
                    in_burst = if previous.ends_burst { 0 } else { in_burst };
                }
                (in_burst, in_pass) = (in_burst + steps, in_pass + steps);
                let offset = tap * filters.staged_pixel_bytes() + done * filters.step_bytes();
                self.runs.push(Run { offset, steps, ends_burst: true, ends_pass: true });
                self.window_bytes = offset + steps * filters.step_bytes();
            }
        }
    }
}

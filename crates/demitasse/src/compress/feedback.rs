//! Error feedback: rounding a filter's weights in turn, so that each makes up for the errors before it.
//!
//! The aim is that of GPTQ (Frantar et al., 2022). With errors `e`, and `H = XᵀX` of the layer's inputs,
//! the outputs' squared error is `eᵀHe`. With `H = LLᵀ`, that is the sum over `k` of
//! `(Σ L[j][k] e[j])²` for `j ≥ k`. Going from the last weight to the first, each makes its own term least.

use demitasse_kernels::Isa;

use crate::context::Context;
use crate::error::Result;
use crate::ops::evaluate_one;
use crate::ops::layers::MatMul;
use crate::ops::shape::Transpose;
use crate::tensor::{DType, Tensor, TensorView};

/// The filters that are rounded together.
pub(super) const LANES: usize = 32;

/// Errors spread only within runs of at most so many columns, since the work grows with their cube.
const MAX_RUN: usize = 2048;

/// Rows wait until there are so many, since each addition passes over all the sums.
const ROWS_AT_ONCE: usize = 256;

/// `XᵀX` for each run of a layer's input columns, over all the rows that it has been given.
pub(super) struct Gram {
    columns: usize,
    rows: usize,
    sums: Vec<Tensor>,
    waiting: Vec<f32>,
}

impl Gram {
    /// Counts its memory against that of `cx`.
    pub(super) fn new(cx: &mut Context, columns: usize) -> Result<Self> {
        let run = columns.div_ceil(columns.div_ceil(MAX_RUN));
        cx.memory.take(
            2 * ROWS_AT_ONCE * columns * size_of::<f32>(),
            "the statistics of a layer's input",
        )?;
        let sums = (0..columns)
            .step_by(run)
            .map(|first| cx.zeros(DType::F32, &[run.min(columns - first); 2]));
        Ok(Self { columns, rows: 0, sums: sums.collect::<Result<_>>()?, waiting: Vec::new() })
    }

    pub(super) fn add(&mut self, cx: Context, rows: &[f32]) -> Result<()> {
        for rows in rows.chunks(ROWS_AT_ONCE * self.columns) {
            self.waiting.extend_from_slice(rows);
            if self.waiting.len() >= ROWS_AT_ONCE * self.columns {
                self.flush(cx)?;
            }
        }
        Ok(())
    }

    /// Adds the rows that are waiting.
    pub(super) fn flush(&mut self, cx: Context) -> Result<()> {
        let (waiting, mut first) = (std::mem::take(&mut self.waiting), 0);
        let rows = waiting.len() / self.columns;
        for sums in &mut self.sums {
            let run = sums.shape()[0];
            let part = Vec::from_iter(
                waiting.chunks(self.columns).flat_map(|row| &row[first..][..run]).copied(),
            );
            let shape = [rows, run];
            let part = TensorView::new(&shape, &part)?;
            let product = evaluate_one(
                cx,
                &MatMul,
                &[evaluate_one(cx, &Transpose::Reverse, &[part])?.view(), part],
            )?;
            let mut sums = sums.view_mut();
            sums.values::<f32>()
                .iter_mut()
                .zip(product.view().values::<f32>())
                .for_each(|(sum, term)| *sum += term);
            first += run;
        }
        self.rows += rows;
        Ok(())
    }

    /// The most memory that [`Feedback::new`] takes.
    pub(super) fn bytes_to_factor(&self) -> usize {
        self.sums.iter().map(|sums| 3 * sums.as_bytes().len()).sum()
    }
}

/// How errors spread over a layer's columns.
pub(super) struct Feedback {
    /// How much each column's error matters on its own, up to 1.
    importance: Vec<f32>,
    runs: Vec<ColumnRun>,
}

/// Neighbouring columns, among which errors spread.
struct ColumnRun {
    /// The columns, from the most important.
    order: Vec<usize>,
    /// For each of those in turn, how much it takes of the error of each earlier one.
    shares: Vec<f32>,
}

impl Feedback {
    /// `None` if the inputs were all zeros, or their squares overflow. `gram` must have been flushed.
    pub(super) fn new(isa: Isa, gram: &Gram) -> Option<Self> {
        let diagonal_of = |sums: &Tensor| {
            sums.view()
                .values::<f32>()
                .iter()
                .step_by(sums.shape()[0] + 1)
                .copied()
                .collect::<Vec<_>>()
        };
        let diagonal = Vec::from_iter(gram.sums.iter().flat_map(diagonal_of));
        let mut live = Vec::from_iter(diagonal.iter().copied().filter(|&square| square != 0.0));
        live.sort_unstable_by(f32::total_cmp);
        // Damping keeps weights from straying where the samples, being few, happen to allow it.
        let trust = gram.sums[0].shape()[0] as f32 / (4 * gram.rows) as f32;
        let damping = live.get(live.len() / 2)? * trust.max(0.1);
        let largest = Some(live.last()? + damping).filter(|largest| largest.is_normal())?;
        let mut runs = Vec::<ColumnRun>::new();
        for sums in &gram.sums {
            runs.push(ColumnRun::new(
                isa,
                sums,
                runs.iter().map(|run| run.order.len()).sum(),
                damping,
            )?);
        }
        Some(Self {
            importance: diagonal.iter().map(|square| (square + damping) / largest).collect(),
            runs,
        })
    }

    pub(super) fn importance(&self) -> &[f32] {
        &self.importance
    }

    /// Takes up to [`LANES`] rows. `round(row, column, value)` codes a value, and gives what it became.
    pub(super) fn round(
        &self,
        isa: Isa,
        rows: &[f32],
        mut round: impl FnMut(usize, usize, f32) -> f32,
    ) {
        for ColumnRun { order, shares } in &self.runs {
            let (mut errors, mut shares) =
                (Vec::<[f32; LANES]>::with_capacity(order.len()), &shares[..]);
            for &column in order {
                let own = shares
                    .split_off(..errors.len())
                    .expect("there is a share for each earlier column");
                let mut lanes = isa.vectorize(
                    #[inline(always)]
                    || {
                        let mut sums = [0.0; LANES];
                        for (share, errors) in own.iter().zip(&errors) {
                            sums.iter_mut()
                                .zip(errors)
                                .for_each(|(sum, error)| *sum += share * error);
                        }
                        sums
                    },
                );
                for (row, (lane, values)) in
                    lanes.iter_mut().zip(rows.chunks(self.importance.len())).enumerate()
                {
                    *lane = values[column] - round(row, column, values[column] + *lane);
                }
                errors.push(lanes);
            }
        }
    }
}

impl ColumnRun {
    /// For the columns from `first` on. `None` if rounding errors have left the sums indefinite.
    fn new(isa: Isa, sums: &Tensor, first: usize, damping: f32) -> Option<Self> {
        let (len, sums) = (sums.shape()[0], sums.view().values::<f32>());
        let mut order = Vec::from_iter(0..len);
        order.sort_by(|&a, &b| sums[a * (len + 1)].total_cmp(&sums[b * (len + 1)]));
        // Cholesky's factor, row by row, without its zeros.
        let start = |row: usize| row * (row + 1) / 2;
        let mut factor = vec![0.0; start(len)];
        isa.vectorize_narrow(
            #[inline(always)]
            || {
                for row in 0..len {
                    let (above, own) = factor.split_at_mut(start(row));
                    let sum = |column: usize| f64::from(sums[order[row] * len + order[column]]);
                    for column in 0..row {
                        let other = &above[start(column)..][..=column];
                        own[column] =
                            (sum(column) - dot(&own[..column], &other[..column])) / other[column];
                    }
                    own[row] =
                        (sum(row) + f64::from(damping) - dot(&own[..row], &own[..row])).sqrt();
                }
            },
        );
        let factor = &factor;
        let column = |k: usize| {
            (k + 1..len).rev().map(move |j| (factor[start(j) + k] / factor[start(k) + k]) as f32)
        };
        let shares = Vec::from_iter((0..len).rev().flat_map(column));
        let order = order.into_iter().rev().map(|column| first + column).collect();
        shares.iter().all(|share| share.is_finite()).then_some(Self { order, shares })
    }
}

/// In an order that no instruction set changes.
#[inline(always)]
fn dot(a: &[f64], b: &[f64]) -> f64 {
    let ((a, a_rest), (b, b_rest), mut sums) =
        (a.as_chunks::<16>(), b.as_chunks::<16>(), [0.0; 16]);
    for (a, b) in a.iter().zip(b) {
        sums.iter_mut().zip(a.iter().zip(b)).for_each(|(sum, (a, b))| *sum += a * b);
    }
    sums.into_iter().chain(a_rest.iter().zip(b_rest).map(|(a, b)| a * b)).sum()
}

//! The loop over time for a plain cell with few units, where calling a layer would take longer than its product.
//!
//! Each gate is padded to a fixed width, so it is a few whole vectors. The padding holds any numbers,
//! which reach no result. A step calls one kernel for all of its sigmoids, and one for each tanh.

use std::array::from_fn;

use demitasse_kernels::{Isa, Poll, sigmoid, tanh};

use super::cell::PlainCell;
use super::sequences::{Sequences, Share};
use crate::error::Result;
use crate::limits::Memory;

/// How many sequences take a step together. One alone spends most of its time waiting for its own results.
const GROUP: usize = 4;

/// Room for three gates of a group.
const SLOTS: usize = 3 * GROUP;

/// A gate's width is a multiple of this.
const LANES: usize = 16;

#[derive(Debug)]
pub(super) struct Narrow {
    cell: PlainCell,
    /// `[gates, units of the state, width]`.
    weights: Vec<f32>,
}

/// Slots of one gate or state of one sequence. They start on a cache line, so that no vector straddles two.
#[repr(align(64))]
struct Slots<const W: usize>([[f32; W]; SLOTS]);

impl Narrow {
    /// With more, a layer's kernel makes up for the cost of calling it.
    pub(super) const MAX_UNITS: usize = 4 * LANES;

    pub(super) fn new(
        memory: &mut Memory,
        cell: PlainCell,
        [rows, units]: [usize; 2],
        row: &dyn Fn(usize, &mut [f32]),
    ) -> Result<Self> {
        let width = units.next_multiple_of(LANES);
        memory.take(rows * width * size_of::<f32>(), "packing the weights")?;
        let (mut weights, mut values) = (vec![0.0; rows * width], vec![0.0; units]);
        for at in 0..rows {
            row(at, &mut values);
            let column =
                weights[at / units * units * width + at % units..].iter_mut().step_by(width);
            column.zip(&values).for_each(|(weight, &value)| *weight = value);
        }
        Ok(Self { cell, weights })
    }

    pub(super) fn run(&self, isa: Isa, poll: &Poll, sequences: &Sequences, mut share: Share) {
        for first in share.rows.clone().step_by(GROUP) {
            let group = match sequences.units.div_ceil(LANES) {
                1 => Self::run_group::<LANES>,
                2 => Self::run_group::<{ 2 * LANES }>,
                3 => Self::run_group::<{ 3 * LANES }>,
                _ => Self::run_group::<{ 4 * LANES }>,
            };
            group(self, isa, poll, sequences, &mut share, first);
        }
    }

    fn run_group<const W: usize>(
        &self,
        isa: Isa,
        poll: &Poll,
        sequences: &Sequences,
        share: &mut Share,
        first: usize,
    ) {
        isa.vectorize_narrow(
            #[inline(always)]
            || self.step_through::<W>(isa, poll, sequences, share, first),
        );
    }

    /// Takes the group that starts with sequence `first` through all of its steps.
    #[inline(always)]
    fn step_through<const W: usize>(
        &self,
        isa: Isa,
        poll: &Poll,
        sequences: &Sequences,
        share: &mut Share,
        first: usize,
    ) {
        let (units, count) = (sequences.units, GROUP.min(share.rows.end - first));
        let weights = self.weights.as_chunks::<W>().0;
        let slots = || Slots([[0.0; W]; SLOTS]);
        let (mut states, mut sums, mut gates, mut news) = (slots(), slots(), slots(), slots());
        let (sums, gates, news) = (&mut sums.0, &mut gates.0, &mut news.0);
        for (state, given) in states.0.chunks_mut(GROUP).zip(&sequences.first_states) {
            let given = given.chunks(units).skip(first).take(count);
            state.iter_mut().zip(given).for_each(|(state, given)| *state = padded(given));
        }
        let (hidden, cells) = states.0.split_at_mut(GROUP);
        let biases: [[f32; W]; 4] =
            from_fn(|gate| padded(sequences.bias.get(gate * units..).unwrap_or_default()));

        for position in 0..sequences.longest(first..first + count) {
            if poll.stops(W * W * count / 2) {
                return;
            }
            let (projected, of_gate) = (
                #[inline(always)]
                |gate: usize, row: usize| {
                    padded::<W>(&sequences.projected(first + row, position)[gate * units..])
                },
                #[inline(always)]
                |gate: usize, state: &[f32; W]| {
                    multiply(&weights[gate * units..][..units], state, biases[gate])
                },
            );
            let sigmoid_gates = match self.cell {
                PlainCell::Rnn => 0,
                PlainCell::Gru { .. } => 2,
                PlainCell::Lstm => 3,
            };
            for gate in 0..sigmoid_gates {
                for row in rows(count) {
                    sums[gate * count + row] =
                        add(of_gate(gate, &hidden[row]), projected(gate, row));
                }
            }
            activate(sigmoid, isa, sums, gates, sigmoid_gates * count);

            // The candidate is each cell's last gate.
            let last = sigmoid_gates;
            for row in rows(count) {
                let sum = match self.cell {
                    PlainCell::Gru { resets_product: true } => {
                        times(of_gate(last, &hidden[row]), gates[count + row])
                    }
                    PlainCell::Gru { .. } => of_gate(last, &times(hidden[row], gates[count + row])),
                    _ => of_gate(last, &hidden[row]),
                };
                sums[row] = add(sum, projected(last, row));
            }
            activate(tanh, isa, sums, news, count);

            match self.cell {
                PlainCell::Rnn => rows(count).for_each(|row| hidden[row] = news[row]),
                PlainCell::Gru { .. } => {
                    for row in rows(count) {
                        let replaced = each([1.0; W], gates[row], |one, kept| one - kept);
                        hidden[row] =
                            add(times(replaced, news[row]), times(gates[row], hidden[row]));
                    }
                }
                PlainCell::Lstm => {
                    for row in rows(count) {
                        let (input, forget) = (gates[row], gates[2 * count + row]);
                        cells[row] = add(times(cells[row], forget), times(news[row], input));
                    }
                    activate(tanh, isa, cells, news, count);
                    for row in rows(count) {
                        hidden[row] = times(news[row], gates[count + row]);
                    }
                }
            }
            for row in rows(count) {
                let states = [&hidden[row], &cells[row]];
                sequences.keep(share, (first + row, position), |state| states[state]);
            }
        }
    }
}

/// `0..count`, for a loop that the compiler must not spread over a vector's lanes, which would take gathers.
#[inline(always)]
fn rows(count: usize) -> impl Iterator<Item = usize> {
    (0..count).inspect(|_| std::hint::black_box(()))
}

/// Applies a kernel to at least the first `count` slots. It is quicker on whole blocks than on a part of one.
#[inline(always)]
fn activate<const W: usize>(
    kernel: impl Fn(Isa, &[f32], &mut [f32]),
    isa: Isa,
    sums: &[[f32; W]],
    out: &mut [[f32; W]],
    count: usize,
) {
    const BLOCK: usize = 32;

    let len = (count * W).next_multiple_of(BLOCK);
    kernel(isa, &sums.as_flattened()[..len], &mut out.as_flattened_mut()[..len]);
}

/// The first values, or all of them and zeros.
#[inline(always)]
fn padded<const W: usize>(values: &[f32]) -> [f32; W] {
    if let Some(first) = values.first_chunk() {
        return *first;
    }
    let mut all = [0.0; W];
    all[..values.len()].copy_from_slice(values);
    all
}

#[inline(always)]
fn multiply<const W: usize>(
    weights: &[[f32; W]],
    state: &[f32; W],
    mut sums: [f32; W],
) -> [f32; W] {
    for (&weights, &value) in weights.iter().zip(state) {
        sums = each(sums, weights, |sum, weight| sum + weight * value);
    }
    sums
}

#[inline(always)]
fn add<const W: usize>(a: [f32; W], b: [f32; W]) -> [f32; W] {
    each(a, b, |a, b| a + b)
}

#[inline(always)]
fn times<const W: usize>(a: [f32; W], b: [f32; W]) -> [f32; W] {
    each(a, b, |a, b| a * b)
}

#[inline(always)]
fn each<const W: usize>(
    mut a: [f32; W],
    b: [f32; W],
    combine: impl Fn(f32, f32) -> f32,
) -> [f32; W] {
    for lane in 0..W {
        a[lane] = combine(a[lane], b[lane]);
    }
    a
}

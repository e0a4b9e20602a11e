//! Running a cell along a batch of sequences.
//!
//! The sequences are independent, so each thread takes some of them through all of their steps.

use demitasse_kernels::{FilterShape, Filters, Poll};

use super::cell::{Cell, SPARES, TimeStep};
use crate::context::Context;
use crate::error::{Result, bail, ensure};
use crate::ops::layers::{Matrices, Packed};
use crate::ops::{Kind, List, Operand, Operator};
use crate::tensor::{DType, Shape, TensorType, TensorView, TensorViewMut};

/// One direction of a recurrent layer.
///
/// | Input | Shape |
/// |---|---|
/// | The products with the layer's input | `[batch, steps, gates * units]` |
/// | The weights of the hidden state | `[gates * units, units]` |
/// | Their bias, or none | `[gates * units]` |
/// | The sequences' lengths as int32, or none | `[batch]` |
/// | Each first state, or none for zeros | `[batch, units]` |
/// | The cell's parameters | |
///
/// "None" is an [absent](Operand::is_absent) input. The outputs are every hidden state,
/// `[batch, steps, units]`, and each last state. Both are zeros where a sequence has no step to give
/// them.
#[derive(Debug)]
pub(crate) struct Recurrent {
    pub cell: Box<dyn Cell>,
    /// Whether each sequence is read from its own last step to its first.
    pub is_reversed: bool,
}

/// How many inputs come before the states.
const FIXED_INPUTS: usize = 4;

fn check_optional(name: &str, input: Operand, dtype: DType, shape: &[usize]) -> Result<()> {
    if !input.is_absent() {
        input.require_dtype(name, &[dtype])?;
        let given = input.shape;
        ensure!(given == shape, Value, "{name} has shape {given:?}, but must have {shape:?}");
    }
    Ok(())
}

impl Operator for Recurrent {
    fn infer(&self, inputs: &[Operand]) -> Result<List<TensorType>> {
        let (&[projected, weights, bias, lengths], rest) =
            inputs.split_first_chunk::<FIXED_INPUTS>().expect("an importer lists the inputs");
        let (states, parameters) = rest.split_at(self.cell.states());
        weights.require_dtype("the tensor of recurrent weights", &[DType::F32])?;
        let ([batch, steps, sums], gates) = (projected.dims("the input")?, self.cell.gates());
        let [rows, units] = weights.dims("the tensor of recurrent weights")?;
        ensure!(
            rows == sums && units.checked_mul(gates) == Some(rows),
            Value,
            "the input's weights have {sums} rows and the recurrent ones {rows}, but both must have {gates} for each of {units} units"
        );
        check_optional("a direction's recurrent bias", bias, DType::F32, &[rows])?;
        check_optional("the list of lengths", lengths, DType::I32, &[batch])?;
        for (&state, name) in states.iter().zip(["the first hidden state", "the first cell state"])
        {
            check_optional(name, state, DType::F32, &[batch, units])?;
        }
        self.cell.check_types(parameters, units)?;
        let last_states = states.iter().map(|_| projected.with_shape(&[batch, units]));
        Ok([projected.with_shape(&[batch, steps, units])].into_iter().chain(last_states).collect())
    }

    fn run(
        &self,
        mut cx: Context,
        inputs: &[TensorView],
        outputs: &mut [TensorViewMut],
    ) -> Result<()> {
        let &[batch, steps, units] = outputs[0].shape() else { unreachable!("infer said so") };
        let given = |at: usize| Some(inputs[at]).filter(|&input| !Operand::from(input).is_absent());
        let floats = |at: usize| given(at).map_or(&[][..], |input| input.values::<f32>());
        let (gates, states) = (self.cell.gates(), self.cell.states());
        let (lengths, parameters) = (given(3), &inputs[FIXED_INPUTS + states..]);
        let lengths = lengths.map(|lengths| checked_lengths(lengths, steps)).transpose()?;
        self.cell.check_values(parameters)?;
        outputs.iter_mut().for_each(|output| output.as_bytes_mut().fill(0));
        if [batch, steps, units].contains(&0) {
            return Ok(());
        }

        let job = SequenceRun {
            op: self,
            steps,
            units,
            projected: floats(0),
            weights: &pack(&mut cx, floats(1), units)?,
            bias: floats(2),
            lengths,
            first_states: (FIXED_INPUTS..FIXED_INPUTS + states).map(floats).collect(),
            parameters,
        };
        let scratch_len = (gates + states + SPARES) * units;
        let mut scratch = cx.zeros(DType::F32, &[batch, scratch_len])?;
        let mut scratch = scratch.view_mut();
        let cx = cx.sized_for(inputs[0].len().saturating_mul(units + 64) / 32);
        let count = batch.div_ceil(cx.threads);
        let mut parts: List<_> = (outputs.iter_mut())
            .map(|output| output.values::<f32>())
            .map(|values| values.chunks_mut(values.len() / batch * count))
            .collect();
        let shares = scratch.values::<f32>().chunks_mut(count * scratch_len).enumerate().map(
            move |(index, scratch)| Share {
                first: index * count,
                scratch,
                outputs: parts.iter_mut().filter_map(Iterator::next).collect(),
            },
        );
        cx.for_each(shares, |share| cx.polling(|poll| job.run(cx.serial(), poll, share)));
        Ok(())
    }

    fn name(&self) -> &'static str {
        self.cell.name()
    }

    fn kind(&self) -> Kind<'_> {
        Kind::Recurrent
    }
}

fn checked_lengths(lengths: TensorView<'_>, steps: usize) -> Result<&[i32]> {
    let lengths = lengths.values::<i32>();
    let is_wrong = |&length: &i32| usize::try_from(length).map_or(true, |length| length > steps);
    match lengths.iter().position(is_wrong) {
        Some(at) => {
            bail!(
                Value,
                "sequence {at} has length {}, but that must be from 0 to {steps}",
                lengths[at]
            )
        }
        None => Ok(lengths),
    }
}

/// Packs the square matrix of each gate, once for all the steps.
fn pack(cx: &mut Context, weights: &[f32], units: usize) -> Result<Vec<Packed>> {
    let (shape, transposed) = ([units; 2], Shape::from_slice(&[1, 0]));
    let bytes = Filters::packed_bytes(cx.isa, FilterShape::dense(units, units));
    let pack_gate = |values| {
        cx.memory.take(bytes, "packing the recurrent weights")?;
        let matrix = Matrices::new(TensorView::new(&shape, values)?, Some(&transposed));
        Ok(Packed::new(cx.isa, &matrix, values))
    };
    weights.chunks(units * units).map(pack_gate).collect()
}

/// The checked inputs of a run that is not empty.
struct SequenceRun<'a> {
    op: &'a Recurrent,
    steps: usize,
    units: usize,
    projected: &'a [f32],
    weights: &'a [Packed],
    bias: &'a [f32],
    lengths: Option<&'a [i32]>,
    /// Empty for zeros.
    first_states: List<&'a [f32]>,
    parameters: &'a [TensorView<'a>],
}

/// A thread's sequences, from `first` on.
struct Share<'a> {
    first: usize,
    /// Zeros.
    scratch: &'a mut [f32],
    outputs: List<&'a mut [f32]>,
}

impl SequenceRun<'_> {
    fn run(&self, cx: Context, poll: &Poll, Share { first, scratch, mut outputs }: Share) {
        let Self { op, steps, units, weights, bias, parameters, .. } = *self;
        let (every_hidden, last_states) = outputs.split_first_mut().expect("there are outputs");
        let (len, gates) = (last_states[0].len(), weights.len());
        let (projected, scratch) = scratch.split_at_mut(gates * len);
        let (states, spares) = scratch.split_at_mut(last_states.len() * len);
        for (state, given) in states.chunks_mut(len).zip(&self.first_states) {
            if !given.is_empty() {
                state.copy_from_slice(&given[first * units..][..len]);
            }
        }
        let length = |row: usize| self.lengths.map_or(steps, |all| all[first + row] as usize);
        let rows = 0..len / units;
        for position in 0..rows.clone().map(length).max().unwrap_or(0) {
            if poll.stops(64 * gates * len) {
                return;
            }
            // A sequence that has ended is stepped with the others, but nothing of it is kept.
            let live = rows.clone().filter(|&row| position < length(row));
            let live = live.map(|row| {
                (row, if op.is_reversed { length(row) - 1 - position } else { position })
            });
            for (row, time) in live.clone() {
                let sums = &self.projected[((first + row) * steps + time) * gates * units..];
                for (gate, sums) in projected.chunks_mut(len).zip(sums.chunks(units)) {
                    gate[row * units..][..units].copy_from_slice(sums);
                }
            }
            let mut spares = spares.chunks_mut(len);
            let spares = std::array::from_fn(|_| spares.next().expect("there are so many"));
            let step = TimeStep { cx, poll, units, projected, weights, bias, parameters };
            op.cell.advance(&step, states, spares);
            for (row, time) in live {
                let own = row * units..(row + 1) * units;
                every_hidden[(row * steps + time) * units..][..units]
                    .copy_from_slice(&states[own.clone()]);
                if position + 1 == length(row) {
                    for (last, state) in last_states.iter_mut().zip(states.chunks(len)) {
                        last[own.clone()].copy_from_slice(&state[own.clone()]);
                    }
                }
            }
        }
    }
}

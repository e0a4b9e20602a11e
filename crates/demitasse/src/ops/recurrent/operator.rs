//! The operator that runs a cell along a batch of sequences, and the packing of its weights.
//!
//! The sequences are independent, so each thread takes some of them through all of their steps. With too
//! few for that, the threads share each step's product.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use demitasse_kernels::{FilterShape, Isa};

use super::cell::{Cell, SPARES};
use super::narrow::Narrow;
use super::product::Product;
use super::sequences::{Sequences, Share};
use crate::context::{Context, lock};
use crate::error::{Result, bail, ensure};
use crate::limits::Memory;
use crate::ops::layers::{Geometry, Layer, Report, Weights};
use crate::ops::{Kind, List, Operand, Operator, SampleRule};
use crate::tensor::{DType, TensorType, TensorView, TensorViewMut};

/// One direction of a recurrent layer.
///
/// | Input | Shape |
/// |---|---|
/// | The products with the layer's input | `[batch, steps, gates * units]` |
/// | The weights of the hidden state, or none once they are packed | `[gates * units, units]` |
/// | Their bias, or none | `[gates * units]` |
/// | The sequences' lengths as int32, or none | `[batch]` |
/// | Each first state, or none for zeros | `[batch, units]` |
/// | The cell's parameters | |
///
/// "None" is an [absent](Operand::is_absent) input. The outputs are every hidden state,
/// `[batch, steps, units]`, and each last state. Both are zeros where a sequence has no step to give
/// them.
#[derive(Clone, Debug)]
pub(crate) struct Recurrent {
    cell: Arc<dyn Cell>,
    /// Whether each sequence is read from its own last step to its first.
    is_reversed: bool,
    /// How many units of the state may share a scale at 8 bits, if the file lets a layer round them.
    pub span: Option<usize>,
    /// Without it, each run packs the weights.
    packed: Option<Arc<Packed>>,
}

#[derive(Debug)]
struct Packed {
    units: usize,
    form: Form,
}

#[derive(Debug)]
enum Form {
    Narrow(Narrow),
    /// The product of the early gates, and then that of any late gate.
    Products(Vec<Product>),
}

/// Writes one row of the weights.
type WriteRow<'a> = &'a dyn Fn(usize, &mut [f32]);

/// Makes the dense layer of a range of the weights' rows.
type MakeLayer<'a> = &'a mut dyn FnMut(&mut Memory, Range<usize>) -> Result<Layer>;

/// How many inputs come before the states.
const FIXED_INPUTS: usize = 4;

impl Recurrent {
    pub(crate) fn new(cell: impl Cell, is_reversed: bool, span: Option<usize>) -> Self {
        Self { cell: Arc::new(cell), is_reversed, span, packed: None }
    }

    /// This operator with its weights packed, if their `shape` is right and not empty. `inputs` are
    /// those that are known.
    pub(crate) fn with_weights(
        &self,
        (isa, memory): (Isa, &mut Memory),
        (shape, row): (&[usize], WriteRow),
        inputs: &[Option<TensorView>],
        make_layer: MakeLayer,
    ) -> Result<Option<Self>> {
        let &[rows @ (1..), units] = shape else { return Ok(None) };
        if units.checked_mul(self.cell.gates()) != Some(rows) {
            return Ok(None);
        }
        let parameters = &inputs[FIXED_INPUTS + self.cell.states()..];
        let form = match self.cell.as_plain() {
            Some(cell) if parameters.is_empty() && units <= Narrow::MAX_UNITS => {
                Form::Narrow(Narrow::new(memory, cell, [rows, units], row)?)
            }
            _ => {
                let early = self.cell.early_gates() * units;
                let ranges = [0..early, early..rows].into_iter().filter(|rows| !rows.is_empty());
                let product = |rows| {
                    let layer = make_layer(memory, rows)?;
                    Product::new(memory, &layer, units, self.cell.hidden_grid(isa, parameters))
                };
                Form::Products(ranges.map(product).collect::<Result<_>>()?)
            }
        };
        Ok(Some(Self { packed: Some(Arc::new(Packed { units, form })), ..self.clone() }))
    }

    /// The packed weights, or else those among the `inputs`, packed for this run.
    fn packed(&self, cx: &mut Context, inputs: &[TensorView]) -> Result<Arc<Packed>> {
        if let Some(packed) = &self.packed {
            return Ok(Arc::clone(packed));
        }
        let (isa, shape, values) = (cx.isa, inputs[1].shape(), inputs[1].values::<f32>());
        let row =
            |at: usize, out: &mut [f32]| out.copy_from_slice(&values[at * shape[1]..][..shape[1]]);
        let make_layer = &mut |memory: &mut Memory, rows: Range<usize>| {
            let dense = FilterShape::dense(rows.len(), shape[1]);
            let weights =
                Weights::floats(isa, memory, dense, 0.0, &|at, out| row(rows.start + at, out))?;
            Ok(Layer::new(Geometry::Dense, weights))
        };
        let unknown = vec![None; inputs.len()];
        let op = self.with_weights((isa, &mut cx.memory), (shape, &row), &unknown, make_layer)?;
        Ok(op.and_then(|op| op.packed).expect("the weights have been checked"))
    }
}

impl Operator for Recurrent {
    fn infer(&self, inputs: &[Operand]) -> Result<List<TensorType>> {
        let (&[projected, weights, bias, lengths], rest) =
            inputs.split_first_chunk::<FIXED_INPUTS>().expect("an importer lists the inputs");
        let (states, parameters) = rest.split_at(self.cell.states());
        let ([batch, steps, sums], gates) = (projected.dims("the input")?, self.cell.gates());
        let [rows, units] = match &self.packed {
            Some(packed) => [gates * packed.units, packed.units],
            None => {
                weights.require_dtype("the tensor of recurrent weights", &[DType::F32])?;
                weights.dims("the tensor of recurrent weights")?
            }
        };
        ensure!(
            rows == sums && units.checked_mul(gates) == Some(rows),
            Value,
            "the input's weights have {sums} rows and the recurrent ones {rows}, but both must have {gates} for each of {units} units"
        );
        bias.require_if_given("a direction's recurrent bias", DType::F32, &[rows])?;
        lengths.require_if_given("the list of lengths", DType::I32, &[batch])?;
        for (&state, name) in states.iter().zip(["the first hidden state", "the first cell state"])
        {
            state.require_if_given(name, DType::F32, &[batch, units])?;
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

        let packed = self.packed(&mut cx, inputs)?;
        let zeros =
            given(2).is_none().then(|| cx.zeros(DType::F32, &[gates * units])).transpose()?;
        let sequences = Sequences {
            steps,
            units,
            sums: gates * units,
            is_reversed: self.is_reversed,
            projected: floats(0),
            bias: zeros.as_ref().map_or(floats(2), |zeros| zeros.view().values()),
            lengths,
            first_states: (FIXED_INPUTS..FIXED_INPUTS + states).map(floats).collect(),
            parameters,
        };
        if let Form::Products(_) = packed.form {
            // The 1 is for the levels, and the 4 for each sequence's slice of the input.
            let scratch = ((gates + states + SPARES + 1) * units + 4) * size_of::<f32>();
            cx.memory.take(scratch.saturating_mul(batch), "the states of the sequences")?;
        }
        let across = cx.sized_for(inputs[0].len().saturating_mul(units + 64) / 32);
        let count = batch.div_ceil(across.threads);
        let within = if count == batch { cx } else { cx.serial() };
        let mut parts: List<_> = (outputs.iter_mut())
            .map(|output| output.values::<f32>())
            .map(|values| values.chunks_mut(values.len() / batch * count))
            .collect();
        let shares = (0..batch).step_by(count).map(move |first| Share {
            rows: first..batch.min(first + count),
            outputs: parts.iter_mut().filter_map(Iterator::next).collect(),
        });
        let outcome = Mutex::new(Ok(()));
        across.for_each(shares, |share| {
            within.polling(|poll| match &packed.form {
                Form::Narrow(narrow) => narrow.run(cx.isa, poll, &sequences, share),
                Form::Products(products) => {
                    if let Err(error) = sequences.run(within, poll, &*self.cell, products, share) {
                        *lock(&outcome) = Err(error);
                    }
                }
            });
        });
        std::mem::replace(&mut *lock(&outcome), Ok(()))
    }

    fn name(&self) -> &'static str {
        self.cell.name()
    }

    fn report(&self, memory: Memory, _: &[Option<&TensorType>]) -> Option<Report> {
        let Form::Products(products) = &self.packed.as_ref()?.form else { return None };
        products[0].report(memory)
    }

    fn kind(&self) -> Kind<'_> {
        Kind::Recurrent(self)
    }

    fn sample_rule(&self, inputs: &[Operand]) -> SampleRule {
        let lengths_and_states = FIXED_INPUTS - 1..FIXED_INPUTS + self.cell.states();
        let has_rows =
            |at| at == 0 || (lengths_and_states.contains(&at) && !inputs[at].is_absent());
        SampleRule::These((0..inputs.len()).map(has_rows).collect())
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

//! Matching a caller's inputs to a model's, and running samples one by one.
//!
//! Most exporters bake a batch size of 1 into the input shape and into constants all over the
//! graph. Such a model takes a longer first axis all the same: each sample gets the result that
//! it would get on its own. Where they cannot run [together](super::parts), they do so one by one.

use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

use half::bf16;

use super::RunOptions;
use super::plan::Plan;
use super::report::format_shape;
use crate::context::{Context, lock};
use crate::error::{Error, Result, bail, ensure};
use crate::graph::{Pairing, Terminal};
use crate::limits::Memory;
use crate::ops::List;
use crate::tensor::{Shape, Tensor, TensorType, TensorView};

/// A caller's inputs, checked and in the model's order.
#[derive(Clone)]
pub(super) struct Batch<'a> {
    inputs: List<TensorView<'a>>,
    /// What one run of the plan takes.
    pub types: List<TensorType>,
    /// How many times the plan runs.
    pub samples: usize,
}

impl<'a> Batch<'a> {
    pub(super) fn new(declared: &[Terminal], given: &[(&str, TensorView<'a>)]) -> Result<Self> {
        let names = || declared.iter().map(|input| &input.name).collect::<Vec<_>>();
        for (index, (name, _)) in given.iter().enumerate() {
            let is_known = declared.iter().any(|input| input.name == *name);
            ensure!(
                is_known,
                Value,
                "the model has no input {name:?}; its inputs are {:?}",
                names()
            );
            ensure!(
                given[..index].iter().all(|other| other.0 != *name),
                Value,
                "input {name:?} is given twice"
            );
        }
        let mut batch = Self { inputs: List::new(), types: List::new(), samples: 1 };
        for input in declared {
            let name = &input.name;
            let Some(&(_, view)) = given.iter().find(|given| given.0 == name) else {
                bail!(Value, "input {name:?} is missing; the model's inputs are {:?}", names());
            };
            let sample = sample_type(input, view)?;
            check_range(input, view)?;
            if sample.shape.as_slice() != view.shape() {
                let (samples, others) = (view.shape()[0], batch.samples);
                ensure!(
                    others == 1 || others == samples,
                    Value,
                    "input {name:?} has {samples} samples, but an earlier one has {others}"
                );
                batch.samples = samples;
            }
            batch.inputs.push(view);
            batch.types.push(sample);
        }
        if batch.samples != 1 {
            batch.pair(declared)?;
        }
        Ok(batch)
    }

    /// Cuts the inputs at these positions into rows, as if their batch size were fixed at 1. `None`
    /// unless they agree on a number of samples.
    pub(super) fn cut_along(&self, inputs: &[usize]) -> Option<Self> {
        let mut batch = self.clone();
        for &input in inputs {
            let rows = std::mem::replace(batch.types[input].shape.first_mut()?, 1);
            if rows != 1 && ![1, rows].contains(&std::mem::replace(&mut batch.samples, rows)) {
                return None;
            }
        }
        Some(batch)
    }

    /// Cuts the inputs whose open first axis is a batch too.
    fn pair(&mut self, declared: &[Terminal]) -> Result<()> {
        for (input, sample) in declared.iter().zip(&mut self.types) {
            if matches!(input.pairing, Some(Pairing::PerSample | Pairing::NamedBatch))
                && input.has_open_first_axis()
                && let Some(first) = sample.shape.first_mut()
            {
                let (name, own, samples) = (&input.name, std::mem::replace(first, 1), self.samples);
                ensure!(
                    own == 1 || own == samples,
                    Value,
                    "input {name:?} has {own} samples, but must have 1 or the batch's {samples}; \
                     if each sample is to see all of it, declare it shared"
                );
            }
        }
        Ok(())
    }

    pub(super) fn inputs(&self) -> &[TensorView<'a>] {
        &self.inputs
    }

    /// Whether the input at this position is cut into samples.
    pub(super) fn cuts(&self, input: usize) -> bool {
        self.inputs[input].shape() != self.types[input].shape.as_slice()
    }

    /// The inputs of one run. An input with a single sample serves every run.
    pub(super) fn sample(&self, index: usize) -> Result<List<TensorView<'_>>> {
        let views = self.inputs.iter().zip(&self.types).map(|(input, sample)| {
            if input.shape() == sample.shape.as_slice() {
                return Ok(*input);
            }
            let size = input.as_bytes().len() / self.samples;
            TensorView::from_bytes(
                sample.dtype,
                &sample.shape,
                &input.as_bytes()[index * size..][..size],
            )
        });
        views.collect()
    }

    /// Calls `run` on each sample, spread over the threads, and joins the outputs along the first axis.
    pub(super) fn run_each(
        &self,
        cx: Context,
        plan: &Plan,
        options: &RunOptions,
        run: impl Fn(Context, &[TensorView]) -> Result<Vec<Tensor>> + Sync,
    ) -> Result<Vec<Tensor>> {
        let mut cx = cx.with_memory(plan.graph.memory);
        if self.samples == 0 {
            // A sample of zeros shows the outputs' types.
            let zeros = self.types.iter().map(|input| cx.zeros(input.dtype, &input.shape));
            let zeros = zeros.collect::<Result<List<Tensor>>>()?;
            let outputs = run(cx, &zeros.iter().map(Tensor::view).collect::<List<_>>())?;
            return outputs.iter().map(|output| joined(&mut cx.memory, output, 0)).collect();
        }

        let cx = cx.with_scratch(plan.peak_bytes, "one sample")?;
        let (samples, memory) = (self.samples, cx.memory);
        let results =
            Mutex::new(Results { samples, memory, first: Vec::new(), joined: Vec::new() });
        let (done, failure) = (AtomicUsize::new(0), Mutex::new(None::<(usize, Error)>));
        let run_sample = |cx, index| {
            let outcome = self.sample(index).and_then(|inputs| run(cx, &inputs));
            let outcome = outcome.and_then(|outputs| lock(&results).store(index, outputs));
            let outcome = outcome.map_err(|error| error.within(format_args!("sample {index}")));
            let outcome = outcome.and_then(|()| {
                options.report(done.fetch_add(1, Ordering::Relaxed) + 1, self.samples)
            });
            let mut failure = lock(&failure);
            if let Err(error) = outcome
                && failure.as_ref().is_none_or(|&(earlier, _)| index < earlier)
            {
                *failure = Some((index, error));
            }
        };
        let until_failure =
            |range: std::ops::Range<usize>| range.take_while(|_| lock(&failure).is_none());
        // Samples that would leave threads idle use them within their layers instead.
        let spread = self.samples - self.samples % cx.threads;
        cx.for_each(until_failure(0..spread), |index| run_sample(cx.serial(), index));
        until_failure(spread..self.samples).for_each(|index| run_sample(cx, index));

        let failure = lock(&failure).take();
        failure
            .map_or_else(|| Ok(std::mem::take(&mut lock(&results).joined)), |(_, error)| Err(error))
    }
}

/// The type that one run takes of `given`.
fn sample_type(input: &Terminal, given: TensorView) -> Result<TensorType> {
    let name = &input.name;
    if let Some(dtype) = input.dtype {
        ensure!(
            given.dtype() == dtype,
            Type,
            "input {name:?} is {}, but the model takes {dtype}",
            given.dtype()
        );
    }
    let mut sample = given.tensor_type();
    let Some(declared) = &input.shape else {
        return Ok(sample);
    };
    if let Some(first) = sample.shape.first_mut().filter(|_| input.has_batch_of_one()) {
        *first = 1;
    }
    let fits = |(declared, &size): (&Option<usize>, &usize)| {
        declared.is_none_or(|declared| declared == size)
    };
    ensure!(
        declared.len() == sample.shape.len() && declared.iter().zip(&sample.shape).all(fits),
        Value,
        "input {name:?} has shape {:?}, but the model takes {}",
        given.shape(),
        format_shape(declared, &input.size_names)
    );
    Ok(sample)
}

/// Refuses a finite number that the input would round to infinity.
fn check_range(input: &Terminal, given: TensorView) -> Result<()> {
    if input.rounds_to_bfloat16 {
        let overflows = |value: &f32| value.is_finite() && bf16::from_f32(*value).is_infinite();
        let (name, values) = (&input.name, given.values::<f32>());
        if let Some(at) = values.iter().position(overflows) {
            let value = values[at];
            bail!(
                Value,
                "input {name:?}: element {at} is {value:e}, which does not fit in bfloat16"
            );
        }
    }
    Ok(())
}

struct Results {
    samples: usize,
    memory: Memory,
    /// The output types of the sample that finished first.
    first: Vec<TensorType>,
    joined: Vec<Tensor>,
}

impl Results {
    fn store(&mut self, index: usize, outputs: Vec<Tensor>) -> Result<()> {
        if self.joined.is_empty() {
            self.first = outputs.iter().map(|output| output.view().tensor_type()).collect();
            self.joined = outputs
                .iter()
                .map(|output| joined(&mut self.memory, output, self.samples))
                .collect::<Result<_>>()?;
        }
        for ((output, first), joined) in outputs.iter().zip(&self.first).zip(&mut self.joined) {
            let own = output.view().tensor_type();
            ensure!(
                own == *first,
                Value,
                "an output is {own}, but {first} for another sample; run them separately"
            );
            let bytes = output.as_bytes();
            joined.view_mut().as_bytes_mut()[index * bytes.len()..][..bytes.len()]
                .copy_from_slice(bytes);
        }
        Ok(())
    }
}

/// Room for `samples` outputs like this one.
fn joined(memory: &mut Memory, output: &Tensor, samples: usize) -> Result<Tensor> {
    Tensor::zeros_within(memory, output.dtype(), &joined_shape(output.shape(), samples))
}

/// The shape of `samples` outputs. One gains a first axis unless it has one of size 1.
pub(super) fn joined_shape(output: &[usize], samples: usize) -> Shape {
    let mut shape = Shape::from_slice(output.strip_prefix(&[1]).unwrap_or(output));
    shape.insert(0, samples);
    shape
}

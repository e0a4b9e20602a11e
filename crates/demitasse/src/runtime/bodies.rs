//! Running a node that has bodies. They take their buffers from the run that they are part of.

use super::buffers::Buffers;
use super::plan::{Plan, Planner};
use crate::context::Context;
use crate::error::{Error, Result, bail, ensure};
use crate::ops::control::{Control, Loop, Scan};
use crate::tensor::{Tensor, TensorType, TensorView};

/// An input of a body. The body may reuse the memory of a tensor that nothing else holds.
#[derive(Clone)]
pub(super) enum Argument<'a> {
    Owned(Tensor),
    Borrowed(TensorView<'a>),
}

impl Argument<'_> {
    fn view(&self) -> TensorView<'_> {
        match self {
            Self::Owned(tensor) => tensor.view(),
            Self::Borrowed(view) => *view,
        }
    }

    fn give_back(self, buffers: &mut Buffers) {
        if let Self::Owned(tensor) = self {
            buffers.give(tensor);
        }
    }

    fn into_tensor(self, buffers: &mut Buffers) -> Result<Tensor> {
        match self {
            Self::Owned(tensor) => Ok(tensor),
            Self::Borrowed(view) => copied(&view.tensor_type(), view.as_bytes(), buffers),
        }
    }
}

/// Runs a body's plan.
type Execute<'a> = &'a mut dyn FnMut(&Plan, Vec<Argument>, &mut Buffers) -> Result<Vec<Tensor>>;

/// One run of a node.
pub(super) struct Call<'a> {
    pub cx: Context<'a>,
    pub planners: &'a [Box<dyn Planner>],
    pub buffers: &'a mut Buffers,
    pub execute: Execute<'a>,
}

impl Call<'_> {
    /// The node's outputs.
    pub(super) fn run(&mut self, op: &Control, mut inputs: Vec<Argument>) -> Result<Vec<Tensor>> {
        match op {
            Control::Enter => unreachable!("no body is left in line"),
            Control::If => {
                let holds = Control::is_true(inputs[0].view())?;
                inputs.remove(0).give_back(self.buffers);
                self.body(usize::from(!holds), inputs)
            }
            Control::Loop(op) => self.repeat(op, inputs),
            Control::Rest => self.body(0, inputs),
        }
    }

    fn body(&mut self, index: usize, inputs: Vec<Argument>) -> Result<Vec<Tensor>> {
        let types = Vec::from_iter(inputs.iter().map(|input| input.view().tensor_type()));
        let plan = self.planners[index].plan(self.cx, &types)?;
        self.buffers.memory.take(plan.own_bytes, "the body's plan")?;
        let outputs = (self.execute)(&plan, inputs, self.buffers);
        self.buffers.memory.give_back(plan.own_bytes);
        outputs
    }

    fn repeat(&mut self, op: &Loop, mut inputs: Vec<Argument>) -> Result<Vec<Tensor>> {
        let (most, mut goes_on) =
            (Loop::most_turns(inputs[0].view())?, Control::is_true(inputs[1].view())?);
        let outer = inputs.split_off(2 + op.carried);
        let (mut carried, mut turn) = (inputs.split_off(2), 0);
        let mut scans = Vec::from_iter(op.scans.iter().map(|_| ScanOutput::default()));
        while goes_on && turn < most {
            // Steps check for a stop, but a body may have none.
            self.cx.check_stop()?;
            let (number, [number_shape, condition_shape]) = ([turn], &op.counter_shapes);
            let counters = [
                TensorView::new(number_shape, &number)?,
                TensorView::new(condition_shape, &[true])?,
            ];
            let given = counters.into_iter().map(Argument::Borrowed).chain(carried);
            let in_turn = |error: Error| error.within(format_args!("turn {turn}"));
            let mut results =
                self.body(0, given.chain(outer.iter().cloned()).collect()).map_err(in_turn)?;
            let parts = results.split_off(1 + op.carried);
            carried = results.drain(1..).map(Argument::Owned).collect();
            goes_on = Control::is_true(results[0].view()).map_err(in_turn)?;
            for ((all, scan), part) in scans.iter_mut().zip(&op.scans).zip(&parts) {
                all.push(scan, part, self.buffers).map_err(in_turn)?;
            }
            results.into_iter().chain(parts).for_each(|done| self.buffers.give(done));
            turn += 1;
        }
        if turn == 0 {
            self.start_empty(op, carried.iter().chain(&outer), &mut scans);
        }
        let mut outputs = Vec::new();
        for last in carried {
            outputs.push(last.into_tensor(self.buffers)?);
        }
        for ScanOutput { whole, bytes } in scans {
            outputs.push(copied(&whole.expect("each scan was started"), &bytes, self.buffers)?);
            self.buffers.memory.give_back(bytes.capacity());
        }
        inputs.into_iter().chain(outer).for_each(|done| done.give_back(self.buffers));
        Ok(outputs)
    }

    /// Gives scans with no parts the types that the body would, or else those that the file declares.
    fn start_empty<'a>(
        &self,
        op: &Loop,
        given: impl Iterator<Item = &'a Argument<'a>>,
        scans: &mut [ScanOutput],
    ) {
        let given = given.map(|input| input.view().tensor_type());
        let types = Vec::from_iter(op.counter_types().into_iter().chain(given));
        let plan = self.planners[0].plan(self.cx, &types).ok();
        for ((all, scan), at) in scans.iter_mut().zip(&op.scans).zip(1 + op.carried..) {
            let planned =
                plan.as_ref().and_then(|plan| plan.graph.type_of(plan.graph.outputs[at].value));
            all.whole = Some(with_no_parts(scan, planned.unwrap_or(&scan.declared)));
        }
    }
}

/// The parts of a scan so far.
#[derive(Default)]
struct ScanOutput {
    whole: Option<TensorType>,
    bytes: Vec<u8>,
}

impl ScanOutput {
    fn push(&mut self, scan: &Scan, part: &Tensor, buffers: &mut Buffers) -> Result<()> {
        let own = part.view().tensor_type();
        let whole = self.whole.get_or_insert_with(|| with_no_parts(scan, &own));
        let (rows, row) = match (scan.concatenates, part.shape()) {
            (false, row) => (1, row),
            (true, [rows, row @ ..]) => (*rows, row),
            (true, []) => bail!(Value, "a part of a sequence is a scalar, but must have an axis"),
        };
        ensure!(
            own.dtype == whole.dtype && *row == whole.shape[1..],
            Value,
            "a part of a scan output is {own}, which does not fit the earlier ones, {whole} in all"
        );
        whole.shape[0] += rows;
        whole.check()?;
        let (len, had) = (self.bytes.len() + part.as_bytes().len(), self.bytes.capacity());
        if len > had {
            let wanted = len.max(had + had / 2);
            buffers.memory.take(wanted - had, "a scan output")?;
            let is_reserved = self.bytes.try_reserve_exact(wanted - self.bytes.len()).is_ok();
            ensure!(
                is_reserved,
                Memory,
                "a scan output needs {wanted} bytes, which are not available"
            );
        }
        self.bytes.extend_from_slice(part.as_bytes());
        Ok(())
    }
}

fn with_no_parts(scan: &Scan, part: &TensorType) -> TensorType {
    let row = part.shape.iter().skip(usize::from(scan.concatenates)).copied();
    TensorType { dtype: part.dtype, shape: std::iter::once(0).chain(row).collect() }
}

fn copied(of: &TensorType, bytes: &[u8], buffers: &mut Buffers) -> Result<Tensor> {
    of.check()?;
    let mut tensor = buffers.take(of)?;
    tensor.view_mut().as_bytes_mut().copy_from_slice(bytes);
    Ok(tensor)
}

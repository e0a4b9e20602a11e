//! Running a batch in parts that fit the cache.
//!
//! A part has more samples than the plan of an export for one, or fewer than the plan of a large batch.
//! Either way its plan is [derived](crate::graph::Graph::with_samples) from that one, and gives the same results.

use std::ops::Range;
use std::sync::Arc;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use super::RunOptions;
use super::batch::{Batch, joined_shape};
use super::plan::{PartPlan, Plan};
use crate::context::{Context, lock};
use crate::error::Result;
use crate::graph::{Graph, Value};
use crate::ops::{Kind, List, Role};
use crate::tensor::{Shape, Tensor, TensorType, TensorView};

/// The buffers of a part should stay in the second-level cache.
const PART_BYTES: usize = 512 << 10;

/// Each part reads all the weights again, which takes about as long as multiplying eight rows by them.
/// So it should have many more than that, on average over the layers.
const MIN_ROWS: f32 = 160.0;

/// How a batch is cut.
pub(super) struct Parts<'a> {
    inputs: &'a [TensorView<'a>],
    /// Which of those hold samples.
    cut: List<bool>,
    samples: usize,
    /// How many samples the source plan takes: one, or all.
    planned: usize,
    source: &'a Plan,
    /// How many samples each part has, but for the last.
    size: usize,
    /// The plan of those parts, and that of the last.
    plans: [Arc<PartPlan>; 2],
}

impl<'a> Parts<'a> {
    /// `None` if parts would be no faster than running `plan` as it is, or are not known to be the same.
    pub(super) fn new(cx: Context, plan: &'a Plan, batch: &'a Batch) -> Option<Self> {
        let inputs = batch.inputs();
        let (samples, planned, cut): (_, _, List<bool>) = match batch.samples {
            1 if plan.peak_bytes > 2 * PART_BYTES => {
                // Any guess is safe, since it is checked node by node.
                let largest = inputs.iter().max_by_key(|input| input.as_bytes().len())?;
                let rows = *largest.shape().first()?;
                (
                    rows,
                    rows,
                    inputs.iter().map(|input| input.shape().first() == Some(&rows)).collect(),
                )
            }
            0 | 1 => return None,
            samples => (samples, 1, (0..inputs.len()).map(|at| batch.cuts(at)).collect()),
        };
        if samples < 2 || !plan.is_optimized || (planned > 1 && !repays_joining(&plan.graph)) {
            return None;
        }
        let fitting = PART_BYTES.saturating_mul(planned) / plan.peak_bytes.max(1);
        let least = (MIN_ROWS * planned as f32 / mean_rows(&plan.graph)).ceil() as usize;
        let size = match samples / fitting.max(least).max(1) {
            0 | 1 => samples,
            count if count == samples => 1,
            count if count < cx.threads => samples.div_ceil(count),
            count => samples.div_ceil(count - count % cx.threads),
        };
        if size == planned {
            return None;
        }
        let of_size = |size: usize| {
            let serves = |part: &PartPlan| part.samples == size && part.cut == cut;
            let derive = || {
                let derived = derive(plan, &cut, planned, size).map(Box::new);
                Ok(PartPlan { samples: size, cut: cut.clone(), plan: derived })
            };
            plan.parts.find_or_make(serves, derive).ok().filter(|part| part.plan.is_some())
        };
        let plans = [of_size(size)?, of_size((samples - 1) % size + 1)?];
        Some(Self { inputs, cut, samples, planned, source: plan, size, plans })
    }

    /// Calls `run` on each part, spread over the threads, and joins the outputs.
    ///
    /// `None` if a part fails. Its error would speak of positions within the part, and the source plan may
    /// not fail at all: it can fall back on floats, or need less memory.
    pub(super) fn run(
        &self,
        cx: Context,
        options: &RunOptions,
        run: impl Fn(Context, &Plan, &[TensorView]) -> Result<Vec<Tensor>> + Sync,
    ) -> Result<Option<Vec<Tensor>>> {
        let plan_of = |is_last: bool| {
            self.plans[usize::from(is_last)].plan.as_deref().expect("it was derived")
        };
        let mut cx = cx.with_memory(plan_of(false).graph.memory);
        let Some(mut outputs) = self.outputs(&mut cx) else { return Ok(None) };
        let Ok(cx) = cx.with_scratch(plan_of(false).peak_bytes, "a part of the batch") else {
            return Ok(None);
        };

        let (done, has_failed, ending) =
            (AtomicUsize::new(0), AtomicBool::new(false), Mutex::new(Ok(())));
        let run_part = |cx: Context, (samples, outputs): (Range<usize>, List<&mut [u8]>)| {
            let plan = plan_of(samples.end == self.samples);
            let outcome = self.inputs_of(plan, &samples).and_then(|inputs| run(cx, plan, &inputs));
            let Ok(results) = outcome else { return has_failed.store(true, Ordering::Relaxed) };
            outputs
                .into_iter()
                .zip(results)
                .for_each(|(out, result)| out.copy_from_slice(result.as_bytes()));
            let count = done.fetch_add(samples.len(), Ordering::Relaxed) + samples.len();
            if let Err(error) = options.report(count, self.samples) {
                *lock(&ending) = Err(error);
                has_failed.store(true, Ordering::Relaxed);
            }
        };
        let mut views: List<_> = outputs.iter_mut().map(Tensor::view_mut).collect();
        let mut rooms: List<_> = (views.iter_mut().map(|output| output.as_bytes_mut()))
            .map(|bytes| bytes.chunks_mut(bytes.len() / self.samples * self.size))
            .collect();
        let parts = (0..self.samples).step_by(self.size).map(|first| {
            (
                first..self.samples.min(first + self.size),
                rooms.iter_mut().filter_map(Iterator::next).collect(),
            )
        });
        let mut parts = parts.take_while(|_| !has_failed.load(Ordering::Relaxed));
        // Parts that would leave threads idle use them within their layers instead.
        let count = self.samples.div_ceil(self.size);
        cx.for_each(parts.by_ref().take(count - count % cx.threads), |part| {
            run_part(cx.serial(), part)
        });
        parts.for_each(|part| run_part(cx, part));
        drop(rooms);
        drop(views);

        cx.check_stop()?;
        std::mem::replace(&mut *lock(&ending), Ok(()))?;
        Ok((!has_failed.into_inner()).then_some(outputs))
    }

    /// Room for the outputs of the whole batch, if there is that much memory.
    fn outputs(&self, cx: &mut Context) -> Option<Vec<Tensor>> {
        let graph = &self.source.graph;
        let room = |TensorType { dtype, shape }: &TensorType| {
            let shape: Shape =
                if self.planned == 1 { joined_shape(shape, self.samples) } else { shape.clone() };
            cx.zeros(*dtype, &shape).ok()
        };
        let types = graph.outputs.iter().map(|output| graph.type_of(output.value));
        types.collect::<Option<List<_>>>()?.into_iter().map(room).collect()
    }

    fn inputs_of<'b>(
        &'b self,
        plan: &'b Plan,
        samples: &Range<usize>,
    ) -> Result<List<TensorView<'b>>> {
        let part = |((input, &is_cut), known): ((&TensorView<'b>, &bool), &'b TensorType)| {
            let (bytes, size) = (input.as_bytes(), input.as_bytes().len() / self.samples);
            let own = if is_cut { &bytes[samples.start * size..samples.end * size] } else { bytes };
            TensorView::from_bytes(known.dtype, &known.shape, own)
        };
        self.inputs.iter().zip(&self.cut).zip(&plan.inputs).map(part).collect()
    }
}

/// Whether the steps write much more than the outputs, which joining the parts has to copy.
fn repays_joining(graph: &Graph) -> bool {
    let bytes = |value: Value| {
        graph.type_of(value).map_or(0.0, |known| {
            (known.shape.iter().product::<usize>() * known.dtype.size()) as f32
        })
    };
    let steps = graph.nodes().iter().filter(|node| !matches!(node.op.role(), Role::Reshape));
    let written: f32 = steps.map(|node| bytes(node.outputs[0])).sum();
    written > 8.0 * graph.outputs.iter().map(|output| bytes(output.value)).sum::<f32>()
}

/// How many rows the layers multiply by their weights, on average over the work of a row.
fn mean_rows(graph: &Graph) -> f32 {
    let (mut all_rows, mut one_row) = (0.0, 0.0);
    for node in graph.nodes() {
        let Some([outer @ .., width]) =
            graph.type_of(node.outputs[0]).map(|known| &known.shape[..])
        else {
            continue;
        };
        let (rows, cycles) = match node.op.kind() {
            Kind::Layer(layer) => (outer.iter().product(), layer.cycles()),
            // Each time step reads the weights again.
            Kind::Recurrent(_) => (outer[0], outer[1] as f32 * (*width as f32).powi(2) / 4.0),
            Kind::MatMul | Kind::Conv(_) => {
                let depth = graph.type_of(node.inputs[0]).and_then(|known| known.shape.last());
                (outer.iter().product(), *depth.unwrap_or(&1) as f32 * *width as f32 / 16.0)
            }
            _ => continue,
        };
        all_rows += rows as f32 * cycles;
        one_row += cycles;
    }
    if one_row > 0.0 { all_rows / one_row } else { f32::INFINITY }
}

fn derive(source: &Plan, cut: &[bool], from: usize, to: usize) -> Option<Plan> {
    let mut graph = source.graph.with_samples(cut, from, to)?;
    if from == 1 {
        graph.choose_kernels();
    }
    let inputs = graph.inputs.iter().map(|input| graph.type_of(input.value).cloned());
    let inputs: Vec<_> = inputs.collect::<Option<_>>()?;
    Plan::new(graph, &inputs, true).ok()
}

//! `demitasse bench`.
//!
//! Whole runs and steps are timed apart, so that reading the clock after each step does not add to
//! the latency.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use demitasse::{Model, Step, TensorView};
use serde_json::{Value, json};

use super::step;
use crate::arguments::Bench;
use crate::display::Align::{Left, Right};
use crate::display::{self, Table};
use crate::inputs::{Inputs, StandIn};
use crate::remarks::Remarks;

const WARM_UP: Duration = Duration::from_millis(100);
const MEASUREMENT: Duration = Duration::from_secs(1);
const MIN_RUNS: usize = 5;
const MAX_PROFILES: usize = 101;

pub(crate) fn bench(model: &Model, arguments: &Bench, remarks: &mut Remarks) -> Result<String> {
    ensure!(arguments.prompt_tokens.is_none(), "--prompt-tokens is only for a GGUF language model");
    let mut inputs = Inputs::read(model, &arguments.inputs, remarks)?;
    inputs.fill(StandIn::Noise)?;
    if let Some(port) = inputs.missing().next() {
        bail!(
            "the model leaves the type or shape of input {:?} open; give an example with --input",
            port.name()
        );
    }
    let inputs = inputs.views();

    time_runs(model, &inputs, 1, WARM_UP)?;
    let mut times = match arguments.runs {
        Some(runs) => time_runs(model, &inputs, runs.get(), Duration::ZERO)?,
        None => time_runs(model, &inputs, MIN_RUNS, MEASUREMENT)?,
    };
    let report = Report {
        inputs: &inputs,
        threads: demitasse::get_num_threads(),
        instruction_set: demitasse::instruction_set()?,
        cpu_features: demitasse::cpu_features()?,
        runs: times.len(),
        median: median(&mut times),
        min: times.iter().copied().min().unwrap_or_default(),
        steps: time_steps(model, &inputs, times.len().min(MAX_PROFILES))?,
    };
    Ok(if arguments.json { display::json(&report.to_json()) } else { report.to_text() })
}

/// Runs the model at least `runs` times and for at least `span`.
fn time_runs(
    model: &Model,
    inputs: &[(&str, TensorView)],
    runs: usize,
    span: Duration,
) -> Result<Vec<Duration>> {
    let (first_start, mut times) = (Instant::now(), Vec::new());
    while times.len() < runs || first_start.elapsed() < span {
        let start = Instant::now();
        model.run(inputs)?;
        times.push(start.elapsed());
    }
    Ok(times)
}

/// Each step with its median time. They are those that ran, which a NaN can make the float ones.
fn time_steps(
    model: &Model,
    inputs: &[(&str, TensorView)],
    runs: usize,
) -> Result<Vec<(Step, Duration)>> {
    let steps = model.profile(inputs)?;
    let mut times: Vec<_> = steps.iter().map(|step| Vec::from_iter(step.time())).collect();
    for _ in 1..runs {
        let profile = model.profile(inputs)?;
        times.iter_mut().zip(profile).for_each(|(times, step)| times.extend(step.time()));
    }
    Ok(steps.into_iter().zip(times.iter_mut().map(|times| median(times))).collect())
}

fn median(times: &mut [Duration]) -> Duration {
    times.sort_unstable();
    times.get(times.len() / 2).copied().unwrap_or_default()
}

struct Report<'a> {
    inputs: &'a [(&'a str, TensorView<'a>)],
    threads: usize,
    instruction_set: &'static str,
    cpu_features: Vec<&'static str>,
    runs: usize,
    median: Duration,
    min: Duration,
    steps: Vec<(Step, Duration)>,
}

/// The steps of one kind.
struct Kind {
    name: String,
    steps: usize,
    time: Duration,
}

impl Report<'_> {
    /// From the slowest.
    fn kinds(&self) -> Vec<Kind> {
        let mut sums = BTreeMap::<String, (usize, Duration)>::new();
        for (step, time) in &self.steps {
            let (steps, sum) = sums.entry(step::kind(step)).or_default();
            (*steps, *sum) = (*steps + 1, *sum + *time);
        }
        let mut kinds = Vec::from_iter(sums.into_iter().map(|(name, (steps, time))| Kind {
            name,
            steps,
            time,
        }));
        kinds.sort_by_key(|kind| Reverse(kind.time));
        kinds
    }

    fn to_json(&self) -> Value {
        let input = |(name, input): &(&str, TensorView)| {
            let dtype = input.dtype().to_string();
            json!({ "name": name, "dtype": dtype, "shape": input.shape() })
        };
        let step = |(step, time): &(Step, Duration)| {
            let mut fields = step::to_json(step);
            fields["median_seconds"] = time.as_secs_f64().into();
            fields
        };
        let kind = |Kind { name, steps, time }| json!({ "kind": name, "steps": steps, "seconds": time.as_secs_f64() });
        json!({
            "inputs": self.inputs.iter().map(input).collect::<Value>(),
            "threads": self.threads,
            "instruction_set": self.instruction_set,
            "cpu_features": self.cpu_features,
            "runs": self.runs,
            "median_seconds": self.median.as_secs_f64(),
            "min_seconds": self.min.as_secs_f64(),
            "steps": self.steps.iter().map(step).collect::<Value>(),
            "kinds": self.kinds().into_iter().map(kind).collect::<Value>(),
        })
    }

    fn to_text(&self) -> String {
        let mut table = Table::new([
            ("name", Left),
            ("operator", Left),
            ("widths", Left),
            ("kernel", Left),
            ("microkernel", Left),
            ("median", Right),
            ("share", Right),
        ]);
        let total: Duration = self.steps.iter().map(|(_, time)| time).sum();
        let share = |time: &Duration| {
            format!("{:.1}%", 100.0 * time.div_duration_f64(total.max(Duration::from_nanos(1))))
        };
        for (step, time) in &self.steps {
            table.push([
                step.name().into(),
                step::short_operator(step),
                step::widths(step),
                step.kernel().unwrap_or_default().into(),
                step.microkernel().unwrap_or_default().into(),
                format!("{time:.1?}"),
                share(time),
            ]);
        }
        let mut kinds =
            Table::new([("kind", Left), ("steps", Right), ("time", Right), ("share", Right)]);
        for Kind { name, steps, time } in self.kinds() {
            kinds.push([name, steps.to_string(), format!("{time:.1?}"), share(&time)]);
        }
        let input = |(name, input): &(&str, TensorView)| {
            let text = format!("{}: {} {:?}", name.escape_debug(), input.dtype(), input.shape());
            display::labelled("input    ", &text)
        };
        let inputs: String = self.inputs.iter().map(input).collect();
        let Self { threads, instruction_set, runs, median, min, .. } = self;
        let features = display::labelled("features ", &self.cpu_features.join(" "));
        format!(
            "{inputs}threads  {threads}, with {instruction_set}\n\
             {features}\
             latency  median {median:.2?}, min {min:.2?}, runs {runs}\n\
             steps\n{table}\
             by kind\n{kinds}"
        )
    }
}

//! `demitasse inspect`.

use anyhow::Result;
use demitasse::{Model, Port, Step};
use serde_json::{Value, json};

use super::step;
use crate::arguments::Inspect;
use crate::display::Align::Left;
use crate::display::{self, Table};
use crate::inputs::{Inputs, StandIn};
use crate::remarks::Remarks;

pub(crate) fn inspect(model: &Model, arguments: &Inspect, remarks: &mut Remarks) -> Result<String> {
    let mut inputs = Inputs::read(model, &arguments.inputs, remarks)?;
    inputs.fill(StandIn::Zeros)?;
    let steps = match inputs.missing().next() {
        None => Some(model.steps(&inputs.views())?),
        Some(port) => {
            remarks.notes.push(format!(
                "the steps depend on the type and shape of input {:?}, which the model leaves \
                 open; to see them, give an example with --input",
                port.name()
            ));
            None
        }
    };

    let (instruction_set, features) = (demitasse::instruction_set()?, demitasse::cpu_features()?);
    if arguments.json {
        return Ok(display::json(&json!({
            "inputs": model.inputs().iter().map(port_json).collect::<Value>(),
            "outputs": model.outputs().iter().map(port_json).collect::<Value>(),
            "instruction_set": instruction_set,
            "cpu_features": features,
            "steps": steps.map(|steps| steps.iter().map(step::to_json).collect::<Value>()),
        })));
    }
    let mut text = format!("inputs\n{}outputs\n{}", list(model.inputs()), list(model.outputs()));
    text += "cpu\n";
    text += &display::labelled(&format!("  {instruction_set}: "), &features.join(" "));
    text.extend(steps.map(|steps| format!("steps\n{}", table(&steps))));
    Ok(text)
}

fn port_json(port: &Port) -> Value {
    let dtype = port.dtype().map(|dtype| dtype.to_string());
    json!({ "name": port.name(), "dtype": dtype, "shape": port.shape(), "size_names": port.size_names() })
}

fn list(ports: &[Port]) -> String {
    match ports {
        [] => "  none\n".into(),
        _ => ports.iter().map(|port| display::labelled("  ", &port.to_string())).collect(),
    }
}

fn table(steps: &[Step]) -> String {
    let headings = ["name", "operator", "output", "widths", "kernel", "microkernel", "note"];
    let mut table = Table::new(headings.map(|heading| (heading, Left)));
    for step in steps {
        table.push([
            step.name().into(),
            step::short_operator(step),
            step.output().map_or("?".into(), |(dtype, shape)| format!("{dtype} {shape:?}")),
            step::widths(step),
            step.kernel().unwrap_or_default().into(),
            step.microkernel().unwrap_or_default().into(),
            step.note().unwrap_or_default().into(),
        ]);
    }
    table.to_string()
}

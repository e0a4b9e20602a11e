//! Samples to calibrate on, where each file holds the inputs of one run.

use std::path::PathBuf;

use anyhow::Result;
use demitasse::{Model, Tensor};

use super::array::Part;
use super::{Inputs, Ports, join_all};
use crate::arguments::InputFiles;
use crate::remarks::Remarks;

pub(crate) struct Runs {
    /// Each with the name of its file, if there are several.
    pub runs: Vec<(String, Vec<(String, Tensor)>)>,
    /// Every file that was read.
    pub sources: Vec<PathBuf>,
}

impl Runs {
    pub(crate) fn read(
        model: &Model,
        arguments: &InputFiles,
        remarks: &mut Remarks,
    ) -> Result<Self> {
        let mut runs = Vec::new();
        let inputs = Inputs::read_with(model, arguments, remarks, |ports, parts| {
            let count = parts.iter().map(Vec::len).max().unwrap_or(0);
            let are_paired = parts.iter().all(|parts| [0, count].contains(&parts.len()));
            // If the inputs have equally many files, each set of them is a run. Otherwise one file may
            // hold a row for each of another input's, so they are joined. If their shapes rule that
            // out, the lone file goes whole to every run.
            let joined = (count < 2 || !are_paired).then(|| join_all(ports, parts));
            match joined {
                Some(Err(_)) if parts.iter().all(|parts| [0, 1, count].contains(&parts.len())) => {}
                Some(joined) => return joined,
                None => {}
            }
            runs.extend((0..count).map(|index| run(ports, parts, index)));
            Ok(parts.iter().map(|parts| parts.first().map(|part| part.1.clone())).collect())
        })?;
        if runs.is_empty() {
            let tensors =
                inputs.views().into_iter().map(|(name, view)| Ok((name.into(), view.to_tensor()?)));
            runs.push((String::new(), tensors.collect::<Result<_>>()?));
        }
        Ok(Self { runs, sources: inputs.sources })
    }
}

/// An input with only one file gives that to every run.
fn run(ports: &Ports, parts: &[Vec<Part>], index: usize) -> (String, Vec<(String, Tensor)>) {
    let mut files = Vec::from_iter(
        parts.iter().filter(|parts| parts.len() > 1).map(|parts| format!("{:?}", parts[index].0)),
    );
    files.dedup();
    let inputs = ports.all.iter().zip(parts).filter_map(|(port, parts)| {
        Some((port.name().into(), parts.get(index).or(parts.first())?.1.clone()))
    });
    (files.join(" and "), inputs.collect())
}

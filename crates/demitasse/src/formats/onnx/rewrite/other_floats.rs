//! The large tensors of floats that are not weights, and why.

use std::collections::{BTreeSet, HashSet};

use super::super::tensor;
use super::Document;
use super::messages::{constant_of, float_type};

impl Document {
    /// The name and the size of each tensor of floats that has at least so many bytes and is not among the
    /// `weights`, with the reason.
    pub(crate) fn other_floats(
        &self,
        weights: &HashSet<&str>,
        least_bytes: usize,
    ) -> Vec<(String, usize, String)> {
        let in_graph = self.graph.initializer.iter().map(|tensor| (&tensor.name, tensor));
        let (has_codes, has_integers, mut found) =
            (self.has_codes(), self.has_integer_weights(), Vec::new());
        for (name, proto) in in_graph.chain(self.all_nodes().iter().filter_map(constant_of)) {
            let Some(dtype) =
                tensor::dtype(proto.data_type.into()).ok().filter(|dtype| dtype.is_float())
            else {
                continue;
            };
            let bytes = proto
                .dims
                .iter()
                .fold(dtype.size(), |bytes, &size| bytes.saturating_mul(size as usize));
            if bytes < least_bytes || weights.contains(&**name) {
                continue;
            }
            let readers: BTreeSet<&str> = self.uses(name).map(|(node, _)| &*node.op_type).collect();
            // Those are the scales of weights that are codes already.
            if has_codes && readers == ["Cast"].into() || has_integers && proto.dims.len() < 2 {
                continue;
            }
            let reason = match () {
                _ if float_type(proto).is_none() => format!("it is {dtype}"),
                _ if readers.is_empty() => "nothing reads it".into(),
                _ if !self.constants.contains_key(name) => {
                    "a function or a body holds it: inline that first".into()
                }
                _ => format!(
                    "no layer or lookup has it as its weights, only {}",
                    Vec::from_iter(readers).join(" and ")
                ),
            };
            found.push((name.clone(), bytes, reason));
        }
        found
    }
}

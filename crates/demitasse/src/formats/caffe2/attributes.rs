//! An operator's attributes by name, and which of them its importer has not asked for.

use std::cell::Cell;
use std::collections::BTreeMap;

use super::proto::Argument;
use crate::error::{Result, ensure};

/// Attributes that writers put on any operator. Unless the operator asks for one, it only tunes an
/// engine or a scheduler, or comes from a scope that was meant for other operators.
const HINTS: &[&str] = &[
    "algo",
    "allow_broadcast_fastpath",
    "conv_algorithm",
    "convolution_transform_strategy",
    "cudnn_exhaustive_search",
    "cudnn_state",
    "deterministic",
    "enable_tensor_core",
    "engine",
    "exhaustive_search",
    "float16_compute",
    "force_algo",
    "force_algo_dgrad",
    "force_algo_fwd",
    "force_algo_wgrad",
    "is_test",
    "net_pos",
    "order",
    "shared_buffer",
    "training_mode",
    "use_cudnn",
    "use_scratch",
    "ws_nbytes_limit",
];

/// Each attribute, and whether it has been asked for.
pub(super) struct Attributes<'a>(BTreeMap<&'a str, (&'a Argument, Cell<bool>)>);

impl<'a> Attributes<'a> {
    pub(super) fn new(arguments: &'a [Argument]) -> Result<Self> {
        let mut by_name = BTreeMap::new();
        for argument in arguments {
            let name = argument.name.as_str();
            let earlier = by_name.insert(name, (argument, Cell::new(false)));
            let agrees = earlier.is_none_or(|(earlier, _)| earlier == argument);
            ensure!(agrees, Format, "attribute {name:?} is given twice, with different values");
        }
        Ok(Self(by_name))
    }

    pub(super) fn get(&self, name: &str) -> Option<&'a Argument> {
        let (argument, is_known) = self.0.get(name)?;
        is_known.set(true);
        Some(argument)
    }

    /// The names that were never asked for, and are not hints.
    pub(super) fn unknown(&self) -> impl Iterator<Item = &'a str> {
        let unread = self.0.iter().filter(|(_, (_, is_known))| !is_known.get());
        unread.map(|(&name, _)| name).filter(|name| !HINTS.contains(name))
    }
}

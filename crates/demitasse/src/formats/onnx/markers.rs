//! How to tell the nodes that start and end a body that is [in line](super::bodies).

use super::opsets::is_operator;
use super::proto::{GraphProto, NodeProto};

/// On the node that starts a body, and on a `Loop`, a graph with only the body's inputs and outputs.
pub(super) const OPENS: &str = "opens";
pub(super) const SIGNATURE: &str = "signature";
/// On a `Loop`, which of its scans were sequences.
pub(super) const CONCATENATES: &str = "concatenates";

pub(super) fn has_bodies(node: &NodeProto) -> bool {
    is_operator(node, "If") || is_operator(node, "Loop")
}

pub(super) fn opened(node: &NodeProto) -> Option<&GraphProto> {
    let opens = node.attribute.first().filter(|first| first.name == OPENS && has_bodies(node));
    opens?.g.as_deref()
}

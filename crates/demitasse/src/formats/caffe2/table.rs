//! The table from an operator's name to the function that imports it.

use super::builder::Build;

/// The function that imports an operator, if it is supported.
pub(super) fn find(operator: &str) -> Option<Build> {
    Some(match operator {
        // Elementwise functions and their gradients.

        // Codebooks.

        // Sharding and pooled lookups.

        // Scatters.

        // Layers, shapes and fills.
        "Alias" | "Copy" | "StopGradient" => |node| node.input(0),

        _ => return None,
    })
}

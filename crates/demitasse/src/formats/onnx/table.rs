//! The table from an operator's domain and name to the function that imports it.

use super::builder::Build;
use super::proto::NodeProto;
use super::shape;
use crate::ops::elementwise;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Domain {
    Standard,
    /// The quantizers and FINN's operators, under any of the three names that they have had.
    Qonnx,
    /// Standard operators that take and give images with their channels last.
    ChannelsLast,
}

impl Domain {
    pub(super) fn new(name: &str) -> Option<Self> {
        match name {
            "" | "ai.onnx" => Some(Self::Standard),
            "qonnx.custom_op.general" | "onnx.brevitas" | "finn.custom_op.general" => {
                Some(Self::Qonnx)
            }
            "qonnx.custom_op.channels_last" => Some(Self::ChannelsLast),
            _ => None,
        }
    }
}

/// The function that imports `node`, if its operator is supported.
pub(super) fn find(node: &NodeProto) -> Option<Build> {
    use Domain::*;

    Some(match (Domain::new(&node.domain)?, node.op_type.as_str()) {
        // Elementwise functions and quantizers.
        (Standard, "Add") => |node| node.apply(elementwise::Add),
        (Standard, "Div") => |node| node.apply(elementwise::Div),
        (Standard, "Mul") => |node| node.apply(elementwise::Mul),
        (Standard, "Sub") => |node| node.apply(elementwise::Sub),

        // Convolutions and matrix products.

        // Constants, shapes and moves.
        (Standard, "Constant") => shape::constant,
        (Standard, "Flatten") => shape::flatten,
        (Standard, "Identity") => |node| node.input(0),
        (Standard, "Reshape") => shape::reshape,
        (Standard, "Squeeze") => shape::squeeze,
        (Standard, "Transpose") => shape::transpose,
        (Standard, "Unsqueeze") => shape::unsqueeze,

        _ => return None,
    })
}

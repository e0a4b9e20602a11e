//! The families of operators that a node can name.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Domain {
    Standard,
    /// The quantizers and FINN's operators, under any of the names that they have had.
    Qonnx,
    /// Standard operators that take and give images with their channels last.
    ChannelsLast,
    /// ONNX Runtime's own operators.
    Microsoft,
}

impl Domain {
    pub(super) fn new(name: &str) -> Option<Self> {
        match name {
            "" | "ai.onnx" => Some(Self::Standard),
            "qonnx.custom_op.general"
            | "onnx.brevitas"
            | "brevitas.onnx"
            | "finn.custom_op.general"
            | "finn" => Some(Self::Qonnx),
            "qonnx.custom_op.channels_last" => Some(Self::ChannelsLast),
            "com.microsoft" => Some(Self::Microsoft),
            _ => None,
        }
    }
}

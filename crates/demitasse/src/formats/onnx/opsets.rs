//! Which versions of the standard have an operator, and in which of them we read it.

use super::domain::Domain;
use super::proto::{NodeProto, OperatorSetIdProto};
use crate::error::{Result, ensure};

/// Before it, broadcasting and training modes followed other rules, some of them by default.
pub(super) const OLDEST_OPSET: i64 = 7;

/// Operators that meant the same in the opsets before [`OLDEST_OPSET`], and so are read in those too.
const UNCHANGED: &[&str] = &[
    "Constant",
    "Conv",
    "Flatten",
    "Gather",
    "GlobalAveragePool",
    "GlobalMaxPool",
    "Identity",
    "MatMul",
    "MaxPool",
    "Not",
    "Relu",
    "Shape",
    "Softmax",
    "Transpose",
];

/// The version of the standard operators among `imports`.
pub(super) fn standard_opset(imports: &[OperatorSetIdProto]) -> Option<i64> {
    imports.iter().rfind(|import| is_standard(&import.domain)).map(|import| import.version)
}

pub(super) fn is_standard(domain: &str) -> bool {
    Domain::new(domain) == Some(Domain::Standard)
}

/// Whether a node is the standard operator of this name.
pub(super) fn is_operator(node: &NodeProto, name: &str) -> bool {
    node.op_type == name && is_standard(&node.domain)
}

pub(super) fn check_opset(node: &NodeProto, opset: i64) -> Result<()> {
    ensure!(
        opset >= OLDEST_OPSET || !is_standard(&node.domain) || UNCHANGED.contains(&&*node.op_type),
        Unsupported,
        "the model uses opset {opset}, but {} needs {OLDEST_OPSET} or later",
        node.op_type.escape_debug()
    );
    Ok(())
}

/// The first opset with a standard operator that we support. `None` if no opset has it.
pub(super) fn first_opset(operator: &str) -> Option<i64> {
    Some(match operator {
        "SimplifiedLayerNormalization" => return None,
        "Expm1" | "Log1p" => 29,
        "Swish" => 24,
        "Attention" | "RMSNormalization" | "RotaryEmbedding" => 23,
        "Gelu" => 20,
        "BitwiseAnd" | "BitwiseNot" | "BitwiseOr" | "BitwiseXor" | "GroupNormalization"
        | "Mish" => 18,
        "LayerNormalization" | "STFT" => 17,
        "GridSample" => 16,
        "CastLike" => 15,
        "HardSwish" | "Trilu" => 14,
        "Celu" | "GreaterOrEqual" | "LessOrEqual" => 12,
        "BitShift"
        | "CumSum"
        | "DynamicQuantizeLinear"
        | "GatherElements"
        | "GatherND"
        | "Range"
        | "Round"
        | "ScatterElements"
        | "ScatterND" => 11,
        "ConvInteger" | "DequantizeLinear" | "IsInf" | "MatMulInteger" | "Mod"
        | "NonMaxSuppression" | "QLinearConv" | "QLinearMatMul" | "QuantizeLinear" | "Resize"
        | "RoiAlign" | "ThresholdedRelu" => 10,
        "Acosh" | "Asinh" | "Atanh" | "ConstantOfShape" | "Cosh" | "Erf" | "IsNaN" | "NonZero"
        | "Scatter" | "Shrink" | "Sign" | "Sinh" | "Where" => 9,
        "Expand" => 8,
        "Acos" | "Asin" | "Atan" | "Cos" | "Sin" | "Tan" => 7,
        _ => 1,
    })
}

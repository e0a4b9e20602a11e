//! The table from an operator's domain and name to the function that imports it.

use super::builder::Build;
use super::proto::NodeProto;
use super::{elementwise, indexing, linear, quantize, reduce, resize, shape};
use crate::ops::elementwise as function;
use crate::ops::layers::{MatMul, Reduction};
use crate::ops::shape::Expand;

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
        (Standard, "Abs") => |node| node.apply(function::Abs),
        (Standard, "Add") => |node| node.apply(function::Add),
        (Standard, "BatchNormalization") => |node| elementwise::batch_normalization(node, 1),
        (Standard, "Cast") => elementwise::cast,
        (Standard, "Ceil") => |node| node.apply(function::Ceil),
        (Standard, "Clip") => elementwise::clip,
        (Standard, "DequantizeLinear") => quantize::dequantize_linear,
        (Standard, "Div") => |node| node.apply(function::Div),
        (Standard, "Exp") => |node| node.apply(function::Exp),
        (Standard, "Floor") => |node| node.apply(function::Floor),
        (Standard, "HardSigmoid") => elementwise::hard_sigmoid,
        (Standard, "LeakyRelu") => elementwise::leaky_relu,
        (Standard, "Log") => |node| node.apply(function::Log),
        (Standard, "Max") => |node| elementwise::variadic(node, function::Max),
        (Standard, "Min") => |node| elementwise::variadic(node, function::Min),
        (Standard, "Mul") => |node| node.apply(function::Mul),
        (Standard, "Neg") => |node| node.apply(function::Neg),
        (Standard, "PRelu") => elementwise::prelu,
        (Standard, "Pow") => |node| node.apply(function::Pow),
        (Standard, "QuantizeLinear") => quantize::quantize_linear,
        (Standard, "Reciprocal") => |node| node.apply(function::Reciprocal),
        (Standard, "Relu") => |node| node.apply(function::Relu),
        (Standard, "Round") => |node| node.apply(function::Round),
        (Standard, "Sigmoid") => |node| node.apply(function::Sigmoid),
        (Standard, "Sign") => |node| node.apply(function::Sign),
        (Standard, "Sqrt") => |node| node.apply(function::Sqrt),
        (Standard, "Sub") => |node| node.apply(function::Sub),
        (Standard, "Sum") => |node| elementwise::variadic(node, function::Add),
        (Standard, "Tanh") => |node| node.apply(function::Tanh),
        (ChannelsLast, "BatchNormalization") => |node| elementwise::batch_normalization(node, -1),
        (Qonnx, "BipolarQuant") => quantize::bipolar_quant,
        (Qonnx, "DebugMarker") => quantize::debug_marker,
        (Qonnx, "FloatQuant") => quantize::float_quant,
        (Qonnx, "MultiThreshold") => quantize::multi_threshold,
        (Qonnx, "Quant" | "IntQuant") => quantize::quant,
        (Qonnx, "QuantAvgPool2d") => quantize::quant_avg_pool,
        (Qonnx, "Trunc") => quantize::trunc,

        // Convolutions and matrix products.
        (Standard, "Conv") => linear::conv,
        (Standard, "Gemm") => linear::gemm,
        (Standard, "MatMul") => |node| node.apply(MatMul),
        (ChannelsLast, "Conv") => linear::channels_last_conv,
        (Qonnx, "Im2Col") => linear::im2col,
        (Qonnx, "XnorPopcountMatMul") => linear::xnor_popcount_matmul,

        // Constants, shapes and moves.
        (Standard, "Concat") => shape::concat,
        (Standard, "Constant") => shape::constant,
        (Standard, "ConstantOfShape") => shape::constant_of_shape,
        (Standard, "DepthToSpace") => shape::depth_to_space,
        (Standard, "Dropout") => shape::dropout,
        (Standard, "Expand") => |node| node.apply(Expand),
        (Standard, "Flatten") => shape::flatten,
        (Standard, "Gather") => shape::gather,
        (Standard, "Identity") => |node| node.input(0),
        (Standard, "Pad") => shape::pad,
        (Standard, "Reshape") => shape::reshape,
        (Standard, "Shape") => shape::shape_of,
        (Standard, "Slice") => shape::slice,
        (Standard, "SpaceToDepth") => shape::space_to_depth,
        (Standard, "Split") => shape::split,
        (Standard, "Squeeze") => shape::squeeze,
        (Standard, "Transpose") => shape::transpose,
        (Standard, "Unsqueeze") => shape::unsqueeze,

        // Reads and writes by coordinates.
        (Standard, "GatherElements") => indexing::gather_elements,
        (Standard, "GatherND") => indexing::gather_nd,
        (Standard, "ScatterElements" | "Scatter") => indexing::scatter_elements,
        (Standard, "ScatterND") => indexing::scatter_nd,

        // Pools, reductions and resizes.
        (Standard, "ArgMax") => reduce::arg_max,
        (Standard, "AveragePool") => |node| node.with_channels_last(reduce::average_pool),
        (Standard, "GlobalAveragePool") => |node| reduce::global_pool(node, Reduction::Mean),
        (Standard, "GlobalMaxPool") => |node| reduce::global_pool(node, Reduction::Max),
        (Standard, "LRN") => |node| node.with_channels_last(reduce::lrn),
        (Standard, "LayerNormalization") => reduce::layer_normalization,
        (Standard, "LogSoftmax") => reduce::log_softmax,
        (Standard, "MaxPool") => |node| node.with_channels_last(reduce::max_pool),
        (ChannelsLast, "MaxPool") | (Qonnx, "MaxPoolNHWC") => reduce::max_pool,
        (Standard, "ReduceMax") => |node| reduce::reduce(node, Reduction::Max),
        (Standard, "ReduceMean") => |node| reduce::reduce(node, Reduction::Mean),
        (Standard, "ReduceSum") => |node| reduce::reduce(node, Reduction::Sum),
        (Standard, "Resize" | "Upsample") => |node| node.with_channels_last(resize::resize),
        (Standard, "Softmax") => reduce::softmax,
        (Standard, "TopK") => reduce::top_k,

        _ => return None,
    })
}

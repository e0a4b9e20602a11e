//! The table from an operator's name to the function that imports it.

use super::builder::Build;
use super::elementwise::Blob::{DY, X, Y};
use super::elementwise::{self, binary, binary_gradient, gradient};
use super::{codebook, fill, layers, linear, partition, scatter, shape};
use crate::ops::codebook::{Decode, DecodeGradient, DecodeOnce};
use crate::ops::elementwise::LeakyRelu;
use crate::ops::elementwise::{self as function, BinaryGradient, Comparison, Connective};
use crate::ops::embedding::{DequantizeRows, LengthsSum, QuantizeRows};
use crate::ops::reduce::Reduction;
use crate::ops::shape::{Flatten, Squeeze, Transpose, Unsqueeze};
use crate::tensor::DType;

/// The function that imports an operator, if it is supported.
pub(super) fn find(operator: &str) -> Option<Build> {
    Some(match operator {
        // Elementwise functions and their gradients.
        "Abs" => |node| node.apply(function::Abs),
        "AbsGradient" => |node| gradient(node, function::AbsGradient, &[X, DY]),
        "Acos" => |node| node.apply(function::Acos),
        "AcosGradient" => |node| gradient(node, function::AcosGradient, &[X, DY]),
        "Add" => |node| binary(node, function::Add),
        "AddGradient" => |node| binary_gradient(node, BinaryGradient::Add),
        "And" => |node| binary(node, function::Logical(Connective::And)),
        "Asin" => |node| node.apply(function::Asin),
        "AsinGradient" => |node| gradient(node, function::AsinGradient, &[X, DY]),
        "Atan" => |node| node.apply(function::Atan),
        "AtanGradient" => |node| gradient(node, function::AtanGradient, &[X, DY]),
        "BitwiseAnd" => |node| binary(node, function::Bitwise(Connective::And)),
        "BitwiseOr" => |node| binary(node, function::Bitwise(Connective::Or)),
        "BitwiseXor" => |node| binary(node, function::Bitwise(Connective::Xor)),
        "Cbrt" => |node| node.apply(function::Cbrt),
        "CbrtGradient" => |node| gradient(node, function::CbrtGradient, &[DY, Y]),
        "Cos" => |node| node.apply(function::Cos),
        "CosGradient" => |node| gradient(node, function::CosGradient, &[X, DY]),
        "Cosh" => |node| node.apply(function::Cosh),
        "CoshGradient" => |node| gradient(node, function::CoshGradient, &[DY, X]),
        "Cube" => |node| node.apply(function::Cube),
        "CubeGradient" => |node| gradient(node, function::CubeGradient, &[DY, X]),
        "Div" => |node| binary(node, function::Div),
        "DivGradient" => elementwise::div_gradient,
        "EQ" => |node| binary(node, Comparison::Equal),
        "Elu" => elementwise::elu,
        "EluGradient" => elementwise::elu_gradient,
        "Erf" => |node| node.apply(function::Erf),
        "ErfGradient" => |node| gradient(node, function::ErfGradient, &[X, DY]),
        "Exp" => |node| node.apply(function::Exp),
        "GE" => |node| binary(node, Comparison::GreaterOrEqual),
        "GT" => |node| binary(node, Comparison::Greater),
        "HardSigmoid" => elementwise::hard_sigmoid,
        "HardSigmoidGradient" => elementwise::hard_sigmoid_gradient,
        "LE" => |node| binary(node, Comparison::LessOrEqual),
        "LT" => |node| binary(node, Comparison::Less),
        "Log" => |node| node.apply(function::Log),
        "Log1p" => |node| node.apply(function::Log1p),
        "Log1pGradient" => |node| gradient(node, function::Log1pGradient, &[X, DY]),
        "Mul" => |node| binary(node, function::Mul),
        "MulGradient" => |node| binary_gradient(node, BinaryGradient::Mul),
        "NE" => |node| binary(node, Comparison::NotEqual),
        "Negative" => |node| node.apply(function::Neg),
        "Not" => |node| node.apply(function::Not),
        "Or" => |node| binary(node, function::Logical(Connective::Or)),
        "Pow" => elementwise::pow,
        "Reciprocal" => |node| node.apply(function::Reciprocal),
        "ReciprocalGradient" => |node| gradient(node, function::ReciprocalGradient, &[Y, DY]),
        "Relu" => |node| node.apply(function::Relu),
        "ReluGradient" => |node| gradient(node, function::ReluGradient, &[Y, DY]),
        "ReluN" => elementwise::relu_n,
        "ReluNGradient" => elementwise::relu_n_gradient,
        "Rsqrt" => |node| node.apply(function::Rsqrt),
        "RsqrtGradient" => |node| gradient(node, function::RsqrtGradient, &[DY, Y]),
        "Scale" => elementwise::scale,
        "Sigmoid" => |node| node.apply(function::Sigmoid),
        "SigmoidGradient" => |node| gradient(node, function::SigmoidGradient, &[Y, DY]),
        "Sign" => |node| node.apply(function::Sign),
        "Sin" => |node| node.apply(function::Sin),
        "SinGradient" => |node| gradient(node, function::SinGradient, &[X, DY]),
        "Sinh" => |node| node.apply(function::Sinh),
        "SinhGradient" => |node| gradient(node, function::SinhGradient, &[DY, X]),
        "Softsign" => |node| node.apply(function::Softsign),
        "SoftsignGradient" => |node| gradient(node, function::SoftsignGradient, &[X, DY]),
        "Sqr" => |node| node.apply(function::Square),
        "Sqrt" => |node| node.apply(function::Sqrt),
        "Sub" => |node| binary(node, function::Sub),
        "SubGradient" => |node| binary_gradient(node, BinaryGradient::Sub),
        "SumReduceLike" => elementwise::sum_reduce_like,
        "Swish" => |node| node.apply(function::Swish),
        "SwishGradient" => |node| gradient(node, function::SwishGradient, &[X, Y, DY]),
        "Tan" => |node| node.apply(function::Tan),
        "TanGradient" => |node| gradient(node, function::TanGradient, &[X, DY]),
        "Tanh" => |node| node.apply(function::Tanh),
        "TanhGradient" => |node| gradient(node, function::TanhGradient, &[Y, DY]),
        "Xor" => |node| binary(node, function::Logical(Connective::Xor)),

        // Codebooks.
        "QuantDecode" => |node| codebook::decode(node, Decode),
        "MPSCNNQuantDecode" => |node| codebook::decode(node, DecodeOnce::new()),
        "QuantDecodeGradient" => |node| node.apply(DecodeGradient),

        // Sharding and pooled lookups.
        "Partition" => |node| partition::partition(node, false),
        "LengthsPartition" => |node| partition::partition(node, true),
        "GatherByKey" => partition::gather_by_key,
        "LengthsSum" => |node| node.apply(LengthsSum),
        "SparseLengthsSum" => |node| partition::pool(node, false, None),
        "SparseLengthsMean" => |node| partition::pool(node, true, None),
        "SparseLengthsWeightedSum" => |node| partition::weighted_sum(node, None),

        // Tables of packed rows.
        "FloatToFused8BitRowwiseQuantized" => |node| node.apply(QuantizeRows { bits: 8 }),
        "Fused8BitRowwiseQuantizedToFloat" => |node| node.apply(DequantizeRows { bits: 8 }),
        "SparseLengthsSumFused8BitRowwise" => |node| partition::pool(node, false, Some(8)),
        "SparseLengthsMeanFused8BitRowwise" => |node| partition::pool(node, true, Some(8)),
        "SparseLengthsWeightedSumFused8BitRowwise" => |node| partition::weighted_sum(node, Some(8)),
        "FloatToFused4BitRowwiseQuantized" => |node| node.apply(QuantizeRows { bits: 4 }),
        "Fused4BitRowwiseQuantizedToFloat" => |node| node.apply(DequantizeRows { bits: 4 }),
        "SparseLengthsSumFused4BitRowwise" => |node| partition::pool(node, false, Some(4)),
        "SparseLengthsMeanFused4BitRowwise" => |node| partition::pool(node, true, Some(4)),
        "SparseLengthsWeightedSumFused4BitRowwise" => |node| partition::weighted_sum(node, Some(4)),
        "FloatToFused2BitRowwiseQuantized" => |node| node.apply(QuantizeRows { bits: 2 }),
        "Fused2BitRowwiseQuantizedToFloat" => |node| node.apply(DequantizeRows { bits: 2 }),
        "SparseLengthsSumFused2BitRowwise" => |node| partition::pool(node, false, Some(2)),
        "SparseLengthsMeanFused2BitRowwise" => |node| partition::pool(node, true, Some(2)),
        "SparseLengthsWeightedSumFused2BitRowwise" => |node| partition::weighted_sum(node, Some(2)),

        // Scatters.
        "ScatterAssign" => scatter::assign,
        "ScatterNdAdd" => scatter::nd_add,
        "ScatterNdAddGradient" => scatter::nd_add_gradient,
        "ScatterRows" => scatter::rows,
        "ScatterRowsGradient" => scatter::rows_gradient,
        "ScatterWeightedSum" => scatter::weighted_sum,

        // Convolutions and matrix products.
        "BatchMatMul" => linear::batch_matmul,
        "Conv" | "Conv1D" | "Conv2D" => linear::conv,
        "ConvTranspose" => linear::conv_transpose,
        "FC" => linear::fully_connected,
        "MatMul" => linear::matmul,
        "QConv" => linear::qconv,

        // Other layers.
        "AveragePool" | "AveragePool1D" | "AveragePool2D" => {
            |node| layers::pool(node, Reduction::Mean)
        }
        "Clip" => layers::clip,
        "Dropout" => layers::dropout,
        "LRN" => layers::lrn,
        "LeakyRelu" => |node| node.apply(LeakyRelu { alpha: node.float("alpha")?.unwrap_or(0.01) }),
        "MaxPool" | "MaxPool1D" | "MaxPool2D" => |node| layers::pool(node, Reduction::Max),
        "PRelu" => layers::prelu,
        "Softmax" => layers::softmax,
        "SpatialBN" => layers::spatial_bn,
        "Sum" => layers::sum,

        // Shapes and moves.
        "Alias" | "Copy" | "StopGradient" => |node| node.input(0),
        "BatchGather" => shape::batch_gather,
        "ChannelShuffle" => shape::channel_shuffle,
        "Concat" => shape::concat,
        "ExpandDims" => |node| shape::at_dims(node, Unsqueeze),
        "Flatten" => |node| node.apply(Flatten { axis: node.int("axis")?.unwrap_or(1) }),
        "FlattenToVec" => shape::flatten_to_vector,
        "Gather" => shape::gather,
        "NCHW2NHWC" => |node| node.apply(Transpose::CHANNELS_LAST),
        "NHWC2NCHW" => |node| node.apply(Transpose::CHANNELS_FIRST),
        "Reshape" => shape::reshape,
        "Split" => shape::split,
        "Squeeze" => |node| shape::at_dims(node, Squeeze),
        "Transpose" => shape::transpose,

        // Fills and casts.
        "Cast" => fill::cast,
        "ConstantFill" => fill::constant_fill,
        "GivenTensorBoolFill" => |node| fill::given_tensor(node, Some(DType::Bool)),
        "GivenTensorByteStringToUInt8Fill" => fill::given_bytes,
        "GivenTensorDoubleFill" => |node| fill::given_tensor(node, Some(DType::F64)),
        "GivenTensorFill" => |node| fill::given_tensor(node, None),
        "GivenTensorInt16Fill" => |node| fill::given_tensor(node, Some(DType::I16)),
        "GivenTensorInt64Fill" => |node| fill::given_tensor(node, Some(DType::I64)),
        "GivenTensorIntFill" => |node| fill::given_tensor(node, Some(DType::I32)),

        _ => return None,
    })
}

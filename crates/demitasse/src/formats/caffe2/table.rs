//! The table from an operator's name to the function that imports it.

use super::builder::Build;
use super::{fill, layers, linear, scatter, shape};
use crate::ops::elementwise::LeakyRelu;
use crate::ops::layers::Reduction;
use crate::ops::shape::{Flatten, Squeeze, Transpose, Unsqueeze};
use crate::tensor::DType;

/// The function that imports an operator, if it is supported.
pub(super) fn find(operator: &str) -> Option<Build> {
    Some(match operator {
        // Elementwise functions and their gradients.

        // Codebooks.

        // Sharding and pooled lookups.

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
        "BatchGather" => |node| shape::gather(node, 1),
        "ChannelShuffle" => shape::channel_shuffle,
        "Concat" => shape::concat,
        "ExpandDims" => |node| shape::at_dims(node, Unsqueeze),
        "Flatten" => |node| node.apply(Flatten { axis: node.int("axis")?.unwrap_or(1) }),
        "FlattenToVec" => shape::flatten_to_vector,
        "Gather" => |node| shape::gather(node, 0),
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

//! The table from an operator's domain and name to the function that imports it.

use super::builder::Build;
use super::domain::Domain;
use super::proto::NodeProto;
use super::{
    activations, attention, block_quantized, control, decoder, dynamic, elementwise, fused,
    group_norm, indexing, linear, qdq, qlinear, qonnx, quant_lstm, random, recurrent, reduce,
    resize, sampling, shape,
};
use crate::ops::detection::NonZero;
use crate::ops::elementwise::{self as function, Comparison, Connective};
use crate::ops::layers::MatMul;
use crate::ops::reduce::Reduction;
use crate::ops::shape::{Expand, Tile};

/// The function that imports `node`, if its operator is supported.
pub(super) fn find(node: &NodeProto) -> Option<Build> {
    match Domain::new(&node.domain)? {
        // The first exports of QONNX's operators name no domain.
        Domain::Standard => {
            row(Domain::Standard, &node.op_type).or_else(|| row(Domain::Qonnx, &node.op_type))
        }
        domain => row(domain, &node.op_type),
    }
}

pub(super) fn row(domain: Domain, operator: &str) -> Option<Build> {
    use Domain::*;

    Some(match (domain, operator) {
        // Elementwise functions and quantizers.
        (Standard, "Abs") => |node| node.apply(function::Abs),
        (Standard, "Acos") => |node| node.apply(function::Acos),
        (Standard, "Acosh") => |node| node.apply(function::Acosh),
        (Standard, "Add") => |node| node.apply(function::Add),
        (Standard, "And") => |node| node.apply(function::Logical(Connective::And)),
        (Standard, "Asin") => |node| node.apply(function::Asin),
        (Standard, "Asinh") => |node| node.apply(function::Asinh),
        (Standard, "Atan") => |node| node.apply(function::Atan),
        (Standard, "Atanh") => |node| node.apply(function::Atanh),
        (Standard, "BatchNormalization") => |node| elementwise::batch_normalization(node, 1),
        (Standard, "BitShift") => elementwise::bit_shift,
        (Standard, "BitwiseAnd") => |node| node.apply(function::Bitwise(Connective::And)),
        (Standard, "BitwiseNot") => |node| node.apply(function::BitwiseNot),
        (Standard, "BitwiseOr") => |node| node.apply(function::Bitwise(Connective::Or)),
        (Standard, "BitwiseXor") => |node| node.apply(function::Bitwise(Connective::Xor)),
        (Standard, "Cast") => elementwise::cast,
        (Standard, "CastLike") => elementwise::cast_like,
        (Standard, "Ceil") => |node| node.apply(function::Ceil),
        (Standard, "Celu") => activations::celu,
        (Standard, "Clip") => elementwise::clip,
        (Standard, "Cos") => |node| node.apply(function::Cos),
        (Standard, "Cosh") => |node| node.apply(function::Cosh),
        (Standard, "DequantizeLinear") => qdq::dequantize_linear,
        (Standard, "Div") => |node| node.apply(function::Div),
        (Standard, "Elu") => elementwise::elu,
        (Standard, "Equal") => |node| node.apply(Comparison::Equal),
        (Standard, "Erf") => |node| node.apply(function::Erf),
        (Standard, "Exp") => |node| node.apply(function::Exp),
        (Standard, "Expm1") => |node| node.apply(function::Expm1),
        (Standard, "Floor") => |node| node.apply(function::Floor),
        (Standard, "Gelu") => elementwise::gelu,
        (Standard, "Greater") => |node| node.apply(Comparison::Greater),
        (Standard, "GreaterOrEqual") => |node| node.apply(Comparison::GreaterOrEqual),
        (Standard, "HardSigmoid") => elementwise::hard_sigmoid,
        (Standard, "HardSwish") => |node| node.apply(function::HardSwish),
        (Standard, "IsInf") => elementwise::is_inf,
        (Standard, "IsNaN") => |node| node.apply(function::IsNan),
        (Standard, "LeakyRelu") => elementwise::leaky_relu,
        (Standard, "Less") => |node| node.apply(Comparison::Less),
        (Standard, "LessOrEqual") => |node| node.apply(Comparison::LessOrEqual),
        (Standard, "Log") => |node| node.apply(function::Log),
        (Standard, "Log1p") => |node| node.apply(function::Log1p),
        (Standard, "Max") => |node| elementwise::variadic(node, function::Max),
        (Standard, "Mean") => elementwise::mean,
        (Standard, "Min") => |node| elementwise::variadic(node, function::Min),
        (Standard, "Mish") => activations::mish,
        (Standard, "Mod") => elementwise::modulo,
        (Standard, "Mul") => |node| node.apply(function::Mul),
        (Standard, "Neg") => |node| node.apply(function::Neg),
        (Standard, "Not") => |node| node.apply(function::Not),
        (Standard, "Or") => |node| node.apply(function::Logical(Connective::Or)),
        (Standard, "PRelu") => elementwise::prelu,
        (Standard, "Pow") => |node| node.apply(function::Pow),
        (Standard, "QuantizeLinear") => qdq::quantize_linear,
        (Standard, "Reciprocal") => |node| node.apply(function::Reciprocal),
        (Standard, "Relu") => |node| node.apply(function::Relu),
        (Standard, "Round") => |node| node.apply(function::Round),
        (Standard, "Selu") => activations::selu,
        (Standard, "Shrink") => activations::shrink,
        (Standard, "Sigmoid") => |node| node.apply(function::Sigmoid),
        (Standard, "Sign") => |node| node.apply(function::Sign),
        (Standard, "Sin") => |node| node.apply(function::Sin),
        (Standard, "Sinh") => |node| node.apply(function::Sinh),
        (Standard, "Softplus") => |node| node.apply(function::Softplus),
        (Standard, "Softsign") => |node| node.apply(function::Softsign),
        (Standard, "Sqrt") => |node| node.apply(function::Sqrt),
        (Standard, "Sub") => |node| node.apply(function::Sub),
        (Standard, "Sum") => |node| elementwise::variadic(node, function::Add),
        (Standard, "Swish") => activations::swish,
        (Standard, "Tan") => |node| node.apply(function::Tan),
        (Standard, "Tanh") => |node| node.apply(function::Tanh),
        (Standard, "ThresholdedRelu") => activations::thresholded_relu,
        (Standard, "Where") => |node| node.apply(function::Where),
        (Standard, "Xor") => |node| node.apply(function::Logical(Connective::Xor)),
        (ChannelsLast, "BatchNormalization") => |node| elementwise::batch_normalization(node, -1),
        (Qonnx, "BipolarQuant") => qonnx::bipolar_quant,
        (Qonnx, "DebugMarker") => qonnx::debug_marker,
        (Qonnx, "FloatQuant") => qonnx::float_quant,
        (Qonnx, "MultiThreshold") => qonnx::multi_threshold,
        (Qonnx, "Quant" | "IntQuant") => qonnx::quant,
        (Qonnx, "QuantAvgPool2d") => qonnx::quant_avg_pool,
        (Qonnx, "Trunc") => qonnx::trunc,

        // Convolutions and matrix products.
        (Standard, "Conv") => linear::conv,
        (Standard, "ConvTranspose") => linear::conv_transpose,
        (Standard, "Gemm") => linear::gemm,
        (Standard, "MatMul") => |node| node.apply(MatMul),
        (ChannelsLast, "Conv") => linear::channels_last_conv,
        (Qonnx, "Im2Col") => linear::im2col,
        (Qonnx, "XnorPopcountMatMul") => linear::xnor_popcount_matmul,

        // Recurrent layers.
        (Standard, "GRU") => recurrent::gru,
        (Standard, "LSTM") => recurrent::lstm,
        (Standard, "RNN") => recurrent::rnn,
        (Microsoft, "DynamicQuantizeLSTM") => recurrent::quantized_lstm,
        (Qonnx, "QuantLSTMCell") => quant_lstm::quant_lstm_cell,

        // Operators on 8-bit codes.
        (Standard, "QLinearConv") => qlinear::conv,
        (Standard, "QLinearMatMul") => qlinear::matmul,
        (Microsoft, "DequantizeLinear") => qdq::dequantize_linear,
        (Microsoft, "QGemm") => qlinear::gemm,
        (Microsoft, "QLinearAdd") => qlinear::add,
        (Microsoft, "QLinearAveragePool") => |node| qlinear::unary(node, qlinear::average_pool),
        (Microsoft, "QLinearConcat") => qlinear::concat,
        (Microsoft, "QLinearGlobalAveragePool") => {
            |node| qlinear::unary(node, qlinear::global_average_pool)
        }
        (Microsoft, "QLinearLeakyRelu") => |node| qlinear::unary(node, elementwise::leaky_relu),
        (Microsoft, "QLinearMul") => qlinear::mul,
        (Microsoft, "QLinearSigmoid") => {
            |node| qlinear::unary(node, |node| node.apply(function::Sigmoid))
        }
        (Microsoft, "QLinearSoftmax") => |node| qlinear::unary(node, qlinear::softmax),
        (Microsoft, "QLinearWhere") => qlinear::choose,
        (Microsoft, "QuantizeLinear") => qdq::quantize_linear,

        // Dynamic int8, and weights in blocks.
        (Standard, "ConvInteger") => dynamic::conv,
        (Standard, "DynamicQuantizeLinear") => dynamic::quantize,
        (Standard, "MatMulInteger") => dynamic::matmul,
        (Microsoft, "DynamicQuantizeMatMul") => dynamic::quantize_and_matmul,
        (Microsoft, "GatherBlockQuantized") => block_quantized::gather_block_quantized,
        (Microsoft, "MatMulBnb4") => block_quantized::matmul_bnb4,
        (Microsoft, "MatMulIntegerToFloat") => dynamic::matmul_to_float,
        (Microsoft, "MatMulNBits") => block_quantized::matmul_nbits,

        // Attention, and what ONNX Runtime's optimizer makes of an encoder.
        (Standard, "Attention") => attention::standard,
        (Microsoft, "Attention") => attention::projected,
        (Microsoft, "EmbedLayerNormalization") => fused::embed_layer_normalization,
        (Microsoft, "FusedMatMul") => fused::matmul,
        (Microsoft, "MultiHeadAttention") => attention::multi_head,
        (Microsoft, "QAttention") => attention::quantized,
        (Microsoft, "QEmbedLayerNormalization") => fused::quantized_embed_layer_normalization,

        // Control flow.
        (Standard, "If") => control::branch,
        (Standard, "Loop") => control::repeat,

        // Detectors and speech.
        (Standard, "GridSample") => |node| node.with_channels_last(sampling::grid_sample),
        (Standard, "NonMaxSuppression") => sampling::non_max_suppression,
        (Standard, "NonZero") => |node| node.apply(NonZero),
        (Standard, "RoiAlign") => |node| node.with_channels_last(sampling::roi_align),
        (Standard, "STFT") => sampling::stft,

        // Random numbers.
        (Standard, "RandomNormal") => |node| random::of_shape(node, random::normal),
        (Standard, "RandomNormalLike") => random::normal_like,
        (Standard, "RandomUniform") => |node| random::of_shape(node, random::uniform),

        // Decoders.
        (Standard, "RMSNormalization" | "SimplifiedLayerNormalization") => {
            decoder::rms_normalization
        }
        (Standard, "RotaryEmbedding") => decoder::rotary_embedding,
        (Microsoft, "BiasGelu" | "Gelu") => |node| decoder::biased(node, function::Gelu),
        (Microsoft, "CausalConvWithState") => fused::causal_conv,
        (Microsoft, "FastGelu") => |node| decoder::biased(node, function::GeluTanh),
        (Microsoft, "GroupQueryAttention") => decoder::group_query_attention,
        (Microsoft, "RotaryEmbedding") => decoder::microsoft_rotary_embedding,
        (Microsoft, "SkipLayerNormalization") => decoder::skip_layer_normalization,
        (Microsoft, "SkipSimplifiedLayerNormalization") => decoder::skip_rms_normalization,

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
        (Standard, "Range") => shape::range,
        (Standard, "Reshape") => shape::reshape,
        (Standard, "Shape") => shape::shape_of,
        (Standard, "Size") => shape::size,
        (Standard, "Slice") => shape::slice,
        (Standard, "SpaceToDepth") => shape::space_to_depth,
        (Standard, "Split") => shape::split,
        (Standard, "Squeeze") => shape::squeeze,
        (Standard, "Tile") => |node| node.apply(Tile),
        (Standard, "Transpose") => shape::transpose,
        (Standard, "Trilu") => shape::trilu,
        (Standard, "Unsqueeze") => shape::unsqueeze,

        // Reads and writes by coordinates.
        (Standard, "GatherElements") => indexing::gather_elements,
        (Standard, "GatherND") => indexing::gather_nd,
        (Standard, "ScatterElements" | "Scatter") => indexing::scatter_elements,
        (Standard, "ScatterND") => indexing::scatter_nd,

        // Pools, reductions and resizes.
        (Standard, "ArgMax") => reduce::arg_max,
        (Standard, "ArgMin") => reduce::arg_min,
        (Standard, "AveragePool") => |node| node.with_channels_last(reduce::average_pool),
        (Standard, "CumSum") => reduce::cumulative_sum,
        (Standard, "GlobalAveragePool") => |node| reduce::global_pool(node, Reduction::Mean),
        (Standard, "GlobalMaxPool") => |node| reduce::global_pool(node, Reduction::Max),
        (Standard, "GroupNormalization") => group_norm::group_normalization,
        (Standard, "InstanceNormalization") => group_norm::instance_normalization,
        (Standard, "LRN") => |node| node.with_channels_last(reduce::lrn),
        (Standard, "LayerNormalization") => reduce::layer_normalization,
        (Standard, "LogSoftmax") => reduce::log_softmax,
        (Standard, "MaxPool") => |node| node.with_channels_last(reduce::max_pool),
        (ChannelsLast, "MaxPool") | (Qonnx, "MaxPoolNHWC") => reduce::max_pool,
        (Standard, "ReduceL1") => reduce::l1_norm,
        (Standard, "ReduceL2") => reduce::l2_norm,
        (Standard, "ReduceLogSum") => reduce::log_sum,
        (Standard, "ReduceLogSumExp") => reduce::log_sum_exp,
        (Standard, "ReduceMax") => |node| reduce::reduce(node, Reduction::Max),
        (Standard, "ReduceMean") => |node| reduce::reduce(node, Reduction::Mean),
        (Standard, "ReduceMin") => |node| reduce::reduce(node, Reduction::Min),
        (Standard, "ReduceProd") => |node| reduce::reduce(node, Reduction::Product),
        (Standard, "ReduceSum") => |node| reduce::reduce(node, Reduction::Sum),
        (Standard, "ReduceSumSquare") => reduce::sum_of_squares,
        (Standard, "Resize" | "Upsample") => |node| node.with_channels_last(resize::resize),
        (Standard, "Softmax") => reduce::softmax,
        (Standard, "TopK") => reduce::top_k,

        _ => return None,
    })
}

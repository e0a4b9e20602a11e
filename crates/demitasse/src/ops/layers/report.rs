//! How a layer runs, for `inspect`.

use demitasse_kernels::Method;

pub(crate) struct Report {
    pub kernel: &'static str,
    pub microkernel: Option<String>,
    pub weight_bits: Option<u32>,
    pub activation_bits: Option<u32>,
    pub why_float: Option<&'static str>,
}

impl Report {
    /// For a product of bytes whose kernel is chosen as it runs.
    pub(super) fn bytes() -> Self {
        Self {
            kernel: family(Method::Integer),
            microkernel: None,
            weight_bits: Some(8),
            activation_bits: Some(8),
            why_float: None,
        }
    }

    pub(super) fn float(why: WhyFloat) -> Self {
        let why_float = Some(why.describe());
        Self {
            kernel: family(Method::Float),
            microkernel: None,
            weight_bits: None,
            activation_bits: None,
            why_float,
        }
    }
}

pub(super) fn family(method: Method) -> &'static str {
    match method {
        Method::Lookup => "low-bit lookup",
        Method::Popcount => "low-bit popcount",
        Method::Integer | Method::Rounded => "integer",
        Method::Depthwise => "depthwise",
        Method::Float => "float",
    }
}

/// Why a layer does not run on an integer kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum WhyFloat {
    Variable,
    Weights,
    Input,
    Rounding,
    ChannelScales,
    Padding,
    Range,
}

impl WhyFloat {
    pub(super) fn describe(self) -> &'static str {
        match self {
            Self::Variable => "its weights are not packed ahead of time",
            Self::Weights => {
                "its weights are not 8-bit multiples of one step for each filter or block"
            }
            Self::Input => "its input is not known to lie on one grid of 256 levels or fewer",
            Self::Rounding => {
                "rounding its input needs one group, blocks and channels in multiples of 16, and \
                 evenly spaced values or a codebook of at most 16"
            }
            Self::ChannelScales => {
                "its input's scale differs between the channels that one filter reads"
            }
            Self::Padding => "its padding is not a multiple of its input's scale",
            Self::Range => "its codes or its sums are too large for the integer kernels",
        }
    }
}

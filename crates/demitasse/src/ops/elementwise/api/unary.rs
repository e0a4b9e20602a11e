//! Functions of one tensor.

use std::sync::Arc;

use super::call::{apply, apply_into};
use crate::error::{Result, bail, ensure};
use crate::ops::Operator;
use crate::ops::elementwise::{self as op, Function, Fused};
use crate::tensor::{Tensor, TensorView, TensorViewMut};

/// Each row is a free function with its settings, its variant of [`Unary`], and the operators that
/// compute it and its gradient.
macro_rules! unary {
    ($(
        $(#[$doc:meta])*
        $name:ident($($setting:ident),*) = $variant:ident $({ $($field:ident),+ })? => $function:expr $(, $gradient:expr)?;
    )+) => {
        /// A function of one tensor, whose result has the same type and shape.
        ///
        /// Each takes float32 and float64, unless it says otherwise. Integers wrap on overflow.
        /// Each is also a free function, such as [`sigmoid`], which is short for [`Self::apply`].
        ///
        /// ```
        /// use demitasse::{Tensor, Unary};
        ///
        /// let mut x = Tensor::new(&[3], vec![-1.0f32, 0.5, 9.0])?;
        /// Unary::ReluN { n: 6.0 }.apply_into(None, x.view_mut())?;
        /// assert_eq!(x.as_slice::<f32>()?, [0.0, 0.5, 6.0]);
        /// # Ok::<(), demitasse::Error>(())
        /// ```
        #[derive(Clone, Copy, Debug, PartialEq)]
        #[non_exhaustive]
        #[expect(missing_docs, reason = "a variant's formula explains its settings")]
        pub enum Unary {
            $($(#[$doc])* $variant $({ $($field: f32),+ })?,)+
        }

        impl Unary {
            fn with_function<R>(self, work: impl FnOnce(&dyn Function) -> R) -> R {
                match self {
                    $(Self::$variant $({ $($field),+ })? => work(&$function),)+
                }
            }

            /// The function and its gradient, if it has one.
            fn with_gradient(self) -> Option<[Arc<dyn Operator>; 2]> {
                match self {
                    $(Self::$variant $({ $($field),+ })? => unary!(@pair $function $(, $gradient)?),)+
                }
            }
        }

        $(
            $(#[$doc])*
            ///
            /// See [`Unary`] for the types, the gradient, and writing to existing memory.
            pub fn $name(x: TensorView $(, $setting: f32)*) -> Result<Tensor> {
                Unary::$variant { $($setting),* }.apply(x)
            }
        )+
    };
    (@pair $function:expr) => { None };
    (@pair $function:expr, $gradient:expr) => { Some([Arc::new($function), Arc::new($gradient)]) };
}

unary! {
    /// The absolute value. It takes integers too.
    abs() = Abs => op::Abs, op::AbsGradient;
    /// `-x`. It takes integers too.
    negative() = Negative => op::Neg, op::NegGradient;
    /// -1, 0 or 1, with 0 for NaN. It takes integers too, and has no gradient.
    sign() = Sign => op::Sign;
    /// The opposite of each bool. It takes no other type, and has no gradient.
    logical_not() = LogicalNot => op::Not;
    /// `x²`. It takes integers too.
    square() = Square => op::Square, op::SquareGradient;
    /// `x³`. It takes integers too.
    cube() = Cube => op::Cube, op::CubeGradient;
    /// The square root.
    sqrt() = Sqrt => op::Sqrt, op::SqrtGradient;
    /// `1 / sqrt(x)`.
    rsqrt() = Rsqrt => op::Rsqrt, op::RsqrtGradient;
    /// The cube root.
    cbrt() = Cbrt => op::Cbrt, op::CbrtGradient;
    /// `1 / x`.
    reciprocal() = Reciprocal => op::Reciprocal, op::ReciprocalGradient;
    /// e to the power of `x`.
    exp() = Exp => op::Exp, op::ExpGradient;
    /// The natural logarithm.
    log() = Log => op::Log, op::LogGradient;
    /// `log(1 + x)`, accurate near 0.
    log1p() = Log1p => op::Log1p, op::Log1pGradient;
    /// The sine.
    sin() = Sin => op::Sin, op::SinGradient;
    /// The cosine.
    cos() = Cos => op::Cos, op::CosGradient;
    /// The tangent.
    tan() = Tan => op::Tan, op::TanGradient;
    /// The inverse sine.
    arcsin() = Arcsin => op::Asin, op::AsinGradient;
    /// The inverse cosine.
    arccos() = Arccos => op::Acos, op::AcosGradient;
    /// The inverse tangent.
    arctan() = Arctan => op::Atan, op::AtanGradient;
    /// The hyperbolic sine.
    sinh() = Sinh => op::Sinh, op::SinhGradient;
    /// The hyperbolic cosine.
    cosh() = Cosh => op::Cosh, op::CoshGradient;
    /// The hyperbolic tangent.
    tanh() = Tanh => op::Tanh, op::TanhGradient;
    /// The error function.
    erf() = Erf => op::Erf, op::ErfGradient;
    /// `1 / (1 + exp(-x))`.
    sigmoid() = Sigmoid => op::Sigmoid, op::SigmoidGradient;
    /// `x / (1 + abs(x))`.
    softsign() = Softsign => op::Softsign, op::SoftsignGradient;
    /// `x * sigmoid(x)`.
    swish() = Swish => op::Swish, op::SwishGradient;
    /// `max(x, 0)`, which keeps NaN. It takes integers too.
    relu() = Relu => op::Relu, op::ReluGradient;
    /// `x` clamped from 0 to `n`, which keeps NaN.
    relu_n(n) = ReluN { n } => op::ReluN { n }, op::ReluNGradient { n };
    /// `alpha * (exp(x) - 1)` where `x` is negative, and elsewhere `x`.
    elu(alpha) = Elu { alpha } => op::Elu { alpha }, op::EluGradient { alpha };
    /// `alpha * x + beta` clamped from 0 to 1, which keeps NaN.
    hard_sigmoid(alpha, beta) = HardSigmoid { alpha, beta } =>
        op::HardSigmoid { alpha, beta }, op::HardSigmoidGradient { alpha, beta };
}

impl Unary {
    /// Applies the function to each element of `x`.
    pub fn apply(self, x: TensorView) -> Result<Tensor> {
        self.with_function(|function| apply(function, &[x]))
    }

    /// Like [`Self::apply`], into `out`, which must have the result's type and shape. If `x` is
    /// `None`, the operand is `out` itself. A refused call leaves `out` as it was.
    pub fn apply_into<'a>(
        self,
        x: impl Into<Option<TensorView<'a>>>,
        out: TensorViewMut,
    ) -> Result<()> {
        self.apply_to(x.into(), out)
    }

    /// The gradient of `x`, from `grad`, the gradient of the result. They have one type and shape.
    pub fn grad(self, grad: TensorView, x: TensorView) -> Result<Tensor> {
        let Some([function, gradient]) = self.with_gradient() else {
            bail!(Unsupported, "{self:?} has no gradient");
        };
        ensure!(
            grad.shape() == x.shape(),
            Value,
            "grad has shape {:?}, but must have that of x, {:?}",
            grad.shape(),
            x.shape()
        );
        let operations =
            [(function, [1][..].into(), x.dtype()), (gradient, [0, 1, 2][..].into(), x.dtype())];
        apply(&Fused::new(2, operations), &[grad, x])
    }

    fn apply_to(self, x: Option<TensorView>, out: TensorViewMut) -> Result<()> {
        self.with_function(|function| apply_into(function, [x], out))
    }
}

#[cfg(test)]
mod tests {
    use super::Unary::*;
    use super::*;

    #[test]
    fn gradients_match_finite_differences() {
        const STEP: f64 = 1e-6;
        let settled = [ReluN { n: 0.5 }, Elu { alpha: 1.5 }, HardSigmoid { alpha: 0.9, beta: 0.4 }];
        let algebraic =
            [Abs, Negative, Square, Cube, Sqrt, Rsqrt, Cbrt, Reciprocal, Softsign, Relu];
        let circular = [Sin, Cos, Tan, Arcsin, Arccos, Arctan];
        let exponential = [Exp, Log, Log1p, Sinh, Cosh, Tanh, Erf, Sigmoid, Swish];
        for function in [&settled[..], &algebraic, &circular, &exponential].concat() {
            let number = |result: Result<Tensor>| result.unwrap().as_slice::<f64>().unwrap()[0];
            let at = |x: f64| number(function.apply(Tensor::scalar(x).view()));
            for x in [-0.8, -0.3, 0.2, 0.7].into_iter().filter(|&x| !at(x).is_nan()) {
                let expected = 3.0 * (at(x + STEP) - at(x - STEP)) / (2.0 * STEP);
                let actual =
                    number(function.grad(Tensor::scalar(3.0).view(), Tensor::scalar(x).view()));
                assert!(
                    (actual - expected).abs() < 1e-6,
                    "{function:?} at {x}: {actual}, not {expected}"
                );
            }
        }
    }

    #[test]
    fn a_gradient_is_not_broadcast() {
        let (one, two) = (Tensor::scalar(1f32), Tensor::vector(vec![1f32; 2]));
        assert!(Exp.grad(one.view(), two.view()).is_err());
        assert!(Sign.grad(one.view(), one.view()).is_err());
    }
}

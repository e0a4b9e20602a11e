//! Functions of one operand, each with its gradient.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use demitasse_kernels as kernels;

use super::formula::formula;
use super::{Number, clamp};

formula!(
    Abs, numbers, |x| if x <= T::ZERO { T::ZERO.minus(x) } else { x },
    gradient: AbsGradient |dy, x, _| dy.times(x.sign())
);
formula!(
    Neg, numbers, |x| x.negated(),
    kind: Neg,
    monotone: |_, dtype| dtype.is_float(),
    gradient: NegGradient |dy, _, _| dy.negated()
);
formula!(Sign, numbers, |x| x.sign(), kind: Rounding, monotone: |_, _| true);
formula!(Scale { factor }, floats, |x| x * factor, monotone: |_, _| true);
formula!(DivideBy { divisor }, floats, |x| x / divisor, monotone: |_, _| true);

formula!(Affine { alpha, beta }, floats, |x| alpha * x + beta);
formula!(FiniteOrZero, floats, |x| if x.is_finite() { x } else { 0.0 });

formula!(Ceil, floats, |x| x.ceil(), kind: Rounding, monotone: |_, _| true);
formula!(Floor, floats, |x| x.floor(), kind: Rounding, monotone: |_, _| true);
formula!(Round, floats, |x| x.round_ties_even(), kind: Rounding, monotone: |_, _| true);

// Powers and logarithms.

formula!(Square, numbers, |x| x.times(x), gradient: SquareGradient |dy, x, _| dy.plus(dy).times(x));
formula!(
    Cube, numbers, |x| x.times(x).times(x),
    gradient: CubeGradient |dy, x, _| dy.times(x).times(x).times(3 as T)
);
formula!(Sqrt, floats, |x| x.sqrt(), kind: Sqrt, gradient: SqrtGradient |dy, _, y| 0.5 * dy / y);
formula!(Rsqrt, floats, |x| x.sqrt().recip(), gradient: RsqrtGradient |dy, _, y| -0.5 * dy * y * y * y);
formula!(Cbrt, floats, |x| x.cbrt(), gradient: CbrtGradient |dy, _, y| dy / (3.0 * y * y));
formula!(Reciprocal, floats, |x| x.recip(), gradient: ReciprocalGradient |dy, _, y| -dy * y * y);
formula!(Exp, floats, |x| x.exp(), float32: kernels::exp, gradient: ExpGradient |dy, _, y| dy * y);
formula!(Expm1, floats, |x| x.exp_m1());
formula!(Log, floats, |x| x.ln(), float32: kernels::log, gradient: LogGradient |dy, x, _| dy / x);
formula!(Log1p, floats, |x| x.ln_1p(), gradient: Log1pGradient |dy, x, _| dy / (1.0 + x));

// Circular and hyperbolic functions.

formula!(Sin, floats, |x| x.sin(), gradient: SinGradient |dy, x, _| dy * x.cos());
formula!(Cos, floats, |x| x.cos(), gradient: CosGradient |dy, x, _| -dy * x.sin());
formula!(Tan, floats, |x| x.tan(), gradient: TanGradient |dy, x, _| dy / x.cos().powi(2));
formula!(Asin, floats, |x| x.asin(), gradient: AsinGradient |dy, x, _| dy / ((1.0 - x) * (1.0 + x)).sqrt());
formula!(Acos, floats, |x| x.acos(), gradient: AcosGradient |dy, x, _| -dy / ((1.0 - x) * (1.0 + x)).sqrt());
formula!(Atan, floats, |x| x.atan(), gradient: AtanGradient |dy, x, _| dy / (1.0 + x * x));
formula!(Sinh, floats, |x| x.sinh(), gradient: SinhGradient |dy, x, _| dy * x.cosh());
formula!(Cosh, floats, |x| x.cosh(), gradient: CoshGradient |dy, x, _| dy * x.sinh());
formula!(Asinh, floats, |x| libm::Libm::<T>::asinh(x));
formula!(Acosh, floats, |x| if x < 1.0 { T::NAN } else { libm::Libm::<T>::acosh(x) });
formula!(Atanh, floats, |x| libm::Libm::<T>::atanh(x));
formula!(
    Tanh, floats, |x| x.tanh(),
    float32: kernels::tanh,
    gradient: TanhGradient |dy, _, y| dy * (1.0 - y * y)
);

// Activations.

formula!(
    Relu, numbers, |x| if x < T::ZERO { T::ZERO } else { x },
    kind: Relu,
    monotone: |_, _| true,
    gradient: ReluGradient |dy, _, y| if y > T::ZERO { dy } else { T::ZERO }
);
formula!(
    ReluN { n }, floats, |x| clamp(x, 0.0, n),
    monotone: |_, _| true,
    gradient: ReluNGradient |dy, _, y| if 0.0 < y && y < n { dy } else { 0.0 }
);
formula!(
    LeakyRelu { alpha }, floats, |x| if x < 0.0 { alpha * x } else { x },
    kind: LeakyRelu(alpha),
    monotone: |this, _| this.alpha >= 0.0
);
formula!(
    Elu { alpha }, floats, |x| if x < 0.0 { alpha * x.exp_m1() } else { x },
    float32: kernels::elu,
    gradient: EluGradient |dy, x, y| if x < 0.0 { dy * (y + alpha) } else { dy }
);
formula!(Celu { alpha }, floats, |x| if x < 0.0 { alpha * (x / alpha).exp_m1() } else { x });
formula!(ThresholdedRelu { alpha }, floats, |x| if x > alpha { x } else { 0.0 });
formula!(Shrink { threshold, bias }, floats, |x| if x < -threshold {
    x + bias
} else if x > threshold {
    x - bias
} else {
    0.0
});
formula!(
    /// `ln(1 + exp(x))`, in a form whose power cannot overflow.
    Softplus, floats, |x| x.max(0.0) + (-x.abs()).exp().ln_1p()
);
formula!(ScaledTanh { alpha, beta }, floats, |x| alpha * (beta * x).tanh());
formula!(
    Sigmoid, floats, |x| 1.0 / (1.0 + (-x).exp()),
    float32: kernels::sigmoid,
    gradient: SigmoidGradient |dy, _, y| dy * y * (1.0 - y)
);
formula!(
    HardSigmoid { alpha, beta }, floats, |x| clamp(alpha * x + beta, 0.0, 1.0),
    monotone: |_, _| true,
    gradient: HardSigmoidGradient |dy, _, y| if 0.0 < y && y < 1.0 { dy * alpha } else { 0.0 }
);
formula!(
    Softsign, floats, |x| x / (1.0 + x.abs()),
    gradient: SoftsignGradient |dy, x, _| dy / (1.0 + x.abs()).powi(2)
);
formula!(
    Swish, floats, |x| x / (1.0 + (-x).exp()),
    float32: kernels::swish,
    gradient: SwishGradient |dy, x, y| dy * (y + (1.0 - y) / (1.0 + (-x).exp()))
);
formula!(HardSwish, floats, |x| x * clamp(x * (1.0 / 6.0) + 0.5, 0.0, 1.0));
formula!(
    Erf, floats, |x| libm::Libm::<T>::erf(x),
    kind: Erf,
    float32: kernels::erf,
    gradient: ErfGradient |dy, x, _| dy * FRAC_2_SQRT_PI as T * (-x * x).exp()
);
formula!(
    Gelu, floats, |x| 0.5 * x * libm::Libm::<T>::erfc(-x * FRAC_1_SQRT_2 as T),
    float32: kernels::gelu
);
formula!(
    /// [`Gelu`] as exporters spell it, whose sum cancels for negative numbers. That allows a quicker kernel.
    GeluByErf, floats, |x| 0.5 * x * (1.0 + libm::Libm::<T>::erf(x * FRAC_1_SQRT_2 as T)),
    float32: kernels::fused_gelu
);
formula!(
    /// The usual approximation of [`Gelu`] by a hyperbolic tangent.
    GeluTanh, floats,
    |x| 0.5 * x * (1.0 + ((FRAC_2_SQRT_PI * FRAC_1_SQRT_2) as T * (x + 0.044_715 * x * x * x)).tanh()),
    float32: kernels::gelu_tanh
);

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ops::elementwise::Function;
    use crate::ops::elementwise::testing::{apply, assert_floats};
    use crate::tensor::{DType, Tensor};

    const NAN: f32 = f32::NAN;

    #[test]
    fn floats_keep_their_nans_and_signed_zeros() {
        let x: &[f32] = &[-2.5, 0.0, 1.5, NAN];
        assert_floats(&Abs, &[x], &[2.5, 0.0, 1.5, NAN]);
        assert_floats(&Abs, &[&[-0.0]], &[0.0]);
        assert_floats(&Neg, &[x], &[2.5, -0.0, -1.5, NAN]);
        assert_floats(&Sign, &[x], &[-1.0, 0.0, 1.0, 0.0]);
        assert_floats(&Round, &[x], &[-2.0, 0.0, 2.0, NAN]);
        assert_floats(&Relu, &[x], &[0.0, 0.0, 1.5, NAN]);
        assert_floats(&LeakyRelu { alpha: 0.5 }, &[x], &[-1.25, 0.0, 1.5, NAN]);
        assert_floats(&HardSigmoid { alpha: 0.25, beta: 0.5 }, &[x], &[0.0, 0.5, 0.875, NAN]);
    }

    #[test]
    fn integers_wrap() {
        let x = [Tensor::vector(vec![i8::MIN, -3, 4])];
        assert_eq!(apply::<i8>(&Abs, &x).unwrap(), [i8::MIN, 3, 4]);
        assert_eq!(apply::<i8>(&Neg, &x).unwrap(), [i8::MIN, 3, -4]);
        assert_eq!(apply::<i8>(&Sign, &x).unwrap(), [-1, -1, 1]);
        assert!(apply::<i8>(&Exp, &x).is_err());
    }

    #[test]
    fn a_negative_slope_is_not_monotone() {
        assert!(LeakyRelu { alpha: 0.1 }.is_monotone_in(0, DType::F32));
        assert!(!LeakyRelu { alpha: -0.1 }.is_monotone_in(0, DType::F32));
    }
}

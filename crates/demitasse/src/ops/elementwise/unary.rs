//! Functions of one operand.

use demitasse_kernels::{self as kernels, Isa, map1};

use super::{Class, Function, Number, Tile, TileMut, clamp};
use crate::error::Result;
use crate::tensor::{DType, match_dtype};

/// Defines a function from its name, its `f32` settings if any, its class of types and its formula,
/// in which `T` is the element type. Two clauses may follow, in this order: `float32` names a kernel
/// that replaces the formula for that type, and `monotone` says when the function is so.
macro_rules! unary {
    (@class floats) => { Class::Floats };
    (@class numbers) => { Class::Numbers };
    (@struct $(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Debug)]
        pub(crate) struct $name;
    };
    (@struct $(#[$doc:meta])* $name:ident $($setting:ident)+) => {
        $(#[$doc])*
        #[derive(Debug)]
        pub(crate) struct $name { $(pub $setting: f32),+ }
    };
    (
        $(#[$doc:meta])* $name:ident $({ $($setting:ident),+ })?, $class:ident, |$x:ident| $formula:expr
        $(, float32: $kernel:path)?
        $(, monotone: |$this:pat_param, $dtype:pat_param| $is_monotone:expr)?
    ) => {
        unary!(@struct $(#[$doc])* $name $($($setting)+)?);

        impl Function for $name {
            fn result_type(&self, operands: &[DType]) -> Result<DType> {
                unary!(@class $class).common_type(1, operands)
            }

            #[allow(clippy::absurd_extreme_comparisons, reason = "only some of the types are unsigned")]
            fn apply(&self, isa: Isa, operands: &[Tile], out: TileMut) {
                let x = operands[0];
                $(if x.dtype == DType::F32 {
                    return $kernel(x.values(), out.values());
                })?
                match_dtype!(x.dtype, T in $class => {
                    $($(let $setting = T::from(self.$setting);)+)?
                    map1(isa, x.values(), out.values(), move |$x: T| -> T { $formula })
                });
            }

            $(fn is_monotone_in(&self, _operand: usize, $dtype: DType) -> bool {
                let $this = self;
                $is_monotone
            })?
        }
    };
}

unary!(Abs, numbers, |x| if x <= T::ZERO { T::ZERO.minus(x) } else { x });
unary!(
    /// A product, because `0 - x` would give the wrong zero.
    Neg, numbers, |x| x.times(T::ZERO.minus(T::from(true))), monotone: |_, dtype| dtype.is_float()
);
unary!(
    /// -1, 0 or 1. NaN gives 0.
    Sign, numbers, |x| T::from(x > T::ZERO).minus(T::from(x < T::ZERO)), monotone: |_, _| true
);

unary!(Ceil, floats, |x| x.ceil(), monotone: |_, _| true);
unary!(Floor, floats, |x| x.floor(), monotone: |_, _| true);
unary!(Round, floats, |x| x.round_ties_even(), monotone: |_, _| true);

unary!(Exp, floats, |x| x.exp(), float32: kernels::exp);
unary!(Log, floats, |x| x.ln());
unary!(Reciprocal, floats, |x| x.recip());
unary!(Sqrt, floats, |x| x.sqrt());

unary!(Relu, numbers, |x| if x < T::ZERO { T::ZERO } else { x }, monotone: |_, _| true);
unary!(
    LeakyRelu { alpha }, floats, |x| if x < 0.0 { alpha * x } else { x },
    monotone: |this, _| this.alpha >= 0.0
);
unary!(
    HardSigmoid { alpha, beta }, floats, |x| clamp(alpha * x + beta, 0.0, 1.0),
    monotone: |_, _| true
);
unary!(Sigmoid, floats, |x| 1.0 / (1.0 + (-x).exp()), float32: kernels::sigmoid);
unary!(Tanh, floats, |x| x.tanh(), float32: kernels::tanh);

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ops::elementwise::testing::{apply, assert_floats};
    use crate::tensor::Tensor;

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

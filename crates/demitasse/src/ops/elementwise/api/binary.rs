//! Functions of two tensors.

use demitasse_kernels::Isa;

use super::call::{apply, apply_into, as_operands};
use crate::context::Context;
use crate::error::{Result, bail, ensure};
use crate::ops::elementwise::Connective::{And, Or, Xor};
use crate::ops::elementwise::{self as op, BinaryGradient, Comparison, Function, SumLike};
use crate::ops::{List, Operator, check_out, evaluate_one};
use crate::tensor::{DType, Tensor, TensorView, TensorViewMut, byte_count};

/// Each row is a free function, its variant of [`Binary`] and the operator that computes it, and
/// then the same for its gradient.
macro_rules! binary {
    ($(
        $(#[$doc:meta])*
        $name:ident = $variant:ident => $function:expr $(, $grad:ident => $gradient:expr)?;
    )+) => {
        /// A function of two tensors, which broadcast by NumPy's rules. Neither is expanded in memory.
        ///
        /// The operands are of one type, and nothing is promoted. Arithmetic takes integers, which
        /// wrap on overflow, float32 and float64. Comparisons take bool too, and give bool. Each is
        /// also a free function, such as [`add`], which is short for [`Self::apply`].
        ///
        /// ```
        /// use demitasse::{Binary, Tensor, TensorView};
        ///
        /// let mut x = Tensor::new(&[2, 2], vec![1, 2, 3, 4])?;
        /// let bias = TensorView::new(&[2], &[10, 20])?;
        /// Binary::Add.apply_into(None, bias, x.view_mut())?;
        /// assert_eq!(x.as_slice::<i32>()?, [11, 22, 13, 24]);
        ///
        /// let (_, bias_grad) = demitasse::add_grad(x.view(), x.view(), bias)?;
        /// assert_eq!(bias_grad.as_slice::<i32>()?, [24, 46]);
        /// # Ok::<(), demitasse::Error>(())
        /// ```
        #[derive(Clone, Copy, Debug, PartialEq)]
        #[non_exhaustive]
        pub enum Binary {
            $($(#[$doc])* $variant,)+
        }

        impl Binary {
            fn function(self) -> &'static dyn Function {
                match self {
                    $(Self::$variant => &$function,)+
                }
            }

            fn gradient(self) -> Result<BinaryGradient> {
                match self {
                    $($(Self::$variant => Ok($gradient),)?)+
                    _ => bail!(Unsupported, "{self:?} has no gradient"),
                }
            }
        }

        $(
            $(#[$doc])*
            ///
            /// See [`Binary`] for the types, broadcasting, and writing to existing memory.
            pub fn $name(a: TensorView, b: TensorView) -> Result<Tensor> {
                Binary::$variant.apply(a, b)
            }

            $(
                #[doc = concat!("The gradients of `a` and `b` in [`", stringify!($name), "`]. See [`Binary::grad`].")]
                pub fn $grad(grad: TensorView, a: TensorView, b: TensorView) -> Result<(Tensor, Tensor)> {
                    Binary::$variant.grad(grad, a, b)
                }
            )?
        )+
    };
}

binary! {
    /// `a + b`.
    add = Add => op::Add, add_grad => BinaryGradient::Add;
    /// `a - b`.
    subtract = Subtract => op::Sub, subtract_grad => BinaryGradient::Sub;
    /// `a * b`.
    multiply = Multiply => op::Mul, multiply_grad => BinaryGradient::Mul;
    /// `a / b`. Integers round toward zero, and are refused if `b` is 0 or the quotient overflows.
    divide = Divide => op::Div, divide_grad => BinaryGradient::Div;
    /// `a` to the power of `b`. For integers, the fraction that a negative `b` gives rounds toward zero.
    power = Power => PowOfOneType, power_grad => BinaryGradient::Pow;
    /// `a == b`.
    equal = Equal => Comparison::Equal;
    /// `a != b`.
    not_equal = NotEqual => Comparison::NotEqual;
    /// `a < b`.
    less = Less => Comparison::Less;
    /// `a <= b`.
    less_equal = LessEqual => Comparison::LessOrEqual;
    /// `a > b`.
    greater = Greater => Comparison::Greater;
    /// `a >= b`.
    greater_equal = GreaterEqual => Comparison::GreaterOrEqual;
    /// Whether both bools are true.
    logical_and = LogicalAnd => op::Logical(And);
    /// Whether either bool is true.
    logical_or = LogicalOr => op::Logical(Or);
    /// Whether exactly one of the bools is true.
    logical_xor = LogicalXor => op::Logical(Xor);
    /// `a & b`, for integers and bools.
    bitwise_and = BitwiseAnd => op::Bitwise(And);
    /// `a | b`, for integers and bools.
    bitwise_or = BitwiseOr => op::Bitwise(Or);
    /// `a ^ b`, for integers and bools.
    bitwise_xor = BitwiseXor => op::Bitwise(Xor);
}

/// Models may mix the types of a power. Here, an integer's square root would be cut off unasked.
#[derive(Debug)]
struct PowOfOneType;

impl Function for PowOfOneType {
    fn result_type(&self, operands: &[DType]) -> Result<DType> {
        op::Class::Numbers.common_type(2, operands)
    }

    fn apply(&self, isa: Isa, operands: &[op::Tile], out: op::TileMut) {
        op::Pow.apply(isa, operands, out);
    }
}

impl Binary {
    /// Applies the function to each pair of elements.
    pub fn apply(self, a: TensorView, b: TensorView) -> Result<Tensor> {
        apply(self.function(), &[a, b])
    }

    /// The type and the shape of the result.
    pub fn output(self, a: TensorView, b: TensorView) -> Result<(DType, Vec<usize>)> {
        let result = op::result_of(self.function(), &as_operands(&[a, b]))?;
        byte_count(result.dtype, &result.shape)?;
        Ok((result.dtype, result.shape.into_vec()))
    }

    /// Like [`Self::apply`], into `out`, which must have the result's type and shape. An operand
    /// that is `None` is `out` itself. A refused call leaves `out` as it was.
    pub fn apply_into<'a, 'b>(
        self,
        a: impl Into<Option<TensorView<'a>>>,
        b: impl Into<Option<TensorView<'b>>>,
        out: TensorViewMut,
    ) -> Result<()> {
        apply_into(self.function(), [a.into(), b.into()], out)
    }

    /// The gradients of `a` and `b`, from `grad`, the gradient of the result.
    ///
    /// Each has its operand's shape, and is summed over the axes along which that was stretched.
    /// All three tensors are of one type: float32, float64, or, except for a power, int32 or int64.
    /// Only arithmetic has gradients.
    pub fn grad(self, grad: TensorView, a: TensorView, b: TensorView) -> Result<(Tensor, Tensor)> {
        let mut a_grad = Tensor::zeros(a.dtype(), a.shape())?;
        let mut b_grad = Tensor::zeros(b.dtype(), b.shape())?;
        self.grad_into(grad, a, b, a_grad.view_mut(), b_grad.view_mut())?;
        Ok((a_grad, b_grad))
    }

    /// Like [`Self::grad`], into tensors that have the operands' type and shapes. A gradient that
    /// is `None` is not computed.
    pub fn grad_into<'a, 'b>(
        self,
        grad: TensorView,
        a: TensorView,
        b: TensorView,
        a_grad: impl Into<Option<TensorViewMut<'a>>>,
        b_grad: impl Into<Option<TensorViewMut<'b>>>,
    ) -> Result<()> {
        self.write_gradients([grad, a, b], [a_grad.into(), b_grad.into()])
    }

    fn write_gradients(
        self,
        inputs: [TensorView; 3],
        outputs: [Option<TensorViewMut>; 2],
    ) -> Result<()> {
        let ([grad, a, b], gradient) = (inputs, self.gradient()?);
        let shape = op::broadcast_shapes([a.shape(), b.shape()])?;
        ensure!(
            *grad.shape() == *shape,
            Value,
            "grad has shape {:?}, but must have that of the result, {shape:?}",
            grad.shape()
        );
        for (out, expected) in outputs.iter().zip(gradient.infer(&as_operands(&inputs))?) {
            out.as_ref().map(|out| check_out(out, &expected)).transpose()?;
        }
        let is_wanted = outputs.each_ref().map(Option::is_some);
        let mut outputs: List<_> = outputs.into_iter().flatten().collect();
        gradient.run_for(Context::current()?, &inputs, is_wanted, &mut outputs)
    }
}

/// Sums `x` down to the shape of `like`, which must broadcast to that of `x`, and whose values are
/// not read. `x` is float32, float64, int32 or int64.
///
/// ```
/// use demitasse::{TensorView, sum_like};
///
/// let x = TensorView::new(&[2, 3], &[1, 2, 3, 4, 5, 6])?;
/// let sums = sum_like(x, TensorView::new(&[2, 1], &[0, 0])?)?;
/// assert_eq!(sums.as_slice::<i32>()?, [6, 15]);
/// # Ok::<(), demitasse::Error>(())
/// ```
pub fn sum_like(x: TensorView, like: TensorView) -> Result<Tensor> {
    evaluate_one(Context::current()?, &SumLike, &[x, like])
}

#[cfg(test)]
mod tests {
    use super::Binary::*;
    use super::*;

    #[test]
    fn gradients_match_finite_differences() {
        const STEP: f64 = 1e-6;
        let (shapes, values) = ([&[2, 1][..], &[3]], [vec![0.7, 1.9], vec![1.2, -0.4, 2.0]]);
        let weights = [0.5, -1.0, 2.0, 3.0, 0.25, -0.75];
        let grad = TensorView::new(&[2, 3], &weights).unwrap();
        let tensors = |values: &[Vec<f64>; 2]| {
            [0, 1].map(|side| Tensor::new(shapes[side], values[side].clone()).unwrap())
        };
        for function in [Add, Subtract, Multiply, Divide, Power] {
            let loss = |side: usize, at: usize, step: f64| -> f64 {
                let mut moved = values.clone();
                moved[side][at] += step;
                let [a, b] = tensors(&moved);
                let result = function.apply(a.view(), b.view()).unwrap();
                result
                    .as_slice::<f64>()
                    .unwrap()
                    .iter()
                    .zip(weights)
                    .map(|(y, weight)| y * weight)
                    .sum()
            };
            let [a, b] = tensors(&values);
            let gradients: [Tensor; 2] = function.grad(grad, a.view(), b.view()).unwrap().into();
            for (side, gradient) in gradients.iter().enumerate() {
                assert_eq!(gradient.shape(), shapes[side]);
                for (at, actual) in gradient.as_slice::<f64>().unwrap().iter().enumerate() {
                    let expected = (loss(side, at, STEP) - loss(side, at, -STEP)) / (2.0 * STEP);
                    assert!(
                        (actual - expected).abs() < 1e-6,
                        "{function:?}: {actual}, not {expected}"
                    );
                }
            }
        }
    }

    #[test]
    fn either_operand_or_both_may_be_the_output() {
        let (mut x, five) = (Tensor::vector((0..3000).collect::<Vec<i32>>()), Tensor::scalar(5));
        Subtract.apply_into(five.view(), None, x.view_mut()).unwrap();
        Multiply.apply_into(None, None, x.view_mut()).unwrap();
        Subtract.apply_into(None, five.view(), x.view_mut()).unwrap();
        assert!(
            x.as_slice::<i32>()
                .unwrap()
                .iter()
                .copied()
                .eq((0..3000).map(|i| (5 - i) * (5 - i) - 5))
        );
    }

    #[test]
    fn a_refused_call_writes_nothing() {
        let mut x = Tensor::vector(vec![4, 0]);
        assert!(Divide.apply_into(None, None, x.view_mut()).is_err());
        assert!(Less.apply_into(None, None, x.view_mut()).is_err());
        assert!(
            Add.apply_into(None, Tensor::new(&[1, 2], vec![1, 1]).unwrap().view(), x.view_mut())
                .is_err()
        );
        assert_eq!(x.as_slice::<i32>().unwrap(), [4, 0]);
    }
}

//! The gradients of arithmetic, with respect to both operands at once.

use super::formula::formula;
use super::sum::{Term, sum_terms};
use super::{Class, Div, Function, Mul, Neg, Number, broadcast_shapes};
use crate::context::Context;
use crate::error::{Result, ensure};
use crate::ops::{List, Operand, Operator};
use crate::tensor::{DType, TensorType, TensorView, TensorViewMut};

/// Inputs: the result's gradient, `a` and `b`. Outputs: the gradients of `a` and of `b`.
///
/// The result's gradient may have any shape of the right size. For integers, each term is rounded
/// before it is summed.
#[derive(Clone, Copy, Debug)]
pub(crate) enum BinaryGradient {
    Add,
    Sub,
    Mul,
    Div,
    /// Takes the quotient as a fourth input, and then reads only the shape of `a`.
    DivGivenResult,
    Pow,
}

formula!(DivisorTerm, numbers, |dc, a, b| divisor_term(dc, a.over(b), b));
formula!(DivisorTermGivenResult, numbers, |dc, c, b| divisor_term(dc, c, b));
formula!(
    /// The special case keeps 0 · 0^-1 from being NaN.
    BaseTerm, floats, |dc, a, b| if b == 0.0 { 0.0 } else { dc * b * a.powf(b - 1.0) }
);
formula!(
    /// The special case keeps 0^b · ln 0 from being NaN.
    ExponentTerm, floats, |dc, a, b| if a == 0.0 && b >= 0.0 { 0.0 } else { dc * a.powf(b) * a.ln() }
);

#[inline(always)]
fn divisor_term<T: Number>(dc: T, c: T, b: T) -> T {
    dc.negated().times(c).over(b)
}

impl BinaryGradient {
    /// Like `run`, with an output for only the gradients that are wanted.
    pub(super) fn run_for(
        self,
        cx: Context,
        inputs: &[TensorView],
        is_wanted: [bool; 2],
        outputs: &mut [TensorViewMut],
    ) -> Result<()> {
        let shape = broadcast_shapes([inputs[1].shape(), inputs[2].shape()])?;
        let mut operands: List<TensorView> = inputs.into();
        // The gradient and any quotient are read in the result's shape.
        for given in operands.iter_mut().step_by(3) {
            *given = TensorView::from_bytes(given.dtype(), &shape, given.as_bytes())?;
        }
        match self {
            // Their terms do not read the operands, which then need not be stretched.
            Self::Add | Self::Sub => operands.truncate(1),
            Self::Div | Self::DivGivenResult if Div.is_partial(inputs[0].dtype()) => {
                Div.check(cx, &[operands[0], operands[2]])?;
            }
            _ => {}
        }
        let terms = self.terms().into_iter().zip(is_wanted).filter(|&(_, is_wanted)| is_wanted);
        sum_terms(cx, &operands, &shape, &terms.map(|(term, _)| term).collect::<List<_>>(), outputs)
    }

    fn terms(self) -> [Term; 2] {
        use Term::{FirstOperand, Of};

        match self {
            Self::Add => [FirstOperand, FirstOperand],
            Self::Sub => [FirstOperand, Of(&Neg, &[0])],
            Self::Mul => [Of(&Mul, &[0, 2]), Of(&Mul, &[0, 1])],
            Self::Div => [Of(&Div, &[0, 2]), Of(&DivisorTerm, &[0, 1, 2])],
            Self::DivGivenResult => [Of(&Div, &[0, 2]), Of(&DivisorTermGivenResult, &[0, 3, 2])],
            Self::Pow => [Of(&BaseTerm, &[0, 1, 2]), Of(&ExponentTerm, &[0, 1, 2])],
        }
    }
}

impl Operator for BinaryGradient {
    fn infer(&self, inputs: &[Operand]) -> Result<List<TensorType>> {
        let dtypes: List<DType> = inputs.iter().map(|input| input.dtype).collect();
        match self {
            Self::DivGivenResult => Class::Summands.common_type(4, &dtypes),
            Self::Pow => Class::Floats.common_type(3, &dtypes),
            _ => Class::Summands.common_type(3, &dtypes),
        }?;
        let (a, b) = (inputs[1], inputs[2]);
        let shape = broadcast_shapes([a.shape, b.shape])?;
        let len = shape.iter().try_fold(1usize, |len, &size| len.checked_mul(size));
        for (name, input) in [("gradient", inputs.first()), ("quotient", inputs.get(3))] {
            let Some(input) = input else { continue };
            ensure!(
                Some(input.len()) == len,
                Value,
                "the {name} has shape {:?}, but must be as large as the result, {shape:?}",
                input.shape
            );
        }
        Ok([a, b].iter().map(|operand| operand.with_shape(operand.shape)).collect())
    }

    fn run(&self, cx: Context, inputs: &[TensorView], outputs: &mut [TensorViewMut]) -> Result<()> {
        self.run_for(cx, inputs, [true; 2], outputs)
    }

    fn name(&self) -> &'static str {
        match self {
            Self::Add => "AddGradient",
            Self::Sub => "SubGradient",
            Self::Mul => "MulGradient",
            Self::Div | Self::DivGivenResult => "DivGradient",
            Self::Pow => "PowGradient",
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::ops::elementwise::testing::{broadcast_index, counting, shape_pairs};
    use crate::ops::evaluate;
    use crate::tensor::Tensor;

    fn wavy(shape: &[usize]) -> Tensor {
        let values = (0..shape.iter().product()).map(|i: usize| (i as f32).sin() + 2.0);
        Tensor::new(shape, values.collect()).unwrap()
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(150))]

        #[test]
        fn sums_match_a_naive_loop((a, b) in shape_pairs()) {
            let shape = broadcast_shapes([&a[..], &b]).unwrap();
            let inputs = [counting(&shape, 1), counting(&a, 3), counting(&b, 5)];
            let mut expected = [vec![0; inputs[1].len()], vec![0; inputs[2].len()]];
            for at in 0..inputs[0].len() {
                let (i, j) = (broadcast_index(&a, &shape, at), broadcast_index(&b, &shape, at));
                expected[0][i] += (at * j * 5) as i64;
                expected[1][j] += (at * i * 3) as i64;
            }
            let cx = Context { threads: 3, ..Context::current().unwrap() };
            let actual = evaluate(cx, &BinaryGradient::Mul, &inputs.each_ref().map(Tensor::view)).unwrap();
            for (actual, expected) in actual.iter().zip(&expected) {
                prop_assert_eq!(actual.as_slice::<i64>().unwrap(), expected);
            }
        }
    }

    #[test]
    fn sums_are_the_same_on_any_threads_and_instruction_set() {
        for (a, b) in [([700, 300], [1, 300]), ([700, 1], [1, 300]), ([700, 300], [1, 1])] {
            let inputs = [wavy(&[700, 300]), wavy(&a), wavy(&b)];
            let results = Context::all().map(|cx| {
                let both = evaluate(cx, &BinaryGradient::Div, &inputs.each_ref().map(Tensor::view));
                both.unwrap().iter().map(Tensor::as_bytes).collect::<Vec<_>>().concat()
            });
            assert_eq!(results.collect::<std::collections::HashSet<_>>().len(), 1);
        }
    }

    #[test]
    fn integer_division_by_zero_is_refused() {
        let inputs = [1, 1, 0].map(Tensor::scalar::<i32>);
        let views = inputs.each_ref().map(Tensor::view);
        assert!(evaluate(Context::current().unwrap(), &BinaryGradient::Div, &views).is_err());
    }
}

//! Functions of two arrays.

use demitasse::{Binary, DType, TensorViewMut};
use pyo3::prelude::*;

use super::operands::operands;
use crate::arrays::{Input, into_numpy, new_array, new_arrays, write_out, write_out_if_small};
use crate::errors::OrRaise;
use crate::gil::detach_if_long;

type Object<'py> = Bound<'py, PyAny>;

/// Each row is a function, its gradient if it has one, and the library's variant.
macro_rules! functions {
    ($($(#[doc = $doc:literal])+ $name:ident $(, $grad:ident)? = $variant:ident;)+) => {
        $(
            $(#[doc = $doc])+
            #[doc = ""]
            #[doc = "`a` and `b` broadcast as in NumPy. Arrays must be of one type, which numbers and lists"]
            #[doc = "take too. The result goes to `out` if given, which may be `a` or `b`."]
            #[pyfunction]
            #[pyo3(signature = (a, b, out=None))]
            fn $name<'py>(a: &Object<'py>, b: &Object<'py>, out: Option<&Object<'py>>) -> PyResult<Object<'py>> {
                apply(Binary::$variant, a, b, out)
            }

            $(
                #[doc = concat!("The gradients of `a` and `b`, given `grad`, the gradient of `", stringify!($name), "(a, b)`.")]
                #[doc = ""]
                #[doc = "Each is summed back to its operand's shape. One that equals `grad`, as in a sum,"]
                #[doc = "may be `grad` itself and not a copy."]
                #[pyfunction]
                fn $grad<'py>(grad: &Object<'py>, a: &Object<'py>, b: &Object<'py>) -> PyResult<(Object<'py>, Object<'py>)> {
                    gradients(Binary::$variant, grad, a, b)
                }
            )?
        )+

        pub(super) fn add_functions(module: &Bound<'_, PyModule>) -> PyResult<()> {
            $(
                module.add_function(wrap_pyfunction!($name, module)?)?;
                $(module.add_function(wrap_pyfunction!($grad, module)?)?;)?
            )+
            module.add_function(wrap_pyfunction!(sum_like, module)?)
        }
    };
}

functions! {
    /// `a + b`. Integers wrap on overflow.
    ///
    /// >>> add([[10], [20]], [1, 2, 3]).tolist()
    /// [[11, 12, 13], [21, 22, 23]]
    /// >>> add_grad(np.ones((2, 3)), [[10], [20]], [1, 2, 3])[1]
    /// array([2., 2., 2.])
    add, add_grad = Add;
    /// `a - b`. Integers wrap on overflow.
    subtract, subtract_grad = Subtract;
    /// `a * b`. Integers wrap on overflow.
    ///
    /// >>> x = np.float32([1, 2])
    /// >>> multiply(x, 0.5, out=x)
    /// array([0.5, 1. ], dtype=float32)
    multiply, multiply_grad = Multiply;
    /// `a / b`, in the operands' own type.
    ///
    /// Unlike NumPy's, it divides integers as C does: the quotient is an integer, rounded toward
    /// zero. An integer divisor of 0, or a quotient that overflows, raises ValueError.
    ///
    /// >>> divide([7, -7], 2), divide([7, -7], 2.0)
    /// (array([ 3, -3]), array([ 3.5, -3.5]))
    divide, divide_grad = Divide;
    /// `a ** b`. For integers, the fraction that a negative `b` gives rounds toward zero.
    power, power_grad = Power;
    /// `a == b`, as bools.
    equal = Equal;
    /// `a != b`, as bools.
    not_equal = NotEqual;
    /// `a < b`, as bools.
    less = Less;
    /// `a <= b`, as bools.
    less_equal = LessEqual;
    /// `a > b`, as bools.
    greater = Greater;
    /// `a >= b`, as bools.
    greater_equal = GreaterEqual;
    /// Whether both bools are true.
    logical_and = LogicalAnd;
    /// Whether either bool is true.
    logical_or = LogicalOr;
    /// Whether exactly one of the bools is true.
    logical_xor = LogicalXor;
    /// `a & b`, for integers or bools.
    bitwise_and = BitwiseAnd;
    /// `a | b`, for integers or bools.
    bitwise_or = BitwiseOr;
    /// `a ^ b`, for integers or bools.
    bitwise_xor = BitwiseXor;
}

/// Sum `x` down to the shape of `like`, which must broadcast to that of `x`.
///
/// `x` is float32, float64, int32 or int64. Floats are summed as float64.
///
/// >>> sum_like([[1, 2, 3], [4, 5, 6]], np.empty(3))
/// array([5, 7, 9])
#[pyfunction]
fn sum_like<'py>(x: &Object<'py>, like: &Object<'py>) -> PyResult<Object<'py>> {
    let py = x.py();
    let (x, like) = (Input::new(x, "x", None)?, Input::new(like, "like", None)?);
    let (x, like) = (x.view()?, like.view()?);
    into_numpy(py, detach_if_long(py, x.len(), || demitasse::sum_like(x, like))?)
}

fn apply<'py>(
    function: Binary,
    a: &Object<'py>,
    b: &Object<'py>,
    out: Option<&Object<'py>>,
) -> PyResult<Object<'py>> {
    if let Some(out) = out
        && let Some(done) =
            write_out_if_small(out, [a, b], |[a, b], out| function.apply_into(a, b, out))
    {
        return done.map(|()| out.clone()).or_raise();
    }
    let py = a.py();
    let is_logical =
        matches!(function, Binary::LogicalAnd | Binary::LogicalOr | Binary::LogicalXor);
    let [a, b] = operands([(a, "a"), (b, "b")], is_logical.then_some(DType::Bool), out)?;
    let (dtype, shape) = function.output(a.view()?, b.view()?).or_raise()?;
    let work = shape.iter().product();
    if let Some(out) = out {
        return write_out(out, [a, b], [], work, |[a, b], [], out| function.apply_into(a, b, out));
    }
    let (a, b) = (a.view()?, b.view()?);
    new_array(py, dtype, &shape, work, |out| function.apply_into(a, b, out))
}

fn gradients<'py>(
    function: Binary,
    grad: &Object<'py>,
    a: &Object<'py>,
    b: &Object<'py>,
) -> PyResult<(Object<'py>, Object<'py>)> {
    let py = grad.py();
    let needed = (function == Binary::Power).then_some(DType::F64);
    let [grad, a, b] = operands([(grad, "grad"), (a, "a"), (b, "b")], needed, None)?;
    // Copying `grad` would take longer than the other operand's sums. The two results never alias.
    let a_is_grad = matches!(function, Binary::Add | Binary::Subtract) && a.shape() == grad.shape();
    let b_is_grad = function == Binary::Add && b.shape() == grad.shape() && !a_is_grad;
    let is_new = [!a_is_grad, !b_is_grad];
    let new = [&a, &b].into_iter().zip(is_new).filter(|&(_, is_new)| is_new);
    let types: Vec<_> = new.map(|(like, _)| (like.dtype(), like.shape().to_vec())).collect();

    let (grad_view, a, b) = (grad.view()?, a.view()?, b.view()?);
    let (arrays, ()) = new_arrays(py, &types, grad.len(), |outputs| {
        let mut outputs = outputs
            .iter_mut()
            .map(|out| TensorViewMut::from_bytes(out.dtype(), out.shape(), out.as_bytes_mut()));
        let [a_out, b_out] = is_new.map(|is_new| is_new.then(|| outputs.next()).flatten());
        function.grad_into(grad_view, a, b, a_out.transpose()?, b_out.transpose()?)
    })?;
    let mut arrays = arrays.into_iter();
    Ok(is_new
        .map(|is_new| is_new.then(|| arrays.next()).flatten().unwrap_or_else(|| grad.array()))
        .into())
}

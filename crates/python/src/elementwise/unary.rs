//! Functions of one array.

use demitasse::{DType, Unary};
use pyo3::prelude::*;

use super::operands::operands;
use crate::arrays::{into_numpy, new_array, write_out, write_out_if_small};
use crate::errors::OrRaise;
use crate::gil::detach_if_long;

type Object<'py> = Bound<'py, PyAny>;

/// Each row is a function with its settings, its gradient if it has one, and the library's variant.
macro_rules! functions {
    ($(
        $(#[doc = $doc:literal])+
        $name:ident $settings:tt $(, $grad:ident)? = $variant:ident;
    )+) => {
        $(
            functions!(@forward [$($doc)+] $name $settings $variant);
            $(functions!(@backward $name $grad $settings $variant);)?
        )+

        pub(super) fn add_functions(module: &Bound<'_, PyModule>) -> PyResult<()> {
            $(
                module.add_function(wrap_pyfunction!($name, module)?)?;
                $(module.add_function(wrap_pyfunction!($grad, module)?)?;)?
            )+
            Ok(())
        }
    };
    (@forward [$($doc:literal)+] $name:ident ($($($setting:ident = $default:tt),+)?) $variant:ident) => {
        $(#[doc = $doc])+
        #[doc = ""]
        #[doc = "The result has the type and shape of `x`. It goes to `out` if given, which may be `x`."]
        #[pyfunction]
        #[pyo3(signature = (x, out=None $(, *, $($setting=$default),+)?))]
        fn $name<'py>(
            x: &Object<'py>,
            out: Option<&Object<'py>>,
            $($($setting: f32),+)?
        ) -> PyResult<Object<'py>> {
            apply(Unary::$variant { $($($setting),+)? }, x, out)
        }
    };
    (@backward $name:ident $grad:ident ($($($setting:ident = $default:tt),+)?) $variant:ident) => {
        #[doc = concat!("The gradient of `x`, given `grad`, the gradient of `", stringify!($name), "(x)`.")]
        #[doc = ""]
        #[doc = "`grad` and `x` have one type and shape."]
        #[pyfunction]
        #[pyo3(signature = (grad, x $(, *, $($setting=$default),+)?))]
        fn $grad<'py>(
            grad: &Object<'py>,
            x: &Object<'py>,
            $($($setting: f32),+)?
        ) -> PyResult<Object<'py>> {
            gradient(Unary::$variant { $($($setting),+)? }, grad, x)
        }
    };
}

functions! {
    /// The absolute value of integers or floats.
    abs(), abs_grad = Abs;
    /// `-x`, for integers or floats.
    negative(), negative_grad = Negative;
    /// -1, 0 or 1, for integers or floats. Unlike NumPy's, it gives 0 for NaN.
    sign() = Sign;
    /// The opposite of each bool.
    logical_not() = LogicalNot;
    /// `x * x`, for integers or floats.
    square(), square_grad = Square;
    /// `x * x * x`, for integers or floats.
    cube(), cube_grad = Cube;
    /// The square root of floats.
    sqrt(), sqrt_grad = Sqrt;
    /// `1 / sqrt(x)`, for floats.
    rsqrt(), rsqrt_grad = Rsqrt;
    /// The cube root of floats.
    cbrt(), cbrt_grad = Cbrt;
    /// `1 / x`, for floats.
    reciprocal(), reciprocal_grad = Reciprocal;
    /// e to the power of `x`, for floats.
    exp(), exp_grad = Exp;
    /// The natural logarithm of floats.
    log(), log_grad = Log;
    /// `log(1 + x)`, for floats. It is accurate near 0.
    log1p(), log1p_grad = Log1p;
    /// The sine of floats.
    sin(), sin_grad = Sin;
    /// The cosine of floats.
    cos(), cos_grad = Cos;
    /// The tangent of floats.
    tan(), tan_grad = Tan;
    /// The inverse sine of floats.
    arcsin(), arcsin_grad = Arcsin;
    /// The inverse cosine of floats.
    arccos(), arccos_grad = Arccos;
    /// The inverse tangent of floats.
    arctan(), arctan_grad = Arctan;
    /// The hyperbolic sine of floats.
    sinh(), sinh_grad = Sinh;
    /// The hyperbolic cosine of floats.
    cosh(), cosh_grad = Cosh;
    /// The hyperbolic tangent of floats.
    tanh(), tanh_grad = Tanh;
    /// The error function of floats.
    erf(), erf_grad = Erf;
    /// `1 / (1 + exp(-x))`, for floats.
    ///
    /// >>> sigmoid([0, np.inf])
    /// array([0.5, 1. ])
    sigmoid(), sigmoid_grad = Sigmoid;
    /// `x / (1 + abs(x))`, for floats.
    softsign(), softsign_grad = Softsign;
    /// `x * sigmoid(x)`, for floats.
    swish(), swish_grad = Swish;
    /// `max(x, 0)`, for integers or floats. NaN stays.
    relu(), relu_grad = Relu;
    /// Floats clamped from 0 to `n`, which is rounded to float32. NaN stays.
    ///
    /// >>> relu_n([-1.0, 1.5, 3.0], n=2)
    /// array([0. , 1.5, 2. ])
    relu_n(n = 6.0), relu_n_grad = ReluN;
    /// `alpha * (exp(x) - 1)` for negative floats, and otherwise `x`. `alpha` is rounded to float32.
    elu(alpha = 1.0), elu_grad = Elu;
    /// `alpha * x + beta` clamped from 0 to 1, for floats. The settings are rounded to float32.
    hard_sigmoid(alpha = 0.2, beta = 0.5), hard_sigmoid_grad = HardSigmoid;
}

/// What a number or a list becomes, if the function does not take integers.
fn needed_type(function: Unary) -> Option<DType> {
    use Unary::*;

    match function {
        Abs | Negative | Sign | Square | Cube | Relu => None,
        LogicalNot => Some(DType::Bool),
        _ => Some(DType::F64),
    }
}

fn apply<'py>(
    function: Unary,
    x: &Object<'py>,
    out: Option<&Object<'py>>,
) -> PyResult<Object<'py>> {
    if let Some(out) = out
        && let Some(done) = write_out_if_small(out, [x], |[x], out| function.apply_into(x, out))
    {
        return done.map(|()| out.clone()).or_raise();
    }
    let py = x.py();
    let [x] = operands([(x, "x")], needed_type(function), out)?;
    let work = x.len();
    if let Some(out) = out {
        return write_out(out, [x], [], work, |[x], [], out| function.apply_into(x, out));
    }
    let x = x.view()?;
    new_array(py, x.dtype(), x.shape(), work, |out| function.apply_into(x, out))
}

fn gradient<'py>(function: Unary, grad: &Object<'py>, x: &Object<'py>) -> PyResult<Object<'py>> {
    let py = x.py();
    let [grad, x] = operands([(grad, "grad"), (x, "x")], needed_type(function), None)?;
    let (grad, x) = (grad.view()?, x.view()?);
    into_numpy(py, detach_if_long(py, x.len(), || function.grad(grad, x))?)
}

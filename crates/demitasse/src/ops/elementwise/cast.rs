//! Changing the element type.

use bytemuck::Pod;
use demitasse_kernels::{Isa, map1};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::{Function, Tile, TileMut};
use crate::error::Result;
use crate::ops::Kind;
use crate::ops::exactly;
use crate::tensor::{DType, match_dtype};

/// Converts to the given type. Integers wrap. A float becomes an integer by rounding toward zero
/// and saturating, with NaN as 0. Anything but zero is true.
#[derive(Debug)]
pub(crate) struct Cast(pub DType);

/// Fills `$out` from `$values`, which `$read` turns into numbers of a primitive type.
macro_rules! convert {
    ($isa:expr, $values:expr, $read:expr, $out:expr) => {
        match $out.dtype {
            DType::Bool => store($isa, $values, $out, |x| u8::from($read(x) as f64 != 0.0)),
            DType::F16 => store($isa, $values, $out, |x| f16::from_f64($read(x) as f64)),
            DType::BF16 => store($isa, $values, $out, |x| bf16::from_f32($read(x) as f32)),
            to => match_dtype!(to, T in numbers => store($isa, $values, $out, |x| $read(x) as T)),
        }
    };
}

fn store<A: Pod, T: Pod>(isa: Isa, values: &[A], out: TileMut, convert: impl Fn(A) -> T) {
    map1(isa, values, out.values(), convert);
}

impl Function for Cast {
    fn result_type(&self, operands: &[DType]) -> Result<DType> {
        let [_] = exactly(operands)?;
        Ok(self.0)
    }

    #[allow(clippy::unnecessary_cast, reason = "each cast is needed for some of the types")]
    fn apply(&self, isa: Isa, operands: &[Tile], out: TileMut) {
        let x = operands[0];
        match x.dtype {
            // These use the CPU's own conversions, a vector at a time.
            DType::F16 if out.dtype == DType::F32 => {
                x.values::<f16>().convert_to_f32_slice(out.values())
            }
            DType::F32 if out.dtype == DType::F16 => {
                out.values::<f16>().convert_from_f32_slice(x.values())
            }
            DType::Bool => convert!(isa, x.values::<u8>(), truth, out),
            DType::F16 => convert!(isa, x.values::<f16>(), f16::to_f32, out),
            DType::BF16 => convert!(isa, x.values::<bf16>(), bf16::to_f32, out),
            from => {
                match_dtype!(from, A in numbers => convert!(isa, x.values::<A>(), std::convert::identity::<A>, out))
            }
        }
    }

    fn is_monotone_in(&self, _operand: usize, from: DType) -> bool {
        match (range(from), range(self.0)) {
            (Some(from), Some(to)) => to.0 <= from.0 && from.1 <= to.1,
            _ => self.0 != DType::Bool,
        }
    }

    fn kind(&self) -> Kind<'_> {
        Kind::Cast
    }
}

/// A [`Cast`] of the first operand to the type of the second, for an importer that does not know it.
#[derive(Debug)]
pub(crate) struct CastLike;

impl Function for CastLike {
    fn result_type(&self, operands: &[DType]) -> Result<DType> {
        exactly(operands).map(|[_, like]| like)
    }

    fn apply(&self, isa: Isa, operands: &[Tile], out: TileMut) {
        Cast(out.dtype).apply(isa, &operands[..1], out);
    }

    fn kind(&self) -> Kind<'_> {
        Kind::CastLike
    }
}

#[inline(always)]
fn truth(byte: u8) -> u8 {
    u8::from(byte != 0)
}

/// The least and the greatest value of an integer type.
fn range(dtype: DType) -> Option<(i128, i128)> {
    match_dtype!(dtype, T in integers => Some((T::MIN.into(), T::MAX.into())), _ => None)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::context::Context;
    use crate::ops::elementwise::testing::apply;
    use crate::ops::evaluate_one;
    use crate::tensor::Tensor;

    #[test]
    fn zero_and_one_survive_every_pair_of_types() {
        use DType::*;
        let types = [Bool, I8, U8, I16, U16, I32, U32, I64, U64, F16, BF16, F32, F64];
        let cx = Context::current().unwrap();
        let cast = |x: Tensor, to| evaluate_one(cx, &Cast(to), &[x.view()]).unwrap();
        for (from, to) in types.into_iter().flat_map(|from| types.map(|to| (from, to))) {
            let result = [from, to, I32].into_iter().fold(Tensor::vector(vec![0, 1]), cast);
            assert_eq!(result.as_slice::<i32>().unwrap(), [0, 1], "{from} to {to}");
        }
    }

    #[test]
    fn floats_saturate_and_integers_wrap() {
        let floats = [Tensor::vector(vec![-1.9f32, 0.5, 300.0, f32::NAN, -0.0])];
        assert_eq!(apply::<i8>(&Cast(DType::I8), &floats).unwrap(), [-1, 0, 127, 0, 0]);
        let truths = apply::<bool>(&Cast(DType::Bool), &floats).unwrap();
        assert_eq!(truths, [true, true, true, true, false]);
        assert_eq!(apply::<i8>(&Cast(DType::I8), &[Tensor::scalar(200)]).unwrap(), [-56]);
    }

    #[test]
    fn only_casts_that_cannot_wrap_are_monotone() {
        assert!(Cast(DType::I16).is_monotone_in(0, DType::U8));
        assert!(Cast(DType::U8).is_monotone_in(0, DType::F32));
        assert!(!Cast(DType::I8).is_monotone_in(0, DType::U8));
        assert!(!Cast(DType::Bool).is_monotone_in(0, DType::F32));
    }
}

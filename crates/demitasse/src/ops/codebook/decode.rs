//! Replacing codes by their entries.

use demitasse_kernels::{self as kernels, Stores};

use super::{as_codes, check_codes, check_types};
use crate::context::Context;
use crate::error::{Result, ensure};
use crate::ops::{List, Operand, Operator, evaluate_into, evaluate_one};
use crate::tensor::{Tensor, TensorType, TensorView, TensorViewMut};

/// Looks each code up in a codebook. The result is float32, in the shape of `codes`.
///
/// `codebook` is float32, and is read flat. `codes` is uint8, uint16 or int32, and each must be the
/// position of an entry. Entries are copied bit for bit.
///
/// ```
/// use demitasse::{Tensor, decode};
///
/// let codebook = Tensor::new(&[3], vec![-0.5f32, 0.0, 2.0])?;
/// let codes = Tensor::new(&[2, 2], vec![2u8, 0, 0, 1])?;
/// let weights = decode(codebook.view(), codes.view())?;
/// assert_eq!(weights.as_slice::<f32>()?, [2.0, -0.5, -0.5, 0.0]);
/// # Ok::<(), demitasse::Error>(())
/// ```
pub fn decode(codebook: TensorView, codes: TensorView) -> Result<Tensor> {
    evaluate_one(Context::current()?, &Decode, &[codebook, codes])
}

/// Like [`decode`], into `out`, which is left as it was if the call is refused.
pub fn decode_into(codebook: TensorView, codes: TensorView, out: TensorViewMut) -> Result<()> {
    evaluate_into(Context::current()?, &Decode, &[codebook, codes], out)
}

/// Inputs: a codebook, and one or more tensors of codes. There is an output for each of those.
#[derive(Debug)]
pub(crate) struct Decode;

impl Operator for Decode {
    fn infer(&self, inputs: &[Operand]) -> Result<List<TensorType>> {
        let count = inputs.len();
        ensure!(count >= 2, Value, "the number of inputs is {count}, but must be at least 2");
        let (book, codes) = (&inputs[0], &inputs[1..]);
        check_types(book, codes)?;
        Ok(codes.iter().map(|codes| book.with_shape(codes.shape)).collect())
    }

    fn run(&self, cx: Context, inputs: &[TensorView], outputs: &mut [TensorViewMut]) -> Result<()> {
        let (book, tensors) = (inputs[0].values::<u32>(), &inputs[1..]);
        check_codes(cx, book.len(), tensors)?;
        for (&codes, out) in tensors.iter().zip(outputs) {
            let (codes, out) = (as_codes(codes), out.values::<u32>());
            let stores = Stores::for_bytes(size_of_val(out));
            cx.sized_for(out.len() / 8).for_each_share(out, 1, |first, share| {
                kernels::decode(cx.isa, book, codes.part(first, share.len()), share, stores);
            });
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ErrorKind;

    #[test]
    fn every_context_decodes_every_code() {
        let book = Tensor::vector((0..13).map(|entry| entry as f32).collect());
        let codes = Tensor::vector((0..500_001).map(|i| (i % 13) as u8).collect());
        let expected: Vec<f32> = codes.as_bytes().iter().map(|&code| code.into()).collect();
        for cx in Context::all() {
            let decoded = evaluate_one(cx, &Decode, &[book.view(), codes.view()]).unwrap();
            assert!(decoded.as_bytes() == bytemuck::cast_slice(&expected), "{cx:?}");
        }
    }

    #[test]
    fn every_context_names_the_first_bad_code() {
        let (book, mut codes) = (Tensor::vector(vec![0f32; 3]), vec![0; 300_000]);
        (codes[150_000], codes[299_999]) = (3, -1);
        let codes = Tensor::vector(codes);
        for cx in Context::all() {
            let error = evaluate_one(cx, &Decode, &[book.view(), codes.view()]).unwrap_err();
            assert_eq!(error.to_string(), "codes[150000] is 3, but the codebook has 3 entries");
        }
    }

    #[test]
    fn a_bad_code_leaves_out_as_it_was() {
        let (book, codes) = (Tensor::vector(vec![1f32; 16]), Tensor::vector(vec![0u8, 16]));
        let mut out = Tensor::vector(vec![7f32; 2]);
        let error = decode_into(book.view(), codes.view(), out.view_mut()).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Index);
        assert_eq!(error.to_string(), "codes[1] is 16, but the codebook has 16 entries");
        assert_eq!(out.as_slice::<f32>().unwrap(), [7.0; 2]);
    }
}

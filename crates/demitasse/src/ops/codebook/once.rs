//! Decoding on the first run only.

use std::sync::Arc;

use arc_swap::ArcSwapOption;

use super::Decode;
use crate::context::Context;
use crate::error::Result;
use crate::ops::{List, Operand, Operator, evaluate_as};
use crate::tensor::{Shape, Tensor, TensorType, TensorView, TensorViewMut};

/// A [`decode`](crate::decode) that keeps its first result, for weights that never change.
///
/// Later calls check their arguments' types, but read no values, unless a shape has changed.
///
/// ```
/// use demitasse::{DecodeOnce, Tensor};
///
/// let codebook = Tensor::new(&[2], vec![-1.0f32, 1.0])?;
/// let once = DecodeOnce::new();
/// for code in [0u8, 1] {
///     let weights = once.decode(codebook.view(), Tensor::new(&[1], vec![code])?.view())?;
///     assert_eq!(weights.as_slice::<f32>()?, [-1.0]);
/// }
/// # Ok::<(), demitasse::Error>(())
/// ```
#[derive(Debug, Default)]
pub struct DecodeOnce {
    kept: ArcSwapOption<Decoded>,
}

#[derive(Debug)]
struct Decoded {
    input_shapes: List<Shape>,
    outputs: List<Tensor>,
}

impl DecodeOnce {
    /// A decoder that has no result yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// The kept result, which is shared and not copied, or else a new one.
    pub fn decode(&self, codebook: TensorView, codes: TensorView) -> Result<Tensor> {
        Ok(self.outputs(Context::current()?, &[codebook, codes])?.swap_remove(0))
    }

    fn outputs(&self, cx: Context, inputs: &[TensorView]) -> Result<List<Tensor>> {
        let types = Decode.infer(&inputs.iter().map(|&input| input.into()).collect::<List<_>>())?;
        let input_shapes: List<Shape> = inputs.iter().map(|input| input.shape().into()).collect();
        let kept = self.kept.load_full();
        if let Some(decoded) = kept.as_ref().filter(|kept| kept.input_shapes == input_shapes) {
            return Ok(decoded.outputs.clone());
        }
        let outputs = evaluate_as(cx, &Decode, inputs, &types)?;
        let decoded = Arc::new(Decoded { input_shapes, outputs });
        // Of threads that decode at once, the first to finish gives every one of them its result.
        let current = self.kept.compare_and_swap(&kept, Some(Arc::clone(&decoded)));
        let first = current.as_ref().filter(|first| first.input_shapes == decoded.input_shapes);
        Ok(first.unwrap_or(&decoded).outputs.clone())
    }
}

impl Operator for DecodeOnce {
    fn infer(&self, inputs: &[Operand]) -> Result<List<TensorType>> {
        Decode.infer(inputs)
    }

    fn run(&self, cx: Context, inputs: &[TensorView], outputs: &mut [TensorViewMut]) -> Result<()> {
        for (out, kept) in outputs.iter_mut().zip(self.outputs(cx, inputs)?) {
            out.as_bytes_mut().copy_from_slice(kept.as_bytes());
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ErrorKind;
    use crate::ops::evaluate_one;

    #[test]
    fn the_first_success_is_kept_until_a_shape_changes() {
        let (once, book) = (DecodeOnce::new(), Tensor::vector(vec![5f32, 6.0]));
        let run = |codes: Tensor| {
            let decoded = evaluate_one(Context::current()?, &once, &[book.view(), codes.view()])?;
            decoded.as_slice::<f32>().map(<[f32]>::to_vec)
        };
        assert_eq!(run(Tensor::vector(vec![2u8])).unwrap_err().kind(), ErrorKind::Index);
        assert_eq!(run(Tensor::vector(vec![1u8])).unwrap(), [6.0]);
        assert_eq!(run(Tensor::vector(vec![0u8])).unwrap(), [6.0]);
        assert_eq!(run(Tensor::vector(vec![0i64])).unwrap_err().kind(), ErrorKind::Type);
        assert_eq!(run(Tensor::vector(vec![0u8, 1])).unwrap(), [5.0, 6.0]);
    }
}

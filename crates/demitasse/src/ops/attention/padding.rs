//! The masks of ONNX Runtime's attention, which come in several forms, as one bias.

use crate::context::Context;
use crate::error::{Result, bail};
use crate::ops::shape::integers;
use crate::ops::{List, Operand, Operator, exactly, single};
use crate::tensor::{DType, TensorType, TensorView, TensorViewMut};

/// Inputs: an int32 mask, and the list of the batch, the queries and the keys. The mask has each sequence's
/// end, and then perhaps each one's start. Or it is positive for the keys that a sequence, or each query,
/// sees. The result is `[batch, 1, queries or 1, keys]`.
#[derive(Debug)]
pub(crate) struct PaddingBias {
    /// The bias of a key that is not seen.
    pub hidden: f32,
}

impl Operator for PaddingBias {
    fn infer(&self, inputs: &[Operand]) -> Result<List<TensorType>> {
        let [mask, sizes] = exactly(inputs)?;
        mask.require_dtype("the mask", &[DType::I32])?;
        let [batch, queries, keys] =
            exactly(&integers(sizes, "the sizes")?)?.map(|size| size as usize);
        let rows = match *mask.shape {
            [len] if len == batch || len == 2 * batch => 1,
            [own, len]
                if (own, len) == (batch, keys) || (len == 1 && (own == batch || own == 1)) =>
            {
                1
            }
            _ if mask.shape == [batch, queries, keys] => queries,
            ref shape => bail!(
                Value,
                "the mask has shape {shape:?}, but must have [{batch}], [{}], [{batch}, {keys}] or [{batch}, {queries}, {keys}]",
                2 * batch
            ),
        };
        single(TensorType::new(DType::F32, &[batch, 1, rows, keys]))
    }

    fn run(&self, _: Context, inputs: &[TensorView], outputs: &mut [TensorViewMut]) -> Result<()> {
        let (mask, batch, keys) =
            (inputs[0].values::<i32>(), outputs[0].shape()[0], outputs[0].shape()[3]);
        let (out, bias) =
            (outputs[0].values::<f32>(), |is_seen| if is_seen { 0.0 } else { self.hidden });
        for (index, row) in out.chunks_mut(keys.max(1)).enumerate() {
            match *inputs[0].shape() {
                [_] => {
                    let seen =
                        i64::from(*mask.get(batch + index).unwrap_or(&0))..mask[index].into();
                    (0..).zip(row).for_each(|(key, out)| *out = bias(seen.contains(&key)));
                }
                [.., 1] => row.fill(bias(mask[index % mask.len()] > 0)),
                _ => row
                    .iter_mut()
                    .zip(&mask[index * keys..])
                    .for_each(|(out, &flag)| *out = bias(flag > 0)),
            }
        }
        Ok(())
    }
}

//! Codebooks: tensors stored as small codes, each of which names an entry of a table of floats.

mod decode;
mod gradient;
mod once;

use demitasse_kernels::Codes;

pub(crate) use self::decode::Decode;
pub use self::decode::{decode, decode_into};
pub(crate) use self::gradient::DecodeGradient;
pub use self::gradient::decode_grad;
pub use self::once::DecodeOnce;
use crate::context::Context;
use crate::error::{Result, bail};
use crate::ops::Operand;
use crate::tensor::{DType, TensorView};

fn check_types(book: &Operand, codes: &[Operand]) -> Result<()> {
    book.require_dtype("the codebook", &[DType::F32])?;
    codes.iter().try_for_each(|codes| {
        codes.require_dtype("the tensor of codes", &[DType::U8, DType::U16, DType::I32])
    })
}

fn as_codes(codes: TensorView<'_>) -> Codes<'_> {
    match codes.dtype() {
        DType::U8 => Codes::U8(codes.values()),
        DType::U16 => Codes::U16(codes.values()),
        _ => Codes::I32(codes.values()),
    }
}

/// Checks that every code of every tensor names one of the codebook's entries.
fn check_codes(cx: Context, entries: usize, tensors: &[TensorView]) -> Result<()> {
    for (index, &codes) in tensors.iter().enumerate() {
        let outside = cx.sized_for(codes.as_bytes().len() / 32).find_least(codes.len(), |share| {
            let found =
                as_codes(codes).part(share.start, share.len()).first_outside(cx.isa, entries);
            found.map(|(at, code)| (share.start + at, code))
        });
        if let Some((at, code)) = outside {
            let which =
                if tensors.len() > 1 { format!(" of tensor {index}") } else { String::new() };
            bail!(Index, "codes[{at}]{which} is {code}, but the codebook has {entries} entries");
        }
    }
    Ok(())
}

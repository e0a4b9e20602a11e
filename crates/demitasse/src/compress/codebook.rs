//! Finding a codebook for a tensor.

use super::kmeans::centroids;
use crate::context::Context;
use crate::error::{Result, bail, ensure};
use crate::ops::Operand;
use crate::tensor::{DType, Tensor, TensorView};

/// The widest codes.
pub(super) const MAX_BITS: u32 = 16;

/// Finds the codebook of at most `2^bits` entries that is closest to `weights`, and their codes.
///
/// `weights` is float32 and finite, and `bits` is from 1 to 16. The codebook is float32, in
/// ascending order. The codes have the shape of `weights`, and are uint8 up to 8 bits and uint16
/// above. This is k-means with a squared error at or very near the least possible, and no
/// randomness. If the entries suffice for the distinct values, [`decode`](crate::decode) gives
/// them back exactly, except that -0 becomes 0.
///
/// ```
/// use demitasse::{Tensor, encode};
///
/// let weights = Tensor::new(&[4], vec![1.0f32, -3.0, 2.0, -3.0])?;
/// let (codebook, codes) = encode(weights.view(), 1)?;
/// assert_eq!(codebook.as_slice::<f32>()?, [-3.0, 1.5]);
/// assert_eq!(codes.as_slice::<u8>()?, [1, 0, 1, 0]);
/// # Ok::<(), demitasse::Error>(())
/// ```
pub fn encode(weights: TensorView, bits: u32) -> Result<(Tensor, Tensor)> {
    check_width(bits)?;
    Operand::from(weights).require_dtype("the tensor of weights", &[DType::F32])?;
    check_finite(weights.values())?;
    let codebook = fit_codebook(weights.values(), bits);
    let codes = nearest_codes(Context::current()?, &codebook, weights.values());
    let codes = match bits {
        ..=8 => Tensor::new(weights.shape(), codes.iter().map(|&code| code as u8).collect()),
        _ => Tensor::new(weights.shape(), codes),
    };
    Ok((Tensor::vector(codebook), codes?))
}

pub(super) fn check_width(bits: u32) -> Result<()> {
    ensure!(
        (1..=MAX_BITS).contains(&bits),
        Value,
        "bits is {bits}, but must be from 1 to {MAX_BITS}"
    );
    Ok(())
}

pub(super) fn check_finite(weights: &[f32]) -> Result<()> {
    if let Some(at) = weights.iter().position(|weight| !weight.is_finite()) {
        bail!(Value, "weights[{at}] is {}, but must be finite", weights[at]);
    }
    Ok(())
}

/// The best codebook for finite weights, in ascending order.
pub(super) fn fit_codebook(weights: &[f32], bits: u32) -> Vec<f32> {
    // Integers sort faster. This maps the bits of floats to integers in the same order, and back.
    let flip = |bits: i32| bits ^ ((bits >> 31) & i32::MAX);
    let mut keys = Vec::from_iter(weights.iter().map(|weight| flip(weight.to_bits() as i32)));
    keys.sort_unstable();
    keys.iter_mut().for_each(|key| *key = flip(*key));
    centroids(bytemuck::cast_slice(&keys), 1 << bits)
}

/// For each weight, the position of the nearest entry of an ascending codebook.
pub(super) fn nearest_codes(cx: Context, codebook: &[f32], weights: &[f32]) -> Vec<u16> {
    // There may be no float32 between two entries.
    let bound = |pair: &[f32]| f64::from(pair[0]).midpoint(pair[1].into());
    let bounds = Vec::from_iter(codebook.windows(2).map(bound));
    let mut codes = vec![0; weights.len()];
    cx.sized_for(weights.len() * 8).for_each_share(&mut codes, 1, |first, share| {
        for (code, &weight) in share.iter_mut().zip(&weights[first..]) {
            *code = bounds.partition_point(|&bound| bound < f64::from(weight)) as u16;
        }
    });
    codes
}

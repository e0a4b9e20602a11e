//! The short-time Fourier transform.

use rustfft::FftPlannerScalar;
use rustfft::num_complex::Complex;

use super::shape::integers;
use super::{List, Operand, Operator, exactly, single};
use crate::context::Context;
use crate::error::{Result, bail, ensure};
use crate::tensor::{DType, TensorType, TensorView, TensorViewMut, cast, match_dtype};

/// Inputs: a signal `[batch, samples, 1 or 2]`, the step, and a window or a frame's length or both, of which
/// one may be [absent](Operand::is_absent). The result is `[batch, frames, bins, 2]`, computed in float64.
#[derive(Debug)]
pub(crate) struct Stft {
    /// Whether it leaves out the negative frequencies, which a real signal only repeats.
    pub is_one_sided: bool,
}

struct Frames {
    samples: usize,
    /// The numbers in a sample.
    parts: usize,
    step: usize,
    len: usize,
}

impl Frames {
    fn new(inputs: &[Operand]) -> Result<Self> {
        let [signal, step, window, len] = exactly(inputs)?;
        signal.require_dtype("the signal", &[DType::F32, DType::F64])?;
        let (samples, parts) = match *signal.shape {
            [_, samples] => (samples, 1),
            [_, samples, parts @ (1 | 2)] => (samples, parts),
            ref shape => {
                bail!(Value, "the signal has shape {shape:?}, but must be [batch, samples, 1 or 2]")
            }
        };
        let positive = |list, name| match integers(list, name)?[..] {
            [number] if number > 0 => Ok(number as usize),
            ref other => bail!(Value, "{name} is {other:?}, but must be one positive number"),
        };
        let len = match (len.is_absent(), window.is_absent()) {
            (false, _) => positive(len, "frame_length")?,
            (true, false) => window.len(),
            (true, true) => samples,
        };
        window.require_if_given("the window", signal.dtype, &[len])?;
        ensure!(
            (1..=samples).contains(&len),
            Value,
            "a frame has {len} samples, but the signal has {samples}"
        );
        Ok(Self { samples, parts, step: positive(step, "frame_step")?, len })
    }
}

impl Operator for Stft {
    fn infer(&self, inputs: &[Operand]) -> Result<List<TensorType>> {
        let Frames { samples, parts, step, len } = Frames::new(inputs)?;
        ensure!(
            !self.is_one_sided || parts == 1,
            Value,
            "onesided is 1, so the signal must be real"
        );
        let bins = if self.is_one_sided { len / 2 + 1 } else { len };
        single(inputs[0].with_shape(&[inputs[0].shape[0], (samples - len) / step + 1, bins, 2]))
    }

    fn run(&self, cx: Context, inputs: &[TensorView], outputs: &mut [TensorViewMut]) -> Result<()> {
        let Frames { samples, parts, step, len } =
            Frames::new(&inputs.iter().map(|&input| input.into()).collect::<List<_>>())?;
        let [batch, frames, bins, _] = Operand::from(outputs[0].view()).dims("the result")?;
        if batch == 0 {
            return Ok(());
        }
        // A length with a large prime factor takes transforms and tables of up to four times its size.
        let cx =
            cx.with_scratch(len.saturating_mul(24 * size_of::<Complex<f64>>()), "the transform")?;
        let cx = cx.sized_for((batch * frames).saturating_mul(20 * len));
        let fft = FftPlannerScalar::<f64>::new().plan_fft_forward(len);
        match_dtype!(inputs[0].dtype(), T in floats => {
            let (signal, window) = (inputs[0].values::<T>(), cast::<T>(inputs[2].as_bytes()));
            let widen: fn(T) -> f64 = f64::from;
            cx.for_each_share(outputs[0].values::<T>(), 2 * bins, |first, share| {
                let mut frame = vec![Complex::default(); len];
                let mut scratch = vec![Complex::default(); fft.get_inplace_scratch_len()];
                for (index, out) in (first..).zip(share.chunks_mut(2 * bins)) {
                    let signal = &signal[(index / frames * samples + index % frames * step) * parts..];
                    for (at, (value, sample)) in frame.iter_mut().zip(signal.chunks(parts)).enumerate() {
                        let sample = Complex::new(widen(sample[0]), sample.get(1).copied().map_or(0.0, widen));
                        *value = sample * window.get(at).copied().map_or(1.0, widen);
                    }
                    fft.process_with_scratch(&mut frame, &mut scratch);
                    for (out, bin) in out.as_chunks_mut().0.iter_mut().zip(&frame) {
                        *out = [bin.re as T, bin.im as T];
                    }
                }
            });
        });
        Ok(())
    }
}

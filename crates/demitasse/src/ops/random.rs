//! Random numbers.

use std::f64::consts::TAU;
use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::SystemTime;

use fastrand::Rng;

use super::state::{NodeStates, Stateful};
use super::{List, Operand, Operator, Role, exactly, single};
use crate::context::Context;
use crate::error::Result;
use crate::tensor::{DType, Shape, TensorType, TensorView, TensorViewMut, match_dtype};

/// How many numbers come from one generator, so that no result depends on the threads.
const CHUNK: usize = 4096;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Distribution {
    Normal { mean: f64, deviation: f64 },
    Uniform { low: f64, high: f64 },
}

/// New numbers on each run. The type and the shape that it lacks are those of its input.
#[derive(Debug)]
pub(crate) struct Random {
    pub distribution: Distribution,
    pub dtype: Option<DType>,
    pub shape: Option<Shape>,
    /// With one, every load of a model gives the same series of results.
    pub seed: Option<u64>,
    pub runs: AtomicU64,
}

impl Distribution {
    fn draw_two(self, rng: &mut Rng) -> [f64; 2] {
        match self {
            // Box and Muller's transform.
            Self::Normal { mean, deviation } => {
                let radius = deviation * (-2.0 * (1.0 - rng.f64()).ln()).sqrt();
                let (sin, cos) = ((TAU * rng.f64()) as f32).sin_cos();
                [sin, cos].map(|part| mean + radius * f64::from(part))
            }
            // With 24 bits, a number below 1 stays below 1 as float32.
            Self::Uniform { low, high } => [(); 2]
                .map(|()| low + (high - low) * f64::from(rng.u32(..1 << 24)) / f64::from(1 << 24)),
        }
    }
}

impl Operator for Random {
    fn infer(&self, inputs: &[Operand]) -> Result<List<TensorType>> {
        let [like] = exactly(inputs)?;
        let result = TensorType::new(
            self.dtype.unwrap_or(like.dtype),
            self.shape.as_deref().unwrap_or(like.shape),
        );
        Operand::from(&result).require_dtype("the result", &[DType::F32, DType::F64])?;
        single(result)
    }

    fn run(&self, cx: Context, _: &[TensorView], outputs: &mut [TensorViewMut]) -> Result<()> {
        let mix =
            |seed: u64, number: u64| Rng::with_seed(Rng::with_seed(seed).u64(..) ^ number).u64(..);
        // A forked process has its parent's generators, so its id goes in too.
        let fresh = || RandomState::new().hash_one((std::process::id(), SystemTime::now()));
        let seed = mix(self.seed.unwrap_or_else(fresh), self.runs.fetch_add(1, Ordering::Relaxed));
        let cx = cx.sized_for(outputs[0].view().len().saturating_mul(10));
        match_dtype!(outputs[0].dtype(), T in floats => {
            cx.for_each_share(outputs[0].values::<T>(), CHUNK, |first, share| {
                for (index, chunk) in (first as u64..).zip(share.chunks_mut(CHUNK)) {
                    let mut rng = Rng::with_seed(mix(seed, index));
                    for pair in chunk.chunks_mut(2) {
                        let drawn = self.distribution.draw_two(&mut rng);
                        pair.iter_mut().zip(drawn).for_each(|(out, drawn)| *out = drawn as T);
                    }
                }
            });
        });
        Ok(())
    }

    fn role(&self) -> Role<'_> {
        Role::Stateful(self)
    }
}

impl Stateful for Random {
    fn advance(
        &self,
        cx: Context,
        _: &mut NodeStates,
        inputs: &[TensorView],
        outputs: &mut [TensorViewMut],
    ) -> Result<()> {
        self.run(cx, inputs, outputs)
    }
}

//! Levels of floats, or of a sum or a product of levels, on one row of thresholds.
//!
//! The floats that levels stand for are made in registers, with the roundings of the separate steps.

use super::estimate::Estimator;
use super::quantizer::{FEW, Quantizer};
use super::terms::{Activation, Affine, Epilogue};
use crate::cpu::Isa;
use crate::simd::{LANES, Target, Task, Vector, dispatch};

/// The values whose levels fill a vector.
const BLOCK: usize = 4 * LANES;

/// Thresholds that all values share. NaN gets level 0.
#[derive(Debug)]
pub struct SharedQuantizer(Epilogue);

/// Levels, each of which stands for `(level + first) * step`.
#[derive(Clone, Copy, Debug)]
#[expect(missing_docs, reason = "the formula says it")]
pub struct Scaled<'a> {
    pub levels: &'a [u8],
    pub first: f32,
    pub step: f32,
}

/// What a [`SharedQuantizer`] gives the levels of, element by element.
#[derive(Clone, Copy, Debug)]
pub enum Expression<'a> {
    /// The floats themselves.
    Floats(&'a [f32]),
    /// As in a residual connection.
    Sum(Scaled<'a>, Scaled<'a>),
    /// As with a bias.
    SumWithFloats(Scaled<'a>, &'a [f32]),
    /// As with a gate.
    Product(Scaled<'a>, Scaled<'a>),
    /// As with a gate that has been broadcast.
    ProductWithFloats(Scaled<'a>, &'a [f32]),
}

impl SharedQuantizer {
    /// The level of `x` is how many of the `thresholds` are at most `x * sign`. They are a row as
    /// [`Quantizer::new`] takes it.
    pub fn new(thresholds: &[f32], sign: f32) -> Self {
        let terms = [Affine { scale: sign, ..Affine::IDENTITY }];
        Self(Epilogue::new(&terms, Activation::Quantize(Quantizer::new(&[thresholds]))))
    }

    /// Fills `out`, whose length the operands have.
    pub fn apply(&self, isa: Isa, expression: Expression, out: &mut [u8]) {
        let epilogue = &self.0;
        match expression {
            Expression::Floats(x) => dispatch(isa, Job { epilogue, values: x, out }),
            Expression::Sum(a, b) => {
                dispatch(isa, Job { epilogue, values: Binary::<_, _, false>(a, b), out })
            }
            Expression::SumWithFloats(a, b) => {
                dispatch(isa, Job { epilogue, values: Binary::<_, _, false>(a, b), out })
            }
            Expression::Product(a, b) => {
                dispatch(isa, Job { epilogue, values: Binary::<_, _, true>(a, b), out })
            }
            Expression::ProductWithFloats(a, b) => {
                dispatch(isa, Job { epilogue, values: Binary::<_, _, true>(a, b), out })
            }
        }
    }
}

impl Scaled<'_> {
    /// Writes the floats.
    pub fn dequantize(self, isa: Isa, out: &mut [f32]) {
        assert_eq!(self.levels.len(), out.len());
        dispatch(isa, Dequantize(self, out));
    }
}

struct Dequantize<'a>(Scaled<'a>, &'a mut [f32]);

impl Task for Dequantize<'_> {
    type Output = ();

    fn run<T: Target>(self, target: T) {
        let Self(scaled, out) = self;
        target.vectorize(
            #[inline(always)]
            move || {
                let ((whole, rest), (levels, last)) =
                    (out.as_chunks_mut::<LANES>(), scaled.levels.as_chunks::<LANES>());
                for (out, levels) in whole.iter_mut().zip(levels) {
                    *out = Scaled { levels, ..scaled }.load::<T, false>(target, 0).cast();
                }
                rest.iter_mut().zip(last).for_each(|(out, &level)| {
                    *out = (f32::from(level) + scaled.first) * scaled.step
                });
            },
        );
    }
}

/// Floats that are made a vector at a time.
trait Values: Copy {
    /// Levels stand for finite floats, whose sum or product may overflow but is never NaN.
    const MAY_BE_NAN: bool;

    /// Those from `first` on. With `IS_LAST`, the operands may end sooner, and zeros follow them.
    fn load<T: Target, const IS_LAST: bool>(self, target: T, first: usize) -> T::Vector;

    /// The [`BLOCK`] from `first` on. Loads from that need no check of their bounds.
    fn block(self, first: usize) -> Self;
}

impl Values for &[f32] {
    const MAY_BE_NAN: bool = true;

    #[inline(always)]
    fn load<T: Target, const IS_LAST: bool>(self, target: T, first: usize) -> T::Vector {
        target.load(&lanes::<_, IS_LAST>(self, first))
    }

    #[inline(always)]
    fn block(self, first: usize) -> Self {
        &self[first..first + BLOCK]
    }
}

impl Values for Scaled<'_> {
    const MAY_BE_NAN: bool = false;

    #[inline(always)]
    fn load<T: Target, const IS_LAST: bool>(self, target: T, first: usize) -> T::Vector {
        let levels = target.load_widened(&lanes::<_, IS_LAST>(self.levels, first)).i32_to_f32();
        levels.add_f32(target.splat(self.first)).mul_f32(target.splat(self.step))
    }

    #[inline(always)]
    fn block(self, first: usize) -> Self {
        Self { levels: &self.levels[first..first + BLOCK], ..self }
    }
}

#[derive(Clone, Copy)]
struct Binary<A, B, const MULTIPLIES: bool>(A, B);

impl<A: Values, B: Values, const MULTIPLIES: bool> Values for Binary<A, B, MULTIPLIES> {
    const MAY_BE_NAN: bool = A::MAY_BE_NAN || B::MAY_BE_NAN;

    #[inline(always)]
    fn load<T: Target, const IS_LAST: bool>(self, target: T, first: usize) -> T::Vector {
        let (a, b) =
            (self.0.load::<T, IS_LAST>(target, first), self.1.load::<T, IS_LAST>(target, first));
        if MULTIPLIES { a.mul_f32(b) } else { a.add_f32(b) }
    }

    #[inline(always)]
    fn block(self, first: usize) -> Self {
        Self(self.0.block(first), self.1.block(first))
    }
}

#[inline(always)]
fn lanes<E: Copy + Default, const IS_LAST: bool>(values: &[E], first: usize) -> [E; LANES] {
    match values[first..].first_chunk() {
        Some(&lanes) => lanes,
        None if IS_LAST => {
            std::array::from_fn(|lane| values.get(first + lane).copied().unwrap_or_default())
        }
        None => panic!("an operand is shorter than the output"),
    }
}

struct Job<'a, V> {
    epilogue: &'a Epilogue,
    values: V,
    out: &'a mut [u8],
}

impl<V: Values> Task for Job<'_, V> {
    type Output = ();

    fn run<T: Target>(self, target: T) {
        let Self { epilogue, values, out } = self;
        let Activation::Quantize(quantizer) = &epilogue.activation else {
            unreachable!("it was made so")
        };
        // This is compiled apart, to leave the usual path its registers.
        let exactly = |first: usize, out: &mut [u8]| {
            target.vectorize(
                #[inline(always)]
                || {
                    let sign = epilogue.scale.load(target, 0);
                    for (first, out) in (first..).step_by(LANES).zip(out.chunks_mut(LANES)) {
                        let v = values.load::<T, true>(target, first).mul_f32(sign);
                        let levels = match quantizer.few(target, 0) {
                            Some(few) => few.level(v),
                            None => quantizer.levels(target, 0, v).0,
                        };
                        match out.as_mut_array() {
                            Some(out) => *out = levels.low_bytes(),
                            None => out.copy_from_slice(&levels.low_bytes()[..out.len()]),
                        }
                    }
                },
            )
        };
        let estimated = target.vectorize(
            #[inline(always)]
            || {
                let estimator = Estimator::<T, 1>::new(target, epilogue, quantizer, 0);
                let Some(estimator) = estimator.filter(|_| quantizer.len() > FEW) else { return 0 };
                let (estimator, blocks) =
                    (estimator.repeated::<4>(), out.as_chunks_mut::<BLOCK>().0);
                for (first, out) in (0..).step_by(BLOCK).zip(&mut *blocks) {
                    let block = values.block(first);
                    let (mut floats, mut largest) = ([target.zero(); 4], target.zero());
                    for (index, floats) in floats.iter_mut().enumerate() {
                        *floats = block.load::<T, false>(target, index * LANES);
                        largest = largest.max_i32(floats.abs_f32());
                    }
                    match estimator.levels(floats, None) {
                        Some(levels) if !V::MAY_BE_NAN || largest.all_finite_f32() => {
                            *out = levels.cast()
                        }
                        _ => exactly(first, out),
                    }
                }
                blocks.len() * BLOCK
            },
        );
        exactly(estimated, &mut out[estimated..]);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::Random;

    #[test]
    fn every_expression_gets_the_levels_of_its_floats() {
        let mut random = Random(1);
        // With these steps, the last two make ties.
        for (steps, gap, len) in
            [(1, 9.0, 70), (7, 3.1, 5), (255, 0.13, 3000), (40, 0.5, 200), (255, 0.25, 999)]
        {
            let row: Vec<f32> = (0..steps).map(|step| (step - steps / 2) as f32 * gap).collect();
            let [a, b] =
                [(); 2].map(|()| Vec::from_iter((0..len).map(|_| random.below(256) as u8)));
            let mut floats: Vec<f32> = (0..len).map(|_| random.float() * 9.0).collect();
            floats[..4].copy_from_slice(&[f32::NAN, f32::INFINITY, f32::NEG_INFINITY, f32::MAX]);
            let (a, b) = (
                Scaled { levels: &a, first: -100.0, step: 0.125 },
                Scaled { levels: &b, first: -7.0, step: gap / 4.0 },
            );
            let value = |scaled: Scaled, at: usize| {
                (f32::from(scaled.levels[at]) + scaled.first) * scaled.step
            };
            for isa in Isa::supported() {
                let mut floats = vec![f32::NAN; len];
                a.dequantize(isa, &mut floats);
                assert!(floats.into_iter().eq((0..len).map(|at| value(a, at))), "{isa:?}");
            }
            let cases: [(Expression, &dyn Fn(usize) -> f32); 5] = [
                (Expression::Floats(&floats), &|at| floats[at]),
                (Expression::Sum(a, b), &|at| value(a, at) + value(b, at)),
                (Expression::SumWithFloats(a, &floats), &|at| value(a, at) + floats[at]),
                (Expression::Product(a, b), &|at| value(a, at) * value(b, at)),
                (Expression::ProductWithFloats(a, &floats), &|at| value(a, at) * floats[at]),
            ];
            for ((expression, value), sign) in
                cases.into_iter().flat_map(|case| [(case, 1.0), (case, -1.0)])
            {
                let level = |at| {
                    row.iter().filter(|&&threshold| value(at) * sign >= threshold).count() as u8
                };
                for isa in Isa::supported() {
                    let mut levels = vec![99; len];
                    SharedQuantizer::new(&row, sign).apply(isa, expression, &mut levels);
                    assert!(
                        levels.into_iter().eq((0..len).map(level)),
                        "{isa:?}, {steps} thresholds"
                    );
                }
            }
        }
    }
}

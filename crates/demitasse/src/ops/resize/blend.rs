//! The loops that interpolate an image, one axis after another.

use super::sampling::{Filter, Sampling};
use crate::context::Context;
use crate::error::Result;
use crate::ops::elementwise::Number;
use crate::ops::shape::around_axis;
use crate::tensor::{Shape, Tensor, TensorView};

/// How many positions' taps are listed at once, and how many sums wait to be stored.
const AT_ONCE: usize = 2048;

/// An interpolation in numbers of type `T`.
pub(super) struct Blend<'a, T> {
    /// One for each axis of the image.
    pub samplings: &'a [Sampling],
    pub filter: Filter,
    /// Turns a tap's weight along an axis into what its pixel is multiplied by.
    pub weight: &'a (dyn Fn(&Sampling, f64) -> T + Sync),
    /// The value of positions outside a cropped input.
    pub outside: T,
}

/// What happens to the sums of the last axis.
pub(super) trait Store<T, O>: Sync {
    /// Fills `out` from the sums that `write` gives. `room` is at least as long.
    fn apply(&self, out: &mut [O], room: &mut [T], write: impl FnOnce(&mut [T]));
}

/// Keeps the sums.
pub(super) struct Keep;

impl<T> Store<T, T> for Keep {
    #[inline(always)]
    fn apply(&self, out: &mut [T], _: &mut [T], write: impl FnOnce(&mut [T])) {
        write(out);
    }
}

impl<T: Number> Blend<'_, T> {
    /// Fills `out`, which is not empty.
    pub(super) fn run<O: Send>(
        &self,
        cx: Context,
        x: TensorView,
        store: &impl Store<T, O>,
        out: &mut [O],
    ) -> Result<()> {
        let samplings = self.samplings;
        // Shrinking first keeps each step no larger than the input or the output. Of the rest, inner
        // axes cost more for each element, so they go while the image is small.
        let mut axes: Shape =
            (0..samplings.len()).rev().filter(|&axis| !samplings[axis].is_identity()).collect();
        axes.sort_by_key(|&axis| samplings[axis].output > samplings[axis].input);
        let (last, mut partial) = (axes.pop().unwrap_or(0), None::<Tensor>);
        for axis in axes {
            let image = partial.as_ref().map_or(x, Tensor::view);
            let mut shape = Shape::from_slice(image.shape());
            shape[axis] = samplings[axis].output;
            let mut next = Tensor::zeros_within(&mut { cx.memory }, x.dtype(), &shape)?;
            self.along(cx, image, axis, &Keep, next.view_mut().values());
            partial = Some(next);
        }
        self.along(cx, partial.as_ref().map_or(x, Tensor::view), last, store, out);
        Ok(())
    }

    fn along<O: Send>(
        &self,
        cx: Context,
        x: TensorView,
        axis: usize,
        store: &impl Store<T, O>,
        out: &mut [O],
    ) {
        let ([_, len, inner], sampling) = (around_axis(x.shape(), axis), &self.samplings[axis]);
        let (cx, values, positions) =
            (cx.sized_for(out.len().max(x.len()) / 2), x.values::<T>(), sampling.output);
        cx.for_each_share(out, inner, |first, share| {
            let rows = first..first + share.len() / inner;
            let (mut taps, mut room) = (Taps::default(), vec![T::ZERO; AT_ONCE]);
            // Rows that are a whole axis apart have the same taps.
            for lead in (0..rows.len().min(positions)).step_by(AT_ONCE) {
                let count = AT_ONCE.min(rows.len().min(positions) - lead);
                taps.list(
                    self,
                    sampling,
                    (first + lead..first + lead + count).map(|row| row % positions),
                );
                for start in (lead..rows.len()).step_by(positions) {
                    // The rows from `start` on run into the next slab where the positions start again.
                    let (count, row) = (count.min(rows.len() - start), first + start);
                    let turn = count.min(positions - row % positions);
                    for (own, slab) in
                        [(0..turn, row / positions), (turn..count, row / positions + 1)]
                    {
                        let out =
                            &mut share[(start + own.start) * inner..(start + own.end) * inner];
                        let slab = values.get(slab * len * inner..).unwrap_or_default();
                        cx.isa.vectorize_narrow(
                            #[inline(always)]
                            || {
                                self.fill(
                                    (&taps, own.start),
                                    (slab, inner),
                                    (store, &mut room),
                                    out,
                                )
                            },
                        );
                    }
                }
            }
        });
    }

    /// Fills rows of `inner` values, with the taps from those of position `first` on.
    #[inline(always)]
    fn fill<O>(
        &self,
        (taps, first): (&Taps<T>, usize),
        (slab, inner): (&[T], usize),
        (store, room): (&impl Store<T, O>, &mut [T]),
        out: &mut [O],
    ) {
        if inner == 1 {
            return store.apply(
                out,
                room,
                #[inline(always)]
                |sums| {
                    for (position, sum) in (first..).zip(sums) {
                        let terms = taps
                            .of(position)
                            .iter()
                            .map(|&(pixel, weight)| weight.times(slab[pixel]));
                        *sum = terms.reduce(T::plus).unwrap_or(self.outside);
                    }
                },
            );
        }
        for (position, row) in (first..).zip(out.chunks_exact_mut(inner)) {
            for (start, out) in (0..).step_by(AT_ONCE).zip(row.chunks_mut(AT_ONCE)) {
                let line = |pixel: usize| &slab[pixel * inner + start..];
                store.apply(
                    out,
                    room,
                    #[inline(always)]
                    |sums| match *taps.of(position) {
                        [] => sums.fill(self.outside),
                        [(pixel, weight)] => sums
                            .iter_mut()
                            .zip(line(pixel))
                            .for_each(|(sum, &x)| *sum = weight.times(x)),
                        [(a, first), (b, second), ref others @ ..] => {
                            for ((sum, &x), &y) in sums.iter_mut().zip(line(a)).zip(line(b)) {
                                *sum = first.times(x).plus(second.times(y));
                            }
                            for &(pixel, weight) in others {
                                sums.iter_mut()
                                    .zip(line(pixel))
                                    .for_each(|(sum, &x)| *sum = sum.plus(weight.times(x)));
                            }
                        }
                    },
                );
            }
        }
    }
}

/// The pixels that some positions blend, with their weights.
struct Taps<T> {
    all: Vec<(usize, T)>,
    /// Where each position's taps start, and then where the last one's end.
    starts: Vec<usize>,
}

impl<T> Default for Taps<T> {
    fn default() -> Self {
        Self { all: Vec::new(), starts: Vec::new() }
    }
}

impl<T> Taps<T> {
    fn list(
        &mut self,
        blend: &Blend<T>,
        sampling: &Sampling,
        positions: impl Iterator<Item = usize>,
    ) {
        let mut own = Vec::new();
        self.all.clear();
        self.starts.clear();
        self.starts.push(0);
        for position in positions {
            sampling.taps(blend.filter, position, &mut own);
            self.all.extend(
                own.iter().map(|&(pixel, weight)| (pixel, (blend.weight)(sampling, weight))),
            );
            self.starts.push(self.all.len());
        }
    }

    #[inline(always)]
    fn of(&self, position: usize) -> &[(usize, T)] {
        &self.all[self.starts[position]..self.starts[position + 1]]
    }
}

//! A short convolution along the tokens, for each channel apart.

use super::columns::Columns;
use super::history::History;
use crate::context::Context;
use crate::error::Result;
use crate::ops::state::{NodeStates, StateId, Stateful, refuse_stateless_run};
use crate::ops::{List, Operand, Operator, Role, exactly, single};
use crate::tensor::{DType, TensorType, TensorView, TensorViewMut};

/// SiLU of a weighted sum of a token and the few before it. Its state is those few.
#[derive(Debug)]
pub(crate) struct CausalConv {
    columns: Columns,
    /// `[taps, channels]`, the earliest token's first.
    weights: Vec<f32>,
    id: StateId,
}

impl CausalConv {
    /// Takes weights that are `[channels, taps]`.
    pub(crate) fn new(columns: Columns, weights: &[f32]) -> Self {
        let taps = weights.len() / columns.len;
        let weights = (0..taps).flat_map(|tap| weights[tap..].iter().step_by(taps)).copied();
        Self { columns, weights: weights.collect(), id: StateId::unique() }
    }
}

impl Operator for CausalConv {
    fn infer(&self, inputs: &[Operand]) -> Result<List<TensorType>> {
        let [x] = exactly(inputs)?;
        single(TensorType::new(
            DType::F32,
            &[self.columns.check("the input", x)?, self.columns.len],
        ))
    }

    fn run(&self, _: Context, _: &[TensorView], _: &mut [TensorViewMut]) -> Result<()> {
        refuse_stateless_run()
    }

    fn role(&self) -> Role<'_> {
        Role::Stateful(self)
    }

    fn own_bytes(&self) -> usize {
        size_of_val(&*self.weights)
    }
}

impl Stateful for CausalConv {
    fn advance(
        &self,
        mut cx: Context,
        states: &mut NodeStates,
        inputs: &[TensorView],
        outputs: &mut [TensorViewMut],
    ) -> Result<()> {
        let (channels, tokens) = (self.columns.len, inputs[0].shape()[0]);
        let (kept, zeros) = (self.weights.len() / channels - 1, vec![0.0; channels]);
        let (before, next) =
            states.get(self.id, History::default).advance(&mut cx, tokens, kept * channels)?;
        // The kept tokens come first.
        let token = |index: usize| match index.checked_sub(kept) {
            Some(row) => self.columns.of(inputs[0], row),
            None => before.map_or(&zeros[..], |before| &before[index * channels..][..channels]),
        };
        let out = outputs[0].values::<f32>();
        cx.sized_for(out.len()).for_each_share(out, channels, |first, out| {
            let mut sums = vec![0.0; channels];
            for (row, out) in (first..).zip(out.chunks_mut(channels)) {
                sums.fill(0.0);
                for (index, weights) in (row..).zip(self.weights.chunks(channels)) {
                    let terms = sums.iter_mut().zip(weights).zip(token(index));
                    terms.for_each(|((sum, weight), x)| *sum += weight * x);
                }
                demitasse_kernels::swish(cx.isa, &sums, out);
            }
        });
        (tokens..)
            .zip(next.chunks_mut(channels))
            .for_each(|(at, out)| out.copy_from_slice(token(at)));
        Ok(())
    }
}

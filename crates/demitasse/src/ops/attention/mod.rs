//! Attention: `softmax(queries · keys * scale + bias) · values`.
//!
//! Each [`Form`] only says where its queries, keys and values lie. They all run on one kernel.

mod cache;
mod heads;
mod masked;
mod matrices;
mod padding;
mod scores;
mod tasks;

pub(crate) use self::heads::Heads;
pub(crate) use self::masked::{HeadLayout, Masked};
pub(crate) use self::matrices::Arrangement;
pub(crate) use self::padding::PaddingBias;
pub(crate) use self::scores::{AttentionScores, Stage};
pub(crate) use self::tasks::Scoring;
use crate::context::Context;
use crate::error::Result;
use crate::ops::state::{NodeStates, StateId, Stateful, refuse_stateless_run};
use crate::ops::{List, Operand, Operator, Role, SampleRule, single};
use crate::tensor::{TensorType, TensorView, TensorViewMut};

#[derive(Debug)]
pub(crate) struct Attention {
    pub form: Form,
    pub scoring: Scoring,
}

/// The inputs. In a causal form, a token sees itself and the tokens before it, but no more than any
/// `window` of them in all.
#[derive(Debug)]
pub(crate) enum Form {
    /// Queries, keys and values as two `MatMul`s take them, none of them a vector or empty. Then any
    /// bias, and any mask that is 1 where the bias replaces the score and 0 elsewhere. Both have a number
    /// for each key, and do not enlarge the scores. Every query sees every key, and one whose scores are
    /// all -∞ gives NaN.
    Matrices {
        /// Those of the keys and of the values.
        arrangements: [Arrangement; 2],
        /// Whether weights that are NaN count as 0.
        drops_nan: bool,
    },
    Masked(Masked),
    /// Causal. A query whose scores are all -∞ gives zeros, since a padding token's NaN would spread
    /// to every token in the next layer.
    ///
    /// | | |
    /// |---|---|
    /// | queries, and the result | `[batch, tokens, heads * width]` |
    /// | keys, values | `[batch, shared heads, capacity, width]` |
    /// | each sequence's first query's position, and its number of keys | int64 `[batch, 2]` |
    /// | a bias, which may be [absent](Operand::is_absent) | `[batch or 1, heads or 1, tokens, keys]` |
    /// | sinks, which may be absent: the score of one more key, whose value is 0 | `[heads]` or `[]` |
    Batch {
        heads: Heads,
        window: Option<usize>,
    },
    /// Causal, over a float16 cache that is the node's state. Keys and values are `[tokens, shared
    /// heads * width]`, and are appended to it. Queries and the result are `[rows, heads * width]`,
    /// for the last `rows` of those tokens.
    Cached {
        heads: Heads,
        window: Option<usize>,
        id: StateId,
    },
}

impl Attention {
    /// Attention in the form [`Form::Cached`], with a cache of its own.
    pub(crate) fn cached(heads: Heads, window: Option<usize>, scoring: Scoring) -> Self {
        Self { form: Form::Cached { heads, window, id: StateId::unique() }, scoring }
    }
}

impl Operator for Attention {
    fn infer(&self, inputs: &[Operand]) -> Result<List<TensorType>> {
        match &self.form {
            Form::Matrices { arrangements, .. } => return matrices::infer(arrangements, inputs),
            Form::Masked(form) => return single(form.infer(inputs)?),
            Form::Batch { heads, .. } => heads::check_batch(*heads, inputs)?,
            Form::Cached { heads, .. } => cache::check(*heads, inputs)?,
        }
        single(inputs[0].with_shape(inputs[0].shape))
    }

    fn run(&self, cx: Context, inputs: &[TensorView], outputs: &mut [TensorViewMut]) -> Result<()> {
        match self.form {
            Form::Matrices { ref arrangements, drops_nan } => {
                matrices::run(cx, &self.scoring, arrangements, inputs, &mut outputs[0])?;
                if drops_nan {
                    matrices::drop_nan(inputs[2].values(), outputs[0].values());
                }
                Ok(())
            }
            Form::Masked(ref form) => form.run(cx, &self.scoring, inputs, outputs[0].values()),
            Form::Batch { heads, window } => {
                heads::run_batch(cx, &self.scoring, (heads, window), inputs, outputs[0].values())
            }
            Form::Cached { .. } => refuse_stateless_run(),
        }
    }

    fn role(&self) -> Role<'_> {
        match self.form {
            Form::Cached { .. } => Role::Stateful(self),
            _ => Role::General,
        }
    }

    fn sample_rule(&self, inputs: &[Operand]) -> SampleRule {
        // Whether NaN is dropped depends on the values of all samples.
        let Form::Matrices { arrangements, drops_nan: false } = &self.form else {
            return SampleRule::Unknown;
        };
        let is_in_place = |Arrangement { axes, is_repeated }: &Arrangement| {
            !is_repeated && axes.as_ref().is_none_or(|axes| axes[0] == 0)
        };
        SampleRule::Broadcast.when(inputs[0].rank() > 2 && arrangements.iter().all(is_in_place))
    }
}

impl Stateful for Attention {
    fn advance(
        &self,
        cx: Context,
        states: &mut NodeStates,
        inputs: &[TensorView],
        outputs: &mut [TensorViewMut],
    ) -> Result<()> {
        let Form::Cached { heads, window, id } = self.form else {
            return self.run(cx, inputs, outputs);
        };
        cache::run(cx, &self.scoring, (heads, window), (states, id), inputs, outputs[0].values())
    }
}

//! The state of a recurrent node, at the few lengths that it can go back to.

use crate::context::Context;
use crate::error::Result;
use crate::ops::state::NodeState;

/// It has the state after the latest run, and the one before it, since that run may fail. It also keeps the
/// one before the latest run of several tokens: a chat goes back into its last prompt when the template
/// rewrites an answer. Before any token, the state is zeros.
#[derive(Debug, Default)]
pub(super) struct History {
    /// By ascending length.
    snapshots: Vec<Snapshot>,
}

#[derive(Debug)]
struct Snapshot {
    len: usize,
    is_before_prompt: bool,
    values: Vec<f32>,
}

impl History {
    /// Starts a run of so many `tokens`. Gives the state so far, which is `None` for zeros, and stale room
    /// of this `size` for the next.
    pub(super) fn advance(
        &mut self,
        cx: &mut Context,
        tokens: usize,
        size: usize,
    ) -> Result<(Option<&[f32]>, &mut [f32])> {
        let (len, is_prompt) = (self.snapshots.last().map_or(0, |last| last.len), tokens > 1);
        let is_stale = |old: &mut Snapshot| old.len < len && (is_prompt || !old.is_before_prompt);
        let values = match self.snapshots.extract_if(.., is_stale).last() {
            Some(stale) => stale.values,
            None => {
                cx.memory.take(size.saturating_mul(size_of::<f32>()), "the recurrent state")?;
                vec![0.0; size]
            }
        };
        if let Some(last) = self.snapshots.last_mut() {
            last.is_before_prompt |= is_prompt;
        }
        self.snapshots.push(Snapshot { len: len + tokens, is_before_prompt: false, values });
        let (next, earlier) = self.snapshots.split_last_mut().expect("one was just added");
        Ok((earlier.last().map(|last| &last.values[..]), &mut next.values))
    }
}

impl NodeState for History {
    fn bytes(&self) -> usize {
        self.snapshots.iter().map(|snapshot| size_of_val(&*snapshot.values)).sum()
    }

    fn reachable(&self, len: usize) -> usize {
        self.snapshots.iter().map(|snapshot| snapshot.len).rfind(|&own| own <= len).unwrap_or(0)
    }

    fn truncate(&mut self, len: usize) {
        self.snapshots.retain(|snapshot| snapshot.len <= len);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_can_undo_the_last_run_and_the_last_prompt() {
        let (mut cx, mut history) = (Context::current().unwrap(), History::default());
        for tokens in [7, 1, 5, 1, 1, 1] {
            let (before, next) = history.advance(&mut cx, tokens, 1).unwrap();
            next[0] = before.map_or(0.0, |before| before[0]) + tokens as f32;
        }
        assert_eq!([16, 15, 14, 8, 7].map(|len| history.reachable(len)), [16, 15, 8, 8, 0]);
        assert_eq!(history.bytes(), 3 * size_of::<f32>());
        history.truncate(8);
        assert_eq!(history.advance(&mut cx, 1, 1).unwrap().0, Some(&[8.0][..]));
    }
}
